"""How well and how quickly `taichi-gateway report` does its job."""

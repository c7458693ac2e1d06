"""The ways in which vLLM moves KV, one file each."""

"""The ways in which an answer goes on from its commit point, on a new leg."""

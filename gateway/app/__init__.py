"""Builds and wires the gateway, and runs it: reload, workers and shutdown."""

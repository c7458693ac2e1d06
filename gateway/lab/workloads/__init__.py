"""Requests to simulate or to send: read from a trace, or drawn from a built-in workload."""

"""Talking to engine servers: HTTP, SSE, what vLLM says of itself, its connector, and health."""

"""Talking to engine servers: HTTP, SSE, each engine's dialect, connectors, health, discovery."""

"""NIXL in pull mode: the prefiller holds KV on lease, and the decoder reads it."""

from typing import Any

from gateway.backends.connectors.base import Connector, Lease

_REQUIRED = ("remote_block_ids", "remote_engine_id", "remote_host", "remote_port")


class Nixl(Connector):
    name = "nixl"

    def lease(self, source: str, leg_id: str, answered: Any, hit_limit: bool) -> Lease | None:
        # Incomplete parameters would kill the engine that received them.
        if isinstance(answered, dict) and all(answered.get(key) is not None for key in _REQUIRED):
            return Lease(source, answered)
        return None

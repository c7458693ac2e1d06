"""NIXL in pull mode: the prefiller holds KV on lease, and the decoder reads it."""

from typing import Any

from gateway.backends.connectors.base import Connector, Lease

_REQUIRED = ("remote_block_ids", "remote_engine_id", "remote_host", "remote_port")


class Nixl(Connector):
    name = "nixl"

    def lease(self, source: str, leg_id: str, answered: Any, hit_limit: bool) -> Lease | None:
        # Incomplete parameters would kill the engine that received them.
        if not isinstance(answered, dict) or any(answered.get(key) is None for key in _REQUIRED):
            return None
        # In push mode the sides find each other by request id, or from 0.36 by `transfer_id`.
        if pushes(answered):
            params = answered | {"transfer_id": leg_id}
            return Lease(source, params, whole_prompt=True, leg_id=leg_id)
        return Lease(source, answered)


class NixlPush(Nixl):
    """The decoder registers its blocks, and the prefiller writes into them.

    The two legs could run at once, but then the decoder could not be chosen late.
    """

    name = "nixl-push"
    keeps_token = False


def pushes(answered: Any) -> bool:
    """Only an export's answer shows the mode."""
    return isinstance(answered, dict) and answered.get("transfer_mode") == "push"

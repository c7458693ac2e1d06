"""NIXL in push mode: the decoder registers its blocks, and the prefiller writes into them."""

from typing import Any

from gateway.backends.connectors.base import Lease
from gateway.backends.connectors.nixl import Nixl


class NixlPush(Nixl):
    """The two legs could run at once, but then the decoder could not be chosen late."""

    name = "nixl-push"
    keeps_token = False

    def lease(self, source: str, leg_id: str, answered: Any, hit_limit: bool) -> Lease | None:
        lease = super().lease(source, leg_id, answered, hit_limit)
        # The two sides find each other by request id. With another, the decoder waits for ever.
        return lease and Lease(source, lease.params, whole_prompt=True, leg_id=leg_id)


def pushes(answered: Any) -> bool:
    """Only an export's answer shows the mode."""
    return isinstance(answered, dict) and answered.get("transfer_mode") == "push"

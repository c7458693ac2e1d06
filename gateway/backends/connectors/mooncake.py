"""Mooncake: we name the transfer, and the decoder finds its prefiller at a bootstrap server."""

from dataclasses import dataclass
from typing import Any

from gateway.backends.connectors.base import Connector, Lease

BOOTSTRAP_PORT = 8998


@dataclass
class Mooncake(Connector):
    # Unknown for a backend that only imports.
    bootstrap: str = ""
    engine_id: str = ""

    name = "mooncake"
    keeps_token = False

    def lease(self, source: str, leg_id: str, answered: Any, hit_limit: bool) -> Lease | None:
        # It answers with no parameters, and keeps the blocks only if the token limit ended the leg.
        if not hit_limit:
            return None
        params = {"do_remote_decode": False, "do_remote_prefill": True, "transfer_id": leg_id}
        params |= {"remote_bootstrap_addr": self.bootstrap, "remote_engine_id": self.engine_id}
        return Lease(source, params, whole_prompt=True)

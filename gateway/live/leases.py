"""Gives back leases that will not be used, so that their KV is not held until they expire."""

from dataclasses import replace

from gateway.backends.calling import call
from gateway.backends.connectors.base import Lease
from gateway.backends.server import Server
from gateway.live.background import Background
from gateway.telemetry.metrics import Metrics

_HELPERS_TRIED = 3


class Leases:
    def __init__(
        self, servers: dict[str, Server], background: Background, metrics: Metrics
    ) -> None:
        self._servers, self._background, self._metrics = servers, background, metrics

    def free(self, lease: Lease) -> None:
        self._background.start(self._free(lease))

    def free_those_of_probes(self) -> None:
        for server in self._servers.values():
            if (lease := server.facts.probe_lease) and self._helpers(server):
                server.facts.probe_lease = None
                self.free(replace(lease, source=server.name))

    async def _free(self, lease: Lease) -> None:
        source = self._servers.get(lease.source)
        if source is None or not source.up:
            return
        for server in self._helpers(source)[:_HELPERS_TRIED]:
            reply = await call(server.client, lease.freeing_leg(server.facts.base_model))
            if reply.status in (400, 404):
                return self._metrics.leases_freed.labels("freed").inc()
        self._metrics.leases_freed.labels("left_to_expire").inc()

    def _helpers(self, source: Server) -> list[Server]:
        """The backends through which a lease on `source` can be freed."""
        others = [s for s in self._servers.values() if s is not source and s.up and s.facts.imports]
        return [s for s in others if s.kv_group == source.kv_group]

"""How far each drain has come at this moment."""

from typing import Any

from gateway.live.cluster import Cluster
from gateway.live.status import Status


def drains(cluster: Cluster, status: Status) -> dict[str, dict[str, Any]]:
    """By backend, for those that are drained in either way."""
    found = {}
    for name, server in cluster.servers.items():
        if cluster.backend(name).draining:
            # A restart ends every data-parallel rank behind the same address.
            ranks = [each.name for each in cluster.named(server.label) if each is not server]
            in_use = [rank for rank in ranks if not _is_drained(status.drain(rank))]
            found[name] = status.drain(name) | {"ranks_in_use": in_use}
        elif not server.takes_new_sessions:
            found[name] = {"draining": False}
    return found


def _is_drained(report: dict[str, Any]) -> bool:
    return bool(report["draining"] and report["empty"])

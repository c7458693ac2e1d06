"""The stored layout, version 1, and the store that keeps it in memory."""

from typing import Protocol

import msgspec


class RequestSlack(msgspec.Struct):
    request_id: str
    slo_class: str
    stage: str
    backend: str
    tokens: int
    # `None` where there is no such SLO, and for TPOT before the first token.
    ttft_slack_ms: float | None
    tpot_slack_ms: float | None


class Snapshot(msgspec.Struct, kw_only=True):
    version: int = 1
    replica: str
    timestamp: float
    requests: list[RequestSlack]


class SlackStore(Protocol):
    degraded: bool

    async def publish(self, snapshot: Snapshot) -> None:
        """Replaces this replica's snapshot. It never raises, and gives up within a second."""

    async def snapshots(self) -> list[Snapshot]:
        """The latest snapshot of every live replica."""

    async def close(self) -> None: ...


class MemoryStore:
    degraded = False

    def __init__(self) -> None:
        self._latest: list[Snapshot] = []

    async def publish(self, snapshot: Snapshot) -> None:
        self._latest = [snapshot]

    async def snapshots(self) -> list[Snapshot]:
        return self._latest

    async def close(self) -> None:
        self._latest = []

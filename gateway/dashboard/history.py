"""This replica's recent past, and its part of what the dashboard shows."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, count
from time import monotonic, time
from typing import Any

import msgspec

from gateway.dashboard.archive import Archive
from gateway.dashboard.entries import Entry, pack
from gateway.dashboard.minute import LastMinute, Summary
from gateway.dashboard.search import Found, Query, SessionId, search
from gateway.live.status import Status
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace

SECONDS_KEPT = 300


class Part(msgspec.Struct):
    """What only one replica knows."""

    replica: str
    waiting: int
    live: int
    late: int
    oldest_wait: float
    minute: Summary
    complete_since: dict[str, float]
    found: Found


class History:
    def __init__(
        self,
        replica: str,
        status: Status,
        running: Callable[[], Iterable[Entry]],
        session_id: SessionId,
    ) -> None:
        # One a second, each of the whole gateway.
        self.samples: deque[dict[str, Any]] = deque(maxlen=SECONDS_KEPT)
        self.minute = LastMinute()
        self._replica, self._status = replica, status
        self._running, self._session_id = running, session_id
        self._archive, self._numbers = Archive(), count(1)

    def add(self, record: RequestRecord, trace: RequestTrace, error_message: str) -> None:
        entry = pack(next(self._numbers), record, trace.phases, error_message)
        self._archive.add(entry)
        self.minute.add(record, entry.result)

    def sample(self) -> None:
        fleets = self._status.fleets
        shown = [self._status.fleet(fleet) for fleet in fleets]
        sliders = {fleet["name"]: fleet["sliders"] for fleet in shown}
        queue = sum(fleet["queued_requests"] for fleet in shown)
        self.samples.append({"time": round(time()), "queue": queue, "sliders": sliders})
        self.minute.unmeetable = [found for fleet in fleets for found in fleet.unmeetable()]

    async def part(self, query: Query) -> Part:
        entries = chain(self._running(), self._archive.entries())
        found = await search(entries, query, self._session_id)
        states = [fleet.scheduler.snapshot(monotonic()) for fleet in self._status.fleets]
        return Part(
            self._replica,
            *self._status.load(),
            late=sum(state.late for state in states),
            oldest_wait=max((state.oldest_wait for state in states), default=0.0),
            minute=self.minute.summary(),
            complete_since={str(k): since for k, since in self._archive.complete_since.items()},
            found=found,
        )

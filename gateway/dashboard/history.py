"""This replica's recent past, and its part of what the dashboard shows."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import chain, count
from time import monotonic, time
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from gateway.dashboard.archive import Archive
from gateway.dashboard.departures import Departures
from gateway.dashboard.entries import Entry, pack
from gateway.dashboard.minute import LastMinute, Summary
from gateway.dashboard.search import Found, Query, SessionId, search
from gateway.live.status import Status
from gateway.scheduling.job import Stage
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace

SECONDS_KEPT = 300


class Part(msgspec.Struct):
    """What only one replica knows."""

    replica: str
    waiting: int
    # By model.
    live: dict[str, int]
    late: dict[str, int]
    oldest_wait: float
    minute: Summary
    started: float
    complete_since: dict[str, float]
    departures: dict[str, float]
    found: Found


class History:
    def __init__(
        self,
        replica: str,
        status: Status,
        running: Callable[[], Iterable[tuple[RequestRecord, RequestTrace]]],
        session_id: SessionId,
    ) -> None:
        # One a second, each of the whole gateway.
        self.samples: deque[dict[str, Any]] = deque(maxlen=SECONDS_KEPT)
        self.minute, self.departures = LastMinute(), Departures()
        self._replica, self._status, self._started = replica, status, time()
        self._running, self._session_id = running, session_id
        self._archive, self._numbers = Archive(), count(1)
        # A request that was listed while it ran keeps its number, so that it stays the same row.
        self._listed = WeakKeyDictionary[RequestTrace, int]()

    def add(self, record: RequestRecord, trace: RequestTrace, error_message: str) -> None:
        number = self._listed.pop(trace, None) if self._listed else None
        entry = pack(number or next(self._numbers), record, trace.phases, error_message)
        self._archive.add(entry)
        self.minute.add(record, entry.result)

    def sample(self) -> None:
        fleets = self._status.fleets
        shown = [self._status.fleet(fleet) for fleet in fleets]
        sliders = {fleet["name"]: fleet["sliders"] for fleet in shown}
        # Those that have no backend to go to are in no fleet's queue.
        queue = max(sum(fleet["queued_requests"] for fleet in shown), self._status.load()[0])
        self.samples.append({"time": round(time()), "queue": queue, "sliders": sliders})
        self.departures.look()

    async def part(self, query: Query) -> Part:
        running = (self._pack_running(record, trace) for record, trace in self._running())
        found = await search(chain(running, self._archive.entries()), query, self._session_id)
        self.departures.look()
        jobs, now = [job for fleet in self._status.fleets for job in fleet.requests], monotonic()
        waiting = [
            job
            for job in jobs
            if job.stage is Stage.QUEUED and job.first_token is None and not job.slo.is_batch
        ]
        return Part(
            self._replica,
            waiting=self._status.load()[0],
            live=Counter([job.spec.model for job in jobs]),
            late=Counter([job.spec.model for job in waiting if job.deadline < now]),
            oldest_wait=max([now - job.arrived for job in waiting], default=0.0),
            minute=self.minute.summary(),
            started=self._started,
            complete_since={str(k): since for k, since in self._archive.complete_since.items()},
            departures=self.departures.times,
            found=found,
        )

    def _pack_running(self, record: RequestRecord, trace: RequestTrace) -> Entry:
        return pack(self._listed.setdefault(trace, next(self._numbers)), record, trace.phases)

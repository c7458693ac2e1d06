"""Counts what happened on this replica in the last minute: the window of every figure shown."""

from collections import Counter, deque
from time import monotonic
from typing import NamedTuple

import msgspec

from gateway.dashboard.entries import Result
from gateway.relay.services import Seam
from gateway.scheduling.snapshot import Unmeetable
from gateway.telemetry.record import RequestRecord

WINDOW = 60
MOST_POINTS, MOST_MOVES = 400, 4


class Miss(NamedTuple):
    """As much of a request that missed or failed as it takes to say why."""

    slo_class: str
    tenant: str
    result: Result
    cause: str | None = None
    began_late: bool = False
    unmeetable: Unmeetable | None = None


class Point(NamedTuple):
    timestamp: float
    request_id: str
    met: bool
    # As multiples of its SLOs.
    ttft: float
    tpot: float


class Summary(msgspec.Struct):
    # A group, a name in it, and how many. The groups: ended, refusals, turns, tokens and moves.
    counts: list[tuple[str, str, int]]
    misses: list[tuple[Miss, int]]
    # Only the latest of these are kept.
    points: list[Point]
    moves: list[Seam]


class _Second(NamedTuple):
    number: int
    counts: Counter[tuple[str, str]]
    misses: Counter[Miss]


class LastMinute:
    def __init__(self) -> None:
        self.unmeetable: list[Unmeetable] = []
        self._seconds = deque([_Second(0, Counter(), Counter())], WINDOW)
        self._points = deque[tuple[int, Point]](maxlen=MOST_POINTS)
        # Hand-offs are kept apart, since they would crowd out the other moves.
        self._moves = [deque[tuple[int, Seam]](maxlen=MOST_MOVES) for _ in range(2)]

    def add(self, record: RequestRecord, result: Result) -> None:
        second, counts, misses = self._this_second()
        if result is Result.REFUSED:
            counts["refusals", record.error_code or "overloaded"] += 1
        if record.slo_class and record.input_tokens:
            counts["turns", record.cold or "warm"] += 1
            counts["tokens", "input"] += record.input_tokens
            counts["tokens", "cached"] += record.cached_tokens
            counts["tokens", "reported"] += record.input_tokens * record.cached_is_reported
        if record.outcome == "left":
            return
        counts["ended", record.slo_class] += 1
        if result is not Result.MET:
            misses[self._miss(record, result)] += 1
        if record.ttft_ms is not None and record.status == 200:
            ttft = _multiple(record.ttft_ms, record.ttft_slo_ms)
            tpot = _multiple(record.tpot_ms, record.tpot_slo_ms)
            point = Point(record.timestamp, record.request_id, result is Result.MET, ttft, tpot)
            self._points.append((second, point))

    def moved(self, seam: Seam) -> None:
        second = self._this_second()
        second.counts["moves", seam.reason] += 1
        self._moves[seam.reason == "hand-off"].append((second.number, seam))

    def summary(self) -> Summary:
        counts, misses = Counter[tuple[str, str]](), Counter[Miss]()
        too_old = int(monotonic()) - WINDOW
        for second in self._seconds:
            if second.number > too_old:
                counts.update(second.counts)
                misses.update(second.misses)
        return Summary(
            [(group, name, count) for (group, name), count in counts.items()],
            list(misses.items()),
            [point for second, point in self._points if second > too_old],
            [seam for kind in self._moves for second, seam in kind if second > too_old],
        )

    def _this_second(self) -> _Second:
        if self._seconds[-1].number != (number := int(monotonic())):
            self._seconds.append(_Second(number, Counter(), Counter()))
        return self._seconds[-1]

    def _miss(self, record: RequestRecord, result: Result) -> Miss:
        # One whose client left before its first token waited until then.
        waited = record.ttft_ms or (0.0 if record.output_tokens else record.duration_ms)
        late = _multiple(waited, record.ttft_slo_ms) > 1
        slo, wanted = ("ttft", record.ttft_slo_ms) if late else ("tpot", record.tpot_slo_ms)
        # By its own SLO, since a header can give another request of its class a tighter one.
        unmeetable = (
            found
            for found in self.unmeetable
            if (found.slo_class, found.slo) == (record.slo_class, slo)
            and _multiple(found.possible * 1000, wanted) > 1
        )
        return Miss(
            record.slo_class, record.tenant, result, record.cause, late, next(unmeetable, None)
        )


def _multiple(ms: float | None, slo_ms: float | None) -> float:
    return ms / slo_ms if ms and slo_ms else 0.0

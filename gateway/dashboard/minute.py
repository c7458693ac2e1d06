"""Counts what happened on this replica in the last minute: the window of every figure shown."""

from collections import Counter, deque
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import msgspec

from gateway.dashboard.entries import Result
from gateway.relay.services import Seam
from gateway.scheduling.snapshot import Unmeetable
from gateway.telemetry.record import RequestRecord

WINDOW = 60
MOST_POINTS, MOST_MOVES = 400, 4


class Ending(NamedTuple):
    """As much of a request that counts as it takes to judge its model."""

    model: str
    slo_class: str
    result: Result
    # The rest is kept only of one that missed or failed.
    tenant: str = ""
    cause: str | None = None
    backend: str | None = None
    began_late: bool = False
    was_queued: bool = True


class Point(NamedTuple):
    timestamp: float
    request_id: str
    met: bool
    # As multiples of its SLOs.
    ttft: float
    tpot: float


class Summary(msgspec.Struct):
    # A group, a name in it, and how many. The groups: refusals, turns, tokens and moves; and by
    # model, the sums of TTFTs and of TPOTs, and their numbers.
    counts: list[tuple[str, str, int]]
    endings: list[tuple[Ending, int]]
    # A model, a tenant, and the tokens that it was served.
    served: list[tuple[str, str, int]]
    # A model, and for each class the latest SLO that even an idle backend would have missed.
    unmeetable: list[tuple[str, Unmeetable]]
    # Only the latest of these are kept.
    points: list[Point]
    moves: list[Seam]


@dataclass(slots=True)
class _Second:
    number: int
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    endings: Counter[Ending] = field(default_factory=Counter)
    served: Counter[tuple[str, str]] = field(default_factory=Counter)
    unmeetable: dict[tuple[str, str], Unmeetable] = field(default_factory=dict)


class LastMinute:
    def __init__(self) -> None:
        self._seconds = deque([_Second(0)], WINDOW)
        self._points = deque[tuple[int, Point]](maxlen=MOST_POINTS)
        # Hand-offs are kept apart, since they would crowd out the other moves.
        self._moves = [deque[tuple[int, Seam]](maxlen=MOST_MOVES) for _ in range(2)]

    def add(self, record: RequestRecord, result: Result) -> None:
        second = self._this_second()
        counts = second.counts
        if result is Result.REFUSED:
            counts["refusals", record.error_code or "overloaded"] += 1
        if record.slo_class and record.input_tokens:
            counts["turns", record.cold or "warm"] += 1
            counts["tokens", "input"] += record.input_tokens
            counts["tokens", "cached"] += record.cached_tokens
            counts["tokens", "reported"] += record.input_tokens * record.cached_is_reported
            second.served[record.model, record.tenant] += record.input_tokens + record.output_tokens
        if record.outcome == "left":
            return
        second.endings[_ending(record, result)] += 1
        if record.cause == "tight_slo":
            second.unmeetable[record.model, record.slo_class] = _unmeetable(record)
        if record.ttft_ms is not None and record.status == 200:
            ttft = _multiple(record.ttft_ms, record.ttft_slo_ms)
            tpot = _multiple(record.tpot_ms, record.tpot_slo_ms)
            point = Point(record.timestamp, record.request_id, result is Result.MET, ttft, tpot)
            self._points.append((second.number, point))
            counts["ttft_us", record.model] += round(1000 * record.ttft_ms)
            counts["ttft_timed", record.model] += 1
            counts["tpot_us", record.model] += round(1000 * (record.tpot_ms or 0))
            counts["tpot_timed", record.model] += record.tpot_ms is not None

    def moved(self, seam: Seam) -> None:
        second = self._this_second()
        second.counts["moves", seam.reason] += 1
        self._moves[seam.reason == "hand-off"].append((second.number, seam))

    def summary(self) -> Summary:
        whole, too_old = _Second(0), int(monotonic()) - WINDOW
        for each in self._seconds:
            if each.number > too_old:
                whole.counts.update(each.counts)
                whole.endings.update(each.endings)
                whole.served.update(each.served)
                whole.unmeetable |= each.unmeetable
        return Summary(
            [(group, name, count) for (group, name), count in whole.counts.items()],
            list(whole.endings.items()),
            [(model, tenant, tokens) for (model, tenant), tokens in whole.served.items()],
            [(model, found) for (model, _), found in whole.unmeetable.items()],
            [point for second, point in self._points if second > too_old],
            [seam for kind in self._moves for second, seam in kind if second > too_old],
        )

    def _this_second(self) -> _Second:
        if self._seconds[-1].number != (number := int(monotonic())):
            self._seconds.append(_Second(number))
        return self._seconds[-1]


def _ending(record: RequestRecord, result: Result) -> Ending:
    ending = Ending(record.model, record.slo_class, result)
    if result is Result.MET:
        return ending
    # One whose client left before its first token waited until then.
    waited = record.ttft_ms or (0.0 if record.output_tokens else record.duration_ms)
    return ending._replace(
        tenant=record.tenant,
        cause=record.cause,
        backend=record.cause_backend,
        began_late=_multiple(waited, record.ttft_slo_ms) > 1,
        was_queued=record.spent_ms is not None,
    )


def _unmeetable(record: RequestRecord) -> Unmeetable:
    slo, wanted, possible = "tpot", record.tpot_slo_ms, record.idle_tpot_ms
    if record.idle_ttft_ms:
        slo, wanted, possible = "ttft", record.ttft_slo_ms, record.idle_ttft_ms
    return Unmeetable(record.slo_class, slo, (wanted or 0) / 1000, (possible or 0) / 1000)


def _multiple(ms: float | None, slo_ms: float | None) -> float:
    return ms / slo_ms if ms and slo_ms else 0.0

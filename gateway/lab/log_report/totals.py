"""Adds requests up by group, in memory that does not grow with their number."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import ceil, log
from operator import attrgetter
from time import localtime, strftime
from typing import Any

import numpy

from gateway.lab.log_report.lines import LONGEST_MS, Line

MOST_GROUPS, MOST_CAUSES, LONGEST_NAME = 2000, 40, 200
# A percentile is within this share of the true one, or else under the log's own resolution.
PERCENTILE_ERROR, _SHORTEST_MS = 0.01, 0.01
LATENCIES = ("ttft_ms", "tpot_ms", "stall_ms", "queue_ms", "duration_ms")
RANKS = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_COUNTS = (
    *("met", "missed", "failed", "left", "batch"),
    *("input", "cached", "output", "described", "guarded", "resumable"),
)

# Each bucket ends this many times as high as it starts. The first is for what is too short.
_RATIO = (1 + PERCENTILE_ERROR) / (1 - PERCENTILE_ERROR)
_PER_LOG = 1 / log(_RATIO)
_OFFSET = 1 - log(_SHORTEST_MS) * _PER_LOG
_BUCKETS = int(log(LONGEST_MS) * _PER_LOG + _OFFSET) + 1


@lru_cache(maxsize=2**16)
def _local(quarter_hour: float, form: str) -> str:
    """Every time zone is a whole number of quarters of an hour from UTC."""
    return strftime(form, localtime(quarter_hour * 900))


GROUPINGS: dict[str, Callable[[Line], str]] = {
    "day": lambda line: _local(line.timestamp // 900, "%Y-%m-%d"),
    "hour": lambda line: _local(line.timestamp // 900, "%Y-%m-%d %H:00"),
    "model": lambda line: line.model[:LONGEST_NAME],
    "tenant": lambda line: line.tenant[:LONGEST_NAME],
    "class": lambda line: line.slo_class[:LONGEST_NAME],
    "policy": lambda line: (line.policy or "")[:LONGEST_NAME],
}
_latencies_of = attrgetter(*LATENCIES)


class Totals:
    def __init__(self) -> None:
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._causes = Counter[str]()
        self._buckets = [array("I", [0]) * _BUCKETS for _ in LATENCIES]

    def add(self, line: Line) -> None:
        counts, outcome = self._counts, "batch" if line.is_batch else line.outcome
        counts[outcome] += 1
        counts["input"] += line.input_tokens
        counts["cached"] += line.cached_tokens
        counts["output"] += line.output_tokens
        if line.guarded is not None:
            counts["described"] += 1
            counts["guarded"] += line.guarded
            counts["resumable"] += line.resumable or 0
        if outcome == "missed" or outcome == "failed":
            self._add_cause((line.cause or "unknown")[:LONGEST_NAME], 1)
        elif outcome != "met":
            return
        if line.status == 200:
            for buckets, ms in zip(self._buckets, _latencies_of(line), strict=True):
                if ms is not None:
                    buckets[int(log(ms) * _PER_LOG + _OFFSET) if ms > _SHORTEST_MS else 0] += 1

    def merge(self, other: "Totals") -> None:
        for name, count in other._counts.items():
            self._counts[name] += count
        for cause, count in other._causes.items():
            self._add_cause(cause, count)
        for ours, theirs in zip(self._buckets, other._buckets, strict=True):
            numpy.asarray(ours)[:] += numpy.asarray(theirs)

    def figures(self) -> dict[str, Any]:
        counts = self._counts
        outcomes = {name: counts[name] for name in ("met", "missed", "failed", "left", "batch")}
        return {
            "requests": sum(outcomes.values()),
            "attainment": _share(
                counts["met"], counts["met"] + counts["missed"] + counts["failed"]
            ),
            "outcomes": outcomes,
            "causes": dict(sorted(self._causes.items(), key=lambda item: (-item[1], item[0]))),
            "tokens": {name: counts[name] for name in ("input", "cached", "output")},
            "guarded": _share(counts["guarded"], counts["described"]),
            "resumable": _share(counts["resumable"], counts["described"]),
            "described": counts["described"],
        } | dict(zip(LATENCIES, map(_percentiles, self._buckets), strict=True))

    def _add_cause(self, cause: str, count: int) -> None:
        has_room = cause in self._causes or len(self._causes) < MOST_CAUSES
        self._causes[cause if has_room else "other"] += count


class Groups:
    """The groups that come after the first `MOST_GROUPS` are added up as one."""

    def __init__(self, by: Sequence[str]) -> None:
        self._by = by
        self._totals: dict[tuple[str, ...], Totals] = {}
        self._others = Totals()

    def add(self, lines: Sequence[Line]) -> None:
        keys = zip(*[map(GROUPINGS[name], lines) for name in self._by], strict=True)
        for key, line in zip(keys, lines, strict=True):
            (self._totals.get(key) or self._new(key)).add(line)

    def figures(self) -> dict[str, Any]:
        others = self._others.figures()
        return {
            "total": _sum([*self._totals.values(), self._others]).figures(),
            "by": list(self._by),
            "groups": [
                dict(zip(self._by, key, strict=True)) | self._totals[key].figures()
                for key in sorted(self._totals)
            ],
            "other_groups": others if others["requests"] else None,
        }

    def _new(self, key: tuple[str, ...]) -> Totals:
        if len(self._totals) >= MOST_GROUPS:
            return self._others
        return self._totals.setdefault(key, Totals())


def _sum(parts: Iterable[Totals]) -> Totals:
    total = Totals()
    for part in parts:
        total.merge(part)
    return total


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _percentiles(buckets: Sequence[int]) -> dict[str, float | None]:
    below = numpy.cumsum(buckets)

    def at(share: float) -> float:
        bucket = int(below.searchsorted(ceil(share * int(below[-1]))))
        start: float = _SHORTEST_MS * _RATIO ** (bucket - 1)
        return start * (1 + PERCENTILE_ERROR) if bucket else 0.0

    return {name: at(share) if below[-1] else None for name, share in RANKS.items()}

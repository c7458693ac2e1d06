"""Adds the replicas' parts up to what the page shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import nlargest
from time import time
from typing import Any

from gateway.dashboard.history import Part
from gateway.dashboard.minute import MOST_MOVES, MOST_POINTS, Miss
from gateway.dashboard.search import first_page
from gateway.dashboard.verdict import verdict
from gateway.relay.services import Seam
from gateway.telemetry.record import milliseconds


def overview(status: dict[str, Any], parts: list[Part]) -> dict[str, Any]:
    """`status` is what /admin/status shows. Its figures for one replica are replaced."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    misses, missed = Counter[Miss](), Counter[str]()
    for part in parts:
        for group, name, count in part.minute.counts:
            counts[group][name] += count
        for miss, count in part.minute.misses:
            misses[miss] += count
            missed[miss.slo_class] += count
    ended = counts["ended"]
    state = status | {group: counts[group] for group in ("refusals", "turns", "tokens")}
    state |= {
        "time": time(),
        "queue": sum(part.waiting for part in parts),
        "live": sum(part.live for part in parts),
        "late": sum(part.late for part in parts),
        "oldest_wait_ms": milliseconds(max(part.oldest_wait for part in parts)),
        "attainment": {name: {"met": n - missed[name], "requests": n} for name, n in ended.items()},
        "points": nlargest(MOST_POINTS, (point for p in parts for point in p.minute.points)),
        "move_counts": counts["moves"],
        "moves": _latest([seam for part in parts for seam in part.minute.moves]),
    }
    return state | {"verdict": verdict(state, ended, misses)} | _found(parts)


def _latest(moves: list[Seam]) -> list[Seam]:
    """Hand-offs only where there is room, since the other moves say more."""
    chosen = nlargest(MOST_MOVES, moves, key=lambda seam: (seam.reason != "hand-off", seam.time))
    return sorted(chosen, key=lambda seam: -seam.time)


def _found(parts: list[Part]) -> dict[str, Any]:
    rows = (row | {"replica": part.replica} for part in parts for row in part.found.rows)
    return {
        "recent": first_page(rows),
        "found": {
            "results": _added(part.found.results for part in parts),
            "causes": _added(part.found.causes for part in parts),
            "from_here": sum(part.found.from_here for part in parts),
        },
        "complete_since": {
            result: max(part.complete_since.get(result, 0) for part in parts)
            for result in parts[0].complete_since
        },
    }


def _added(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())

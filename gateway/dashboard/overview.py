"""Adds the replicas' parts up to what the page shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from heapq import nlargest
from time import time
from typing import Any

from gateway.dashboard.history import Part
from gateway.dashboard.minute import MOST_MOVES, MOST_POINTS
from gateway.dashboard.search import first_page
from gateway.dashboard.splits import figures
from gateway.dashboard.verdict import Model, verdict
from gateway.relay.services import Seam
from gateway.telemetry.record import milliseconds


def overview(status: dict[str, Any], parts: list[Part]) -> dict[str, Any]:
    """`status` is what /admin/status shows. Its figures for one replica are replaced."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for part in parts:
        for group, name, count in part.minute.counts:
            counts[group][name] += count
    models = _models(status, parts)
    state = status | {group: counts[group] for group in ("refusals", "turns", "tokens")}
    state |= {
        "time": time(),
        "verdict": verdict(models, status["policy"]),
        "models": sorted(filter(None, models)),
        "queue": sum(part.waiting for part in parts),
        "live": sum(model.live for model in models.values()),
        "late": sum(model.late for model in models.values()),
        "oldest_wait_ms": milliseconds(max(part.oldest_wait for part in parts)),
        "attainment": {
            f"{name or 'model not known'}, {slo_class}" if len(models) > 1 else slo_class: share
            for name, model in models.items()
            for slo_class, share in model.attainment().items()
        },
        "splits": [
            row | figures(row["model"], models.get(row["model"], Model()), counts)
            for row in status.get("splits", ())
        ],
        "points": nlargest(MOST_POINTS, (point for p in parts for point in p.minute.points)),
        "move_counts": counts["moves"],
        "moves": _latest([seam for part in parts for seam in part.minute.moves]),
    }
    return state | _found(parts) | _memory(parts)


def _models(status: dict[str, Any], parts: list[Part]) -> dict[str, Model]:
    """What has no model is the only model's, or else has the empty name."""
    names = {name for backend in status["backends"] for name in backend["models"]}
    names |= {ending.model for part in parts for ending, _ in part.minute.endings} - {""}
    unnamed = min(names) if len(names) == 1 else ""
    models = defaultdict(Model, {name: Model() for name in names or {""}})
    for backend in status["backends"]:
        for name in backend["models"] or [unnamed]:
            models[name].backends.append(backend)
    for part in parts:
        for ending, count in part.minute.endings:
            models[ending.model or unnamed].endings[ending] += count
        for name, tenant, tokens in part.minute.served:
            models[name].served[tenant] += tokens
        for name, found in part.minute.unmeetable:
            models[name].unmeetable[found.slo_class] = found
        for name, live in part.live.items():
            models[name].live += live
            models[name].late += part.late.get(name, 0)
    for model in models.values():
        homes = {backend["fleet"] for backend in model.backends}
        model.fleets = [fleet for fleet in status["fleets"] if fleet["name"] in homes]
    return models


def _latest(moves: list[Seam]) -> list[Seam]:
    """Hand-offs only where there is room, since the other moves say more."""
    chosen = nlargest(MOST_MOVES, moves, key=lambda seam: (seam.reason != "hand-off", seam.time))
    return sorted(chosen, key=lambda seam: -seam.time)


def _found(parts: list[Part]) -> dict[str, Any]:
    """One replica's exact matches put another's partial ones aside."""
    fewest = min(part.found.words_in_part for part in parts)
    best = [part for part in parts if part.found.words_in_part == fewest]
    results = _added(part.found.results for part in best)
    rows = (row | {"replica": part.replica} for part in best for row in part.found.rows)
    return {
        "recent": first_page(rows),
        "found": {
            "results": results,
            "causes": _added(part.found.causes for part in best),
            "from_here": sum(part.found.from_here for part in best),
            "is_exact": not fewest,
            "put_aside": sum(part.found.matches for part in parts) - results.total(),
        },
    }


def _memory(parts: list[Part]) -> dict[str, Any]:
    """The eldest replica has seen every other leave, so one that joins later changes nothing."""
    gone = {name: when for part in reversed(parts) for name, when in part.departures.items()}
    losses = sorted(gone[name] for name in gone.keys() - {part.replica for part in parts})
    whole_since = max([min(part.started for part in parts), *losses])
    return {
        "losses": losses,
        "complete_since": {
            result: max([whole_since, *(part.complete_since[result] for part in parts)])
            for result in parts[0].complete_since
        },
    }


def _added(counts: Iterable[dict[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())

"""Sets the models of each split side by side, over the last minute."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from gateway.dashboard.entries import Result
from gateway.dashboard.verdict import Model
from gateway.live.catalog import Catalog

Weights = Mapping[str, Mapping[str, float]]


def shares(splits: Weights, catalog: Catalog) -> list[dict[str, Any]]:
    """By each model's own name, since a split may list it by an alias."""
    return [
        {"split": split, "model": model.name if model else name, "share": weight / total}
        for split, weights in splits.items()
        for total in [sum(weights.values())]
        for name, weight in weights.items()
        for model in [catalog.model(name)]
    ]


def figures(name: str, model: Model, counts: Mapping[str, Counter[str]]) -> dict[str, Any]:
    """Of all the model's requests, by whatever name they asked for it."""
    results = Counter[Result]()
    for ending, count in model.endings.items():
        results[ending.result] += count
    means = {
        f"{kind}_ms": counts[f"{kind}_us"][name] / timed / 1000 if timed else None
        for kind in ("ttft", "tpot")
        for timed in [counts[f"{kind}_timed"][name]]
    }
    return means | {
        "backends": len(model.usable),
        "live": model.live,
        "requests": results.total(),
        "met": results[Result.MET],
        "failed": results[Result.FAILED] + results[Result.REFUSED],
    }

"""What became of each request, and the summary that `simulate` and `bench` both report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Any, TypeVar

from gateway.lab.workloads.base import Request

GOODPUT_SHARE = 0.9
# A policy may not buy attainment by leaving its misses unserved.
LATEST_FIRST_TOKEN = 60.0

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Outcome:
    request: Request
    ttft: float = inf
    tpot: float = 0.0
    stall: float = 0.0
    end_to_end: float = inf
    error: str | None = None

    @property
    def met(self) -> bool:
        slo = self.request.slo
        return not self.error and self.ttft <= slo.ttft and self.tpot <= slo.tpot


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[max(ceil(share * len(values)) - 1, 0)] if values else None


def attainment(outcomes: Sequence[Outcome]) -> float:
    return sum(o.met for o in outcomes) / len(outcomes) if outcomes else 0.0


def attainment_by(outcomes: Sequence[Outcome], key: Callable[[Request], Key]) -> dict[Key, float]:
    groups: defaultdict[Key, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.request)].append(outcome)
    return {name: attainment(group) for name, group in groups.items()}


def score(outcomes: Sequence[Outcome]) -> float:
    """The attainment that decides goodput: the worst phase's, and a failure if any starved."""
    worst = min(attainment_by(outcomes, lambda r: r.phase).values(), default=0.0)
    starved = any(
        o.ttft > max(LATEST_FIRST_TOKEN, 2 * o.request.slo.ttft) for o in outcomes if not o.error
    )
    return min(worst, GOODPUT_SHARE - 0.01) if starved else worst


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    served = [o for o in outcomes if not o.error]
    errors: defaultdict[str, int] = defaultdict(int)
    for outcome in outcomes:
        if outcome.error:
            errors[outcome.error] += 1
    longest = sorted(outcomes, key=lambda o: -o.request.prompt)[: ceil(len(outcomes) / 10)]
    decoded = [o for o in served if o.request.output > 1]

    def spread(values: list[float]) -> dict[str, float | None]:
        return {f"p{p}": percentile(values, p / 100) for p in (50, 90, 99)}

    return {
        "requests": len(outcomes),
        "errors": dict(errors),
        "attainment": attainment(outcomes),
        "attainment_by_class": attainment_by(outcomes, lambda r: r.slo.name),
        "attainment_longest_tenth": attainment(longest),
        "ttft_s": spread([o.ttft for o in served]),
        "tpot_s": spread([o.tpot for o in decoded]),
        "stall_s": spread([o.stall for o in decoded]),
        "end_to_end_s": spread([o.end_to_end for o in served]),
    }

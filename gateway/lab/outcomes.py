"""What became of each request, and the summary that `simulate` and `bench` both report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import Any, TypeVar

from gateway.lab.workloads.base import Request

HUNG_UP = "hung_up"
# The run ended first.
UNFINISHED = "unfinished"

Key = TypeVar("Key", bound=Hashable)


@dataclass(slots=True)
class Outcome:
    request: Request
    ttft: float = inf
    tpot: float = 0.0
    stall: float = 0.0
    end_to_end: float = inf
    error: str | None = None
    # When it came, and when it ended or failed, in seconds from the start of the run.
    arrived: float = 0.0
    ended: float = 0.0
    # What `ttft_per_1k` adds to its TTFT SLO.
    allowance: float = 0.0
    # Its prompt's tokens that were found in a cache, if that is known.
    cached: int | None = None
    # False if only its end was seen. `ttft` is then the time that its TPOT SLO does not explain.
    is_timed: bool = True

    @property
    def ttft_slo(self) -> float:
        return self.request.slo.ttft + self.allowance

    @property
    def tokens(self) -> int:
        return self.request.prompt + self.request.output

    @property
    def wait(self) -> float:
        """For its first token, or until it ended without one."""
        return min(self.ttft, self.ended - self.arrived)

    @property
    def lateness(self) -> float:
        """How long past its TTFT SLO it waited, for its first token or in vain."""
        waited = self.ended - self.arrived if self.error == HUNG_UP else self.ttft
        return max(waited - self.ttft_slo, 0.0) if waited < inf else 0.0

    @property
    def met(self) -> bool:
        if self.error:
            return False
        if self.request.streamed:
            return self.ttft <= self.ttft_slo and self.tpot <= self.request.slo.tpot
        # Its client sees only its end, so its two SLOs are judged as one sum.
        return self.end_to_end <= self.ttft_slo + self.time_for_later_tokens

    @property
    def time_for_later_tokens(self) -> float:
        later_tokens = self.request.output - 1
        return later_tokens and later_tokens * self.request.slo.tpot


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[max(ceil(share * len(values)) - 1, 0)] if values else None


def spread(values: Sequence[float]) -> dict[str, float | None]:
    ranks = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
    return {name: percentile(values, share) for name, share in ranks.items()}


def attainment(outcomes: Sequence[Outcome]) -> float:
    return sum(o.met for o in outcomes) / len(outcomes) if outcomes else 0.0


def attainment_by(outcomes: Sequence[Outcome], key: Callable[[Request], Key]) -> dict[Key, float]:
    groups: defaultdict[Key, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[key(outcome.request)].append(outcome)
    return {name: attainment(group) for name, group in groups.items()}


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    served = [o for o in outcomes if not o.error]
    longest = sorted(outcomes, key=lambda o: -o.request.prompt)[: ceil(len(outcomes) / 10)]
    tokens = sum(o.tokens for o in outcomes)
    timed = [o for o in served if o.is_timed]
    decoded = [o for o in timed if o.request.output > 1]
    counted = [o for o in served if o.cached is not None]
    prompts = sum([o.request.prompt for o in counted])
    return {
        "requests": len(outcomes),
        "errors": dict(Counter(o.error for o in outcomes if o.error)),
        "attainment": attainment(outcomes),
        "attainment_by_class": attainment_by(outcomes, lambda r: r.slo.name),
        "attainment_longest_tenth": attainment(longest),
        "attainment_by_tokens": sum(o.tokens for o in outcomes if o.met) / max(tokens, 1),
        "worst_lateness_s": max([o.lateness for o in outcomes], default=0.0),
        "cache_hits": sum([o.cached or 0 for o in counted]) / prompts if prompts else None,
        "ttft_s": spread([o.ttft for o in timed]),
        "ttft_in_slos": spread([o.ttft / o.ttft_slo for o in timed if o.ttft_slo < inf]),
        "tpot_s": spread([o.tpot for o in decoded]),
        "stall_s": spread([o.stall for o in decoded]),
        "end_to_end_s": spread([o.end_to_end for o in served]),
    }

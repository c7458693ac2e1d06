"""Short runs on a small fleet: the best settings for each way of routing, and their goodput."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE
from gateway.lab.kv_cache import Offload
from gateway.lab.planning.demand import WORTH_IT, Demand
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.tuning import KNOBS, starting_point

_PRECISION = 0.04
# The precision of a search whose answer no setting is chosen by.
_ROUGHLY = 0.1
_TAICHI = Deployment("taichi", connector=False)


@dataclass(frozen=True)
class Option:
    deployment: Deployment
    # The goodput of a backend: 0 if it meets the SLOs under no load.
    each: float


class Sizer:
    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        each = demand.first_guess()
        self._set_fleet(each)
        self._untuned = self._measure(_TAICHI, each)
        # A lone backend says nothing of routing, nor of a connector.
        if self._backends == 1 and 0 < self._untuned.each < demand.load:
            self._set_fleet(self._untuned.each)
            self._untuned = self._measure(_TAICHI, self._untuned.each)
        self._guess = self._untuned.each or each

    def stock(self, plain: Option) -> Option:
        stock = Deployment("stock", connector=False)
        return self._measure(stock, 0.8 * plain.each or self._guess, roughly=True)

    def tuned_plain(self) -> Option:
        """The best routing that needs neither a queue nor a connector."""
        policy = "cache-aware" if any(r.segments for r in self._demand.sample) else "aggregated"
        start = replace(starting_point(self._trial, policy), connector=False)
        trial, best = self._trial, start
        most = trial.rough_goodput(start, 0.9 * self._guess * self._backends, _PRECISION)
        chunks = [max(32 * round(start.chunk_size * part / 32), 64) for part in (0.7, 0.4)]
        chunks.append(min(start.chunk_size * 3 // 2, 2048))
        changes: list[dict[str, Any]] = [{"chunk_size": chunk} for chunk in chunks]
        for change in changes + [{"knob": knob} for knob in KNOBS[policy]]:
            candidate, target = replace(best, **change), WORTH_IT * (most or 0.1 * trial.bound)
            if candidate != best and trial.score(candidate, target) >= GOODPUT_SHARE:
                best = candidate
                most = max(trial.rough_goodput(best, target, _PRECISION), target)
        return Option(best, most / self._backends)

    def taichi(self, plain: Option) -> Option:
        """vLLM's usual chunk size and no connector, unless another setting does clearly better."""
        best, small = self._untuned, plain.deployment.chunk_size
        chunks = sorted({2048, min(2 * small, 2048), min(small, 2048)}, reverse=True)
        for connector in (False, True)[: self._backends]:
            for chunk in chunks:
                candidate = replace(_TAICHI, chunk_size=chunk, connector=connector)
                target = WORTH_IT * (best.each or plain.each or self._guess)
                if candidate != _TAICHI and self._passes(candidate, target):
                    best = Option(candidate, max(self._measure(candidate, target).each, target))
        return best

    def with_tier(self, option: Option, tier: Offload | None) -> Option:
        other = replace(self._demand, offload=tier).trial(self._backends)
        goodput = other.rough_goodput(option.deployment, option.each * self._backends, _ROUGHLY)
        return replace(option, each=goodput / self._backends)

    def strict(self, option: Option) -> float:
        """The load on a backend at which 99% are in SLO."""
        guess = 0.8 * option.each * self._backends
        goodput = self._trial.rough_goodput(option.deployment, guess, _ROUGHLY, STRICT_SHARE)
        return min(goodput / self._backends, option.each)

    def _set_fleet(self, each: float) -> None:
        most = max(self._demand.most_backends(each) // 2, 2)
        self._backends = min(ceil(self._demand.load / each), most)
        self._trial = self._demand.trial(self._backends)

    def _passes(self, deployment: Deployment, each: float) -> bool:
        load = each * self._backends
        return load < self._trial.bound and (self._trial.score(deployment, load) >= GOODPUT_SHARE)

    def _measure(self, deployment: Deployment, guess: float, roughly: bool = False) -> Option:
        precision = _ROUGHLY if roughly else _PRECISION
        goodput = self._trial.rough_goodput(deployment, guess * self._backends, precision)
        return Option(deployment, goodput / self._backends)

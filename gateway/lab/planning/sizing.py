"""Short runs on a small fleet: the best settings for each way of routing, and their goodput."""

from dataclasses import dataclass, replace
from math import ceil

from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE
from gateway.lab.kv_cache import Offload
from gateway.lab.planning.trials import WORTH_IT, Trials
from gateway.lab.simulation.deployments import Deployment

# The precision of a search whose answer no setting is chosen by.
_ROUGHLY = 0.1
_TAICHI = Deployment("taichi", connector=False)


@dataclass(frozen=True)
class Option:
    deployment: Deployment
    # The goodput of a backend: 0 if it meets the SLOs under no load.
    each: float


class Sizer:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        each = trials.rough_goodput()
        self._set_fleet(each)
        self._untuned = self._measure(_TAICHI, each)
        # A lone backend says nothing of routing, nor of a connector.
        if self._backends == 1 and 0 < self._untuned.each < trials.load:
            self._set_fleet(self._untuned.each)
            self._untuned = self._measure(_TAICHI, self._untuned.each)
        self._guess = self._untuned.each or each

    def stock(self, plain: Option) -> Option:
        stock = Deployment("stock", connector=False)
        return self._measure(stock, 0.8 * plain.each or self._guess, _ROUGHLY)

    def tuned_plain(self) -> Option:
        """The best routing that needs neither a queue nor a connector."""
        policy = "cache-aware" if any(r.segments for r in self._trials.sample) else "aggregated"
        start = replace(self._experiment.starting_point(policy), connector=False)
        best, goodput = self._experiment.tune(start, 0.9 * self._guess * self._backends)
        return Option(best, goodput / self._backends)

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
        other = replace(self._trials, offload=tier).experiment(self._backends)
        goodput = other.goodput(option.deployment, option.each * self._backends, _ROUGHLY)
        return replace(option, each=goodput / self._backends)

    def strict(self, option: Option) -> float:
        """The load on a backend at which 99% are in SLO."""
        guess = 0.8 * option.each * self._backends
        goodput = self._experiment.goodput(option.deployment, guess, _ROUGHLY, STRICT_SHARE)
        return min(goodput / self._backends, option.each)

    def _set_fleet(self, each: float) -> None:
        most = max(self._trials.most_backends(each) // 2, 2)
        self._backends = min(ceil(self._trials.load / each), most)
        self._experiment = self._trials.experiment(self._backends)

    def _passes(self, deployment: Deployment, each: float) -> bool:
        load = each * self._backends
        return load < self._experiment.bound() and (
            self._experiment.score(deployment, load) >= GOODPUT_SHARE
        )

    def _measure(self, deployment: Deployment, guess: float, precision: float = 0.0) -> Option:
        goodput = self._experiment.goodput(deployment, guess * self._backends, precision)
        return Option(deployment, goodput / self._backends)

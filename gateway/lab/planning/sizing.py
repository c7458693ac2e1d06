"""How many backends each way of running a fleet needs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from statistics import fmean
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE, steady
from gateway.lab.hardware.profile import Profile
from gateway.lab.outcomes import percentile, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads.base import Request, Workload

# A larger fleet is taken to carry this one's load per backend.
LARGEST_SIMULATED = 8
# Runs are sized by their output tokens, which is what takes the simulator's time.
_TOKENS_PER_RUN = 350_000
_PRECISION = 0.015


@dataclass(frozen=True)
class Sized:
    deployment: Deployment
    # `None` if it meets the SLOs at no rate.
    backends: int | None
    goodput_per_backend: float


class Sizer:
    def __init__(
        self,
        workload: Workload,
        profile: Profile,
        rate: float,
        seed: int,
        on_run: Callable[[Deployment, float], None],
    ) -> None:
        self.sample = workload.sample(rate, 2000, seed)
        self._profile, self._rate = profile, rate
        count = min(max(round(_TOKENS_PER_RUN / fmean(r.output for r in self.sample)), 200), 2000)
        self._fewest = ceil(rate / workload.bound([profile], seed=seed))
        backends = min(ceil(1.1 * self._fewest), LARGEST_SIMULATED)
        self._experiment = Experiment(workload, [profile] * backends, count, seed, on_run=on_run)

    def stock(self) -> Sized:
        deployment = Deployment("stock", connector=False)
        return self._size(deployment, self._experiment.goodput(deployment, None, _PRECISION))

    def tuned_plain(self) -> Sized:
        """The best routing that needs neither a queue nor a connector."""
        policy = "cache-aware" if any(r.segments for r in self.sample) else "aggregated"
        start = replace(self._experiment.starting_point(policy), connector=False)
        return self._size(*self._experiment.tune(start))

    def taichi(self, connector: bool, plain: Sized) -> Sized:
        """Tries vLLM's usual chunk size, and smaller ones near that which suits plain routing."""
        experiment, small = self._experiment, plain.deployment.chunk_size
        best = Deployment("taichi", connector=connector)
        guess = plain.goodput_per_backend * len(experiment.fleet) or None
        best_rate = experiment.goodput(best, guess, _PRECISION)
        for chunk in sorted({min(2 * small, 2048), small} - {2048}, reverse=True):
            candidate, target = replace(best, chunk_size=chunk), 1.015 * (best_rate or guess or 1)
            if experiment.score(candidate, target) >= GOODPUT_SHARE:
                best, best_rate = (
                    candidate,
                    experiment.goodput(candidate, 1.03 * target, _PRECISION),
                )
        return self._size(best, best_rate)

    def price(self, sized: Sized) -> dict[str, Any]:
        """Who misses when its backends run at their goodput, and the rate at which few do."""
        experiment, backends = self._experiment, len(self._experiment.fleet)
        rate = sized.goodput_per_backend * backends
        found = summarise(steady(experiment.settled_run(sized.deployment, rate).outcomes))
        strict = experiment.goodput(sized.deployment, 0.8 * rate, 2 * _PRECISION, STRICT_SHARE)
        shown = ("attainment_by_tokens", "attainment_longest_tenth", "worst_lateness_s")
        each = min(strict, rate) / backends
        return {"goodput_99_per_backend": each} | {name: found[name] for name in shown}

    def _size(self, deployment: Deployment, goodput: float) -> Sized:
        each = goodput / len(self._experiment.fleet)
        if not each:
            return Sized(deployment, None, 0.0)
        backends = max(ceil(self._rate / each), self._fewest)
        # A small fleet absorbs bursts worse, so its size is confirmed at the very rate.
        while backends <= LARGEST_SIMULATED and not self._suffices(deployment, backends):
            backends += 1
        return Sized(deployment, backends, each)

    def _suffices(self, deployment: Deployment, backends: int) -> bool:
        experiment = replace(self._experiment, fleet=[self._profile] * backends)
        return experiment.score(deployment, self._rate) >= GOODPUT_SHARE


def why_impossible(requests: list[Request], profile: Profile) -> str | None:
    """Says so if too many requests would miss even with a backend each, and what could be met."""
    longest = min(profile.max_model_len, profile.kv_tokens)
    too_long = [r.prompt + r.output > longest for r in requests]
    if fmean(too_long) > 1 - GOODPUT_SHARE:
        return (
            f"{fmean(too_long):.0%} of the requests are longer than its {longest:,}-token context"
        )
    seen: set[int | None] = set()
    ttfts, tpots, late, slow = [], [], [], []
    for request in requests:
        cached = sum(length for name, length in request.segments if name in seen)
        seen.update([name for name, _ in request.segments], [request.answer_segment])
        fresh = max(request.prompt - cached, 1)
        ttfts.append(profile.step_seconds(fresh, 1, fresh * (cached + fresh / 2), 0))
        step = profile.step_seconds(
            1 + profile.draft_tokens, 1, 0, request.prompt + request.output / 2
        )
        tpots.append(step / profile.tokens_per_step)
        late.append(ttfts[-1] > request.slo.ttft)
        slow.append(request.output > 1 and tpots[-1] > request.slo.tpot)
    missing = fmean(map(max, late, slow, too_long))
    if missing <= 1 - GOODPUT_SHARE:
        return None
    ttft, tpot = (1000 * (percentile(times, 0.95) or 0) for times in (ttfts, tpots))
    return (
        f"{missing:.0%} of the requests would miss even on an idle backend, where 95% get "
        f"a TTFT of {ttft:,.0f} ms and a TPOT of {tpot:,.0f} ms"
    )

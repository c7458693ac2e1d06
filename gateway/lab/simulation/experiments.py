"""Goodput for one deployment, and the search for a baseline's best settings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from gateway.lab import goodput
from gateway.lab.goodput import GOODPUT_SHARE, LENGTHS, judge
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.simulation.simulator import Run, Simulator
from gateway.lab.workloads.base import Workload
from gateway.scheduling.types import Tuning

CHUNK_SIZES = (
    64,
    96,
    128,
    160,
    192,
    256,
    320,
    384,
    448,
    544,
    640,
    768,
    1024,
    1536,
    2048,
    4096,
    8192,
)
_KNOBS = {
    "aggregated": (0, 1),
    "predicted-latency": (0.1, 1, 5, -0.1, -1),
    "cache-aware": (2, 8, 32),
    "shortest-first": (1, 1024, 256, 4096),
    "split-shortest-first": (1, 1024, 256, 4096),
}
# Their decoders take no prompts, so the decoders' chunk size does not matter.
_DISAGGREGATED = ("disaggregated", "split-shortest-first")
SPLIT_POLICIES = (*_DISAGGREGATED, "taichi-paper", "taichi-in-engine")
# A run is given up at this many times the misses allowed, well past the point of failing.
_HOPELESS = 1.5


@dataclass
class Experiment:
    workload: Workload
    fleet: Sequence[Profile]
    count: int = 4000
    seed: int = 0
    tuning: Tuning = field(default_factory=Tuning)
    # Told of every run before it starts, to show progress.
    on_run: Callable[[Deployment, float], None] = lambda deployment, rate: None
    replicas: Callable[[], Replicas | None] = lambda: None
    # Without it, the scheduler has to learn chunk sizes and limits on sequences.
    tells_limits: bool = True
    offload: Offload | None = None
    _bound: float = field(default=0.0, init=False)

    def bound(self) -> float:
        self._bound = self._bound or self.workload.bound(self.fleet, self.count, self.seed)
        return self._bound

    def run(
        self, deployment: Deployment, rate: float, length: int = 1, give_up_at: float = 1.0
    ) -> Run:
        self.on_run(deployment, rate)
        requests = self.workload.sample(rate, length * self.count, self.seed)
        return self.simulator(deployment).run(requests, give_up_at)

    def simulator(self, deployment: Deployment) -> Simulator:
        return Simulator(
            self.fleet,
            deployment,
            self.seed,
            self.tuning,
            self.replicas(),
            tells_limits=self.tells_limits,
            offload=self.offload,
        )

    def settled_run(self, deployment: Deployment, rate: float) -> Run:
        """The shortest run that gives a final verdict, or else the longest."""
        for length in LENGTHS:
            run = self.run(deployment, rate, length)
            if judge(run.outcomes).is_final():
                break
        return run

    def score(self, deployment: Deployment, rate: float, share: float = GOODPUT_SHARE) -> float:
        for length in LENGTHS:
            run = self.run(deployment, rate, length, _HOPELESS * (1 - share))
            if run.given_up:
                return attainment(run.outcomes)
            verdict = judge(run.outcomes)
            if verdict.is_final(share):
                break
        return verdict.score(share)

    def goodput(
        self,
        deployment: Deployment,
        guess: float | None = None,
        precision: float = 0.01,
        share: float = GOODPUT_SHARE,
    ) -> float:
        """Unless requests may go unserved, never over the bound: no rate above it can last."""
        bound, first = self.bound(), self.workload.sample(1.0, 1, self.seed)[0]
        most = inf if first.slo.shed or first.patience < inf else bound
        search = goodput.search(guess or 0.75 * bound, precision, 1.04 if guess else 1.15, share)
        try:
            rate = next(search)
            while True:
                result = self.score(deployment, rate, share)
                if result >= share and rate >= most:
                    return most
                rate = search.send(result)
        except StopIteration as found:
            return min(float(found.value), most)

    def tune(self, start: Deployment, guess: float | None = None) -> tuple[Deployment, float]:
        """Climbs from `start` until no neighbouring setting passes at a rate 1.5% higher."""
        best, best_rate = start, self.goodput(start, guess)
        tried = {start}
        bound = self.bound()
        while best_rate < bound:
            target = min(max(best_rate * 1.015, 0.02 * bound), bound)
            for candidate in _neighbours(best, self.fleet):
                if candidate in tried:
                    continue
                tried.add(candidate)
                if self.score(candidate, target) >= GOODPUT_SHARE:
                    best, best_rate = candidate, max(self.goodput(candidate, target * 1.03), target)
                    break
            else:
                break
        return best, best_rate

    def starting_point(self, policy: str) -> Deployment:
        """A chunk size whose full step just fits the tightest TPOT SLO."""
        if policy in ("taichi", "stock"):
            return Deployment(policy)
        requests = self.workload.sample(1.0, 200, self.seed)
        profile, tpot = self.fleet[0], min(r.slo.tpot for r in requests)
        fitting = [c for c in CHUNK_SIZES if profile.step_seconds(c, 32, 0, 50_000) <= tpot]
        chunk = min(fitting[-1] if fitting else 128, 2048)
        knob = _KNOBS[policy][1] if policy in _KNOBS else 0.0
        if policy not in SPLIT_POLICIES:
            return Deployment(policy, chunk, knob=knob)
        prefill = sum(profile.least_seconds(r.prompt, 0) for r in requests)
        share = prefill / sum(profile.least_seconds(r.prompt, r.output) for r in requests)
        if policy in _DISAGGREGATED:
            chunk = 2048
        else:
            share /= 2  # Its decode-heavy backends prefill too.
        prefillers = min(max(round(share * len(self.fleet)), 1), len(self.fleet) - 1)
        return Deployment(policy, chunk, prefillers, knob=knob)


def _neighbours(deployment: Deployment, fleet: Sequence[Profile]) -> Iterator[Deployment]:
    backends = len(fleet)
    if deployment.prefillers and fleet[0] != fleet[-1]:
        yield replace(deployment, reverse=not deployment.reverse)
    if deployment.policy == "stock":
        return
    if deployment.policy not in _DISAGGREGATED:
        for chunk in _near(deployment.chunk_size, (-1, 1, -2, 2, -4, 4)):
            yield replace(deployment, chunk_size=chunk)
    for knob in _KNOBS.get(deployment.policy, ()):
        yield replace(deployment, knob=knob)
    if deployment.prefillers:
        stride = max(backends // 8, 1)
        for count in (deployment.prefillers + stride, deployment.prefillers - stride):
            if 0 < count < backends:
                yield replace(deployment, prefillers=count)
                if deployment.policy not in _DISAGGREGATED:
                    # The decode-heavy backends' chunk size sets how much prefill is left to them.
                    for chunk in _near(deployment.chunk_size, (-2, 2)):
                        yield replace(deployment, prefillers=count, chunk_size=chunk)
        for chunk in _near(deployment.prefill_chunk_size, (-2, 1)):
            yield replace(deployment, prefill_chunk_size=chunk)


def _near(chunk: int, offsets: Sequence[int]) -> list[int]:
    index = min(range(len(CHUNK_SIZES)), key=lambda i: abs(CHUNK_SIZES[i] - chunk))
    return [CHUNK_SIZES[index + o] for o in offsets if 0 <= index + o < len(CHUNK_SIZES)]

"""Trials of requests that arrive at a given rate."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import ceil
from statistics import fmean

from gateway.lab.goodput import COOL_DOWN, GOODPUT_SHARE, LENGTHS, judge, steady
from gateway.lab.outcomes import attainment
from gateway.lab.planning.trials import Check, Coarse, Trials, who_pays
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Run, Simulator
from gateway.lab.workloads.base import Request, Workload

# Short runs are sized by their output tokens, which take much of the simulator's time.
_TOKENS_PER_RUN, _FEWEST, _MOST = 150_000, 300, 1000
# A check is this many times as long, or a whole trace of up to this many requests.
_LONGER, MOST_CHECKED = 5, 25_000
_MOST_BACKENDS = 16
_ALL = 10**9


@dataclass
class _Quick(Coarse):
    least_wait: float = 0.0
    _scores: dict[tuple[Deployment, float, float], float] = field(default_factory=dict, init=False)

    def score(self, deployment: Deployment, rate: float, share: float = GOODPUT_SHARE) -> float:
        """From one run, which need not have settled: the checks are what must."""
        if (key := (deployment, rate, share)) not in self._scores:
            self.on_run(deployment, rate)
            requests = self.workload.sample(rate, self.count, self.seed)
            run = self.play(deployment, requests, 1.5 * (1 - share))
            outcomes = run.outcomes
            self._scores[key] = (
                attainment(outcomes) if run.given_up else judge(outcomes).score(share)
            )
        return self._scores[key]

    def play(self, deployment: Deployment, requests: list[Request], give_up_at: float) -> Run:
        simulator = Simulator(
            self.fleet, deployment, self.seed, offload=self.offload, stretches=True
        )
        simulator.least_wait = self.least_wait
        return simulator.run(requests, give_up_at)


@dataclass
class AtARate(Trials):
    workload: Workload = field(kw_only=True)

    @cached_property
    def sample(self) -> list[Request]:
        return self.workload.sample(self.load, 2000, self.seed)

    @cached_property
    def _count(self) -> int:
        return min(
            max(round(_TOKENS_PER_RUN / fmean(r.output for r in self.sample)), _FEWEST), _MOST
        )

    def rough_goodput(self) -> float:
        return 0.8 * self.workload.bound([self.profile], seed=self.seed)

    def most_backends(self, each: float) -> int:
        return _MOST_BACKENDS

    def experiment(self, backends: int) -> _Quick:
        fleet = [self.profile] * backends
        quick = _Quick(self.workload, fleet, self._count, self.seed, offload=self.offload)
        quick.least_wait = self.least_wait
        quick.on_run = lambda tried, rate: self.on_run(f"{tried.policy} at {rate:.3g} requests/s")
        return quick

    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        self.on_run(f"checking {backends} backends at {load:.3g} requests/s")
        experiment, count = replace(self.experiment(backends), seed=self.seed + 1), 0
        for length in LENGTHS:
            if count >= length * _LONGER * self._count:
                continue
            requests, extent = self._long(load, length * _LONGER * self._count)
            run, count = experiment.play(deployment, requests, 1 - GOODPUT_SHARE), len(requests)
            if run.given_up:
                return Check(backends, load, extent, count, None, {})
            if (verdict := judge(run.outcomes)).is_final():
                break
        share, grows = verdict.attainment, verdict.queue_grows
        if self.workload.natural_rate:
            # A trace's peak may be at either end, and its load may rise with no queue to show.
            by_arrival = sorted(run.outcomes, key=lambda o: o.arrived)
            share = min(share, attainment(by_arrival))
            grows &= attainment(by_arrival[-ceil(COOL_DOWN * count) :]) < GOODPUT_SHARE
        paying = who_pays(steady(run.outcomes))
        return Check(backends, load, extent, count, share, paying, verdict.starved, grows)

    def rate(self, check: Check) -> float:
        return self.load

    def _long(self, rate: float, count: int) -> tuple[list[Request], str]:
        if not self.workload.natural_rate:
            requests = repeated(self.workload.sample(rate, count, self.seed + 1), rate, count)
            return requests, f"{len(requests):,} requests"
        whole = self.workload.sample(rate, _ALL, self.seed + 1)
        if len(whole) > MOST_CHECKED:
            return self._busiest(whole), f"the trace's busiest {MOST_CHECKED:,} requests in a row"
        requests = repeated(whole, rate, count)
        times = f", {len(requests) // len(whole)} times over" * (len(requests) > len(whole))
        return requests, f"the whole trace of {len(whole):,} requests{times}"

    def _busiest(self, whole: list[Request]) -> list[Request]:
        work = [0.0, *accumulate(self.profile.least_seconds(r.prompt, r.output) for r in whole)]

        def busy(first: int) -> float:
            seconds = whole[first + MOST_CHECKED - 1].at - whole[first].at
            return (work[first + MOST_CHECKED] - work[first]) / max(seconds, 1e-9)

        first = max(range(len(whole) - MOST_CHECKED + 1), key=busy)
        return [replace(r, at=r.at - whole[first].at) for r in whole[first : first + MOST_CHECKED]]


def repeated(trace: list[Request], rate: float, count: int) -> list[Request]:
    """All of a trace, as often as it takes to have `count` requests. No lap shares a prefix."""

    def on_lap(request: Request, lap: int) -> Request:
        answer = request.answer_segment
        return replace(
            request,
            at=request.at + lap * len(trace) / rate,
            segments=tuple([(hash((lap, name)) % 2**60, n) for name, n in request.segments]),
            answer_segment=None if answer is None else hash((lap, answer)) % 2**60,
        )

    laps = range(1, ceil(count / len(trace)))
    return trace + [on_lap(request, lap) for lap in laps for request in trace]

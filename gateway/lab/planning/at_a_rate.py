"""The runs of a plan for requests that arrive at a given rate."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from math import ceil
from statistics import fmean

from gateway.lab.goodput import COOL_DOWN, GOODPUT_SHARE, LENGTHS, judge, steady
from gateway.lab.outcomes import attainment
from gateway.lab.planning.demand import Check, Demand, who_pays
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.base import Request, Workload

# Short runs are sized by their output tokens, which take much of the simulator's time.
_TOKENS_PER_RUN, _FEWEST, _MOST = 150_000, 300, 1000
# A check is this many times as long, or a whole trace of up to this many requests.
_LONGER, MOST_CHECKED = 5, 25_000
_MOST_BACKENDS = 16
_ALL = 10**9


@dataclass
class AtARate(Demand):
    workload: Workload = field(kw_only=True)

    @cached_property
    def sample(self) -> list[Request]:
        return self.workload.sample(self.load, 2000, self.seed)

    @cached_property
    def traffic(self) -> OpenLoop:
        count = round(_TOKENS_PER_RUN / fmean(r.output for r in self.sample))
        return OpenLoop(self.workload, min(max(count, _FEWEST), _MOST))

    def first_guess(self) -> float:
        return 0.8 * self.workload.bound([self.profile], seed=self.seed)

    def most_backends(self, each: float) -> int:
        return _MOST_BACKENDS

    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        self.on_run(f"checking {backends} backends at {load:.3g} requests/s")
        trial, count = replace(self.trial(backends), seed=self.seed + 1), 0
        for length in LENGTHS:
            if count >= length * _LONGER * self.traffic.count:
                continue
            requests, extent = self._long(load, length * _LONGER * self.traffic.count)
            run, count = trial.simulator(deployment).run(requests, 1 - GOODPUT_SHARE), len(requests)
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

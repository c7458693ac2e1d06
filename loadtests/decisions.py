"""The scheduler's time for each request that it starts, in a small fleet and in a large one.

    python -m loadtests.decisions

No engine runs. Each step of a steady state ends the oldest prefill and the oldest stream, brings
an arrival, and decides. The time counts everything but the tokens, periodic work included.
"""

from collections import deque
from itertools import count
from random import Random
from statistics import median
from time import perf_counter

from gateway.lab.reports import table
from gateway.scheduling.decisions import Move, Start
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import BackendSpec, Slo

SLO = Slo("chat", 30.0, 0.1)
PROMPT, PREFILL_SECONDS = 1000, 0.125
FLEETS = ((4, 100, 0), (256, 10_000, 5000), (256, 10_000, 0), (1000, 40_000, 5000))


class SteadyFleet:
    def __init__(self, backends, live, waiting):
        self.scheduler, self.now = Scheduler(POLICIES["taichi"]), 0.0
        self.live, self.waiting, self.step_seconds = live, waiting, PREFILL_SECONDS / backends
        self.prefills, self.streams = deque(), deque()
        self.ids, self.random = count(), Random(0)
        self.spent = self.started = 0
        for index in range(backends):
            spec = BackendSpec(f"b{index}", kv_tokens=300_000, exports=True, imports=True)
            self.scheduler.backend_changed(spec, True)
        while len(self.streams) < live:
            self.step()

    def step(self):
        self.now += self.step_seconds
        scheduler, now = self.scheduler, self.now
        jobs = []
        while len(jobs) + scheduler.waiting <= self.waiting:
            marks = [(self.random.getrandbits(56), 250 * (n + 1)) for n in range(4)]
            jobs.append(Job(next(self.ids), now, JobSpec(PROMPT, SLO, marks)))
        for _ in range(min(len(self.streams), 16)):
            stream = self.streams[self.random.randrange(len(self.streams))]
            if (due := round((now - stream.first_token) / 0.025) - stream.generated) > 0:
                scheduler.tokens_came(stream, due, now)
        began = perf_counter()
        while self.prefills and self.prefills[0][0] <= now:
            _, job, hands_off = self.prefills.popleft()
            scheduler.tokens_came(job, 1, now)
            if hands_off:
                scheduler.exported(job, True, now)
                scheduler.tokens_came(job, 1, now)
            self.streams.append(job)
        while len(self.streams) > self.live:
            scheduler.finished(self.streams.popleft(), now, True)
        for job in jobs:
            scheduler.arrived(job, now)
        for decision in scheduler.decide(now):
            if isinstance(decision, Start):
                self.prefills.append((now + PREFILL_SECONDS, decision.job, decision.hand_off))
                self.started += 1
            elif isinstance(decision, Move):
                scheduler.move_declined(decision.job)
        self.spent += perf_counter() - began

    def microseconds(self):
        self.spent = self.started = 0
        while self.started < 2000:
            self.step()
        jobs = self.scheduler.ledger.jobs
        if sum(job.stage is not Stage.QUEUED for job in jobs) < self.live:
            raise RuntimeError("the fleet did not stay full")
        return 1e6 * self.spent / self.started


def main():
    fleets = [SteadyFleet(*size) for size in FLEETS]
    rounds = [[fleet.microseconds() for fleet in fleets] for _ in range(5)]
    costs = [median(each) for each in zip(*rounds, strict=True)]
    lines = [
        [*map(str, size), f"{cost:.0f}", f"{cost / costs[0]:.1f}"]
        for size, cost in zip(FLEETS, costs, strict=True)
    ]
    print(table([["Backends", "Live", "Waiting", "us", "Ratio"], *lines]))


if __name__ == "__main__":
    main()

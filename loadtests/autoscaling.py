"""Where an autoscaler that follows `taichi_backends_needed` settles, in simulation.

    python -m loadtests.autoscaling [--only TEXT] [--seed N]

It acts as Kubernetes' does with a target of 1: it rounds the figure up, grows at once, and shrinks
to the most that it has wanted in the last five minutes. Only the second half of a run is judged.
"""

import argparse
from collections import deque
from dataclasses import dataclass, replace
from math import ceil
from statistics import fmean

from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Workload
from gateway.lab.workloads.synthetic import slo

PERIOD, START_UP, WINDOW = 15, 60, 300
MOST_BACKENDS = 16
# The last requests of the judged stretch get this long to end, under the same load.
TAIL = 0.1


@dataclass(frozen=True)
class Case:
    name: str
    workload: Workload
    rate: float
    first_size: int
    seconds: float = 1200
    profile: Profile = A100
    connector: bool = True

    def simulator(self, backends, seed):
        deployment = Deployment("taichi", connector=self.connector)
        return Simulator([self.profile] * backends, deployment, seed)

    def attainment(self, simulator, seconds, seed):
        """Of the requests that came in the second half. One that never ends is a miss."""
        requests = self.workload.sample(self.rate, round(self.rate * seconds * (1 + TAIL)), seed)
        began = []
        for request in requests:
            began.append(request.at if request.follows is None else began[request.follows])
        judged = {id(r) for r, at in zip(requests, began, strict=True) if 0.5 < at / seconds < 1}
        outcomes = simulator.run(requests, give_up_at=0.4).outcomes
        return sum(o.met for o in outcomes if id(o.request) in judged) / len(judged)


class Autoscaler:
    def __init__(self, simulator, size, seconds):
        self.sizes = []
        self._simulator, self._scheduler = simulator, simulator.scheduler
        self._backends = list(self._scheduler.ledger.backends.values())
        self._wanted = deque([size], WINDOW // PERIOD)
        self._size = size
        for backend in self._backends[size:]:
            self._scheduler.backend_changed(backend.spec, up=False)
        for now in range(PERIOD, int(seconds), PERIOD):
            simulator.call_at(now, self._look)

    def _look(self, now):
        needed = self._scheduler.view.capacity.backends_needed()
        self._wanted.append(min(max(ceil(needed), 1), len(self._backends)))
        size = max(self._wanted)
        if size > self._size:
            self._simulator.call_at(now + START_UP, lambda _: self._start(size))
        self._size = size
        self.sizes.append(self._size)
        for backend in self._backends[self._size :]:
            self._scheduler.drain_changed(backend.name, True)
            if self._scheduler.is_empty(backend.name):
                self._scheduler.backend_changed(backend.spec, up=False)

    def _start(self, size):
        for backend in self._backends[: min(size, self._size)]:
            self._scheduler.drain_changed(backend.name, False)
            self._scheduler.backend_changed(backend.spec, up=True)


def settle(case, seed):
    """The fleet's sizes over the second half of the run, and its attainment."""
    simulator = case.simulator(MOST_BACKENDS, seed)
    autoscaler = Autoscaler(simulator, case.first_size, case.seconds)
    attainment = case.attainment(simulator, case.seconds, seed)
    return autoscaler.sizes[len(autoscaler.sizes) // 2 :], attainment


def holds(case, backends, seed):
    simulator = case.simulator(backends, seed)
    return backends > 0 and case.attainment(simulator, case.seconds / 2, seed) >= GOODPUT_SHARE


def smallest_that_holds(case, guess, seed):
    if not holds(case, guess, seed):
        return next(n for n in range(guess + 1, 4 * MOST_BACKENDS) if holds(case, n, seed))
    while guess > 1 and holds(case, guess - 1, seed):
        guess -= 1
    return guess


def cases():
    summaries, fast_chat = synthetic.summaries(), synthetic.chat(slo("chat", 5, 35))
    mixed, scarce = synthetic.BUILT_IN["mixed"](), replace(A100, kv_tokens=80_000)
    return [
        Case("chat 1/100", synthetic.chat(), 14, 8),
        Case("chat 5/35", fast_chat, 12, 2),
        Case("chat 5/35, no connector", fast_chat, 8, 8, connector=False),
        Case("code 3/80", synthetic.code(), 10, 2),
        Case("code 3/80", synthetic.code(), 26, 14),
        Case("summaries 6/50", summaries, 1.9, 8),
        Case("summaries 6/50", summaries, 5.5, 6),
        Case("summaries 6/50, scarce KV", summaries, 2.2, 8, profile=scarce),
        Case("mixed classes", mixed, 5, 2),
        Case("mixed classes", mixed, 13, 12),
        Case("agents 2/50", synthetic.Agents(), 6, 6),
        Case("long reasoning 3/60", synthetic.reasoning(), 1.5, 2, seconds=2400),
        Case("prompts of 32-128K, 60/100", synthetic.long_prompts(), 0.13, 8, seconds=6000),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only cases whose name holds this text")
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    print("| Workload | Requests/s | First size | Settled size | In SLO | Smallest that holds |")
    print("| --- " * 6 + "|")
    for case in (case for case in cases() if args.only in case.name):
        sizes, attainment = settle(case, args.seed)
        least = smallest_that_holds(case, max(round(fmean(sizes)) - 1, 1), args.seed)
        settled = f"{fmean(sizes):.1f} ({min(sizes)} to {max(sizes)})"
        cells = case.name, case.rate, case.first_size, settled, f"{attainment:.1%}", least
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

"""An open loop beside batch work that never runs out."""

from dataclasses import dataclass, replace
from statistics import fmean

from gateway.lab.goodput import steady
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.traffic import OpenLoop, Script
from gateway.scheduling.types import BUILT_IN_CLASSES


@dataclass
class Flooded(OpenLoop):
    """The batch work has the workload's sizes. The report is of the others, but for its rate."""

    outstanding: int = 200
    # Says what a request costs.
    profile: Profile = A100

    def script(self, load, seed, *arguments):
        requests = super().script(load, seed, *arguments).requests
        sizes = self.workload.sample(load, self.outstanding + 8 * len(requests), seed + 1000)
        work = [replace(request, at=0.0, slo=BUILT_IN_CLASSES["batch"]) for request in sizes]

        def after(request):
            if request is requests[-1]:
                work.clear()
            return [work.pop()] if work and request.slo.is_batch else []

        first = [work.pop() for _ in range(min(self.outstanding, len(requests)))]
        return Script([*requests, *first], after=after)

    def report(self, outcomes, load):
        others = [o for o in outcomes if not o.request.slo.is_batch]
        batch, judged = [o for o in outcomes if o.request.slo.is_batch], steady(others)
        start, end = judged[0].arrived, max(o.arrived for o in others)
        done = sum(self._cost(o) for o in batch if start < o.ended <= end and not o.error)
        rate = done / fmean(map(self._cost, outcomes)) / max(end - start, 1e-3)
        failed = sum(bool(o.error) for o in batch)
        return super().report(others, load) | {"batch_per_s": rate, "batch_failed": failed}

    def _cost(self, outcome):
        return self.profile.least_seconds(outcome.request.prompt, outcome.request.output)


def beside_a_flood(run):
    run.bench()
    rate, bound = run.report["batch_per_s"], run.traffic.bound(run.scenario.fleet.profiles(), 0)
    return {
        "batch requests of the mean cost, a second": rate,
        "the same, % of what the bound leaves": 100 * rate / (bound - run.load),
        "batch requests that failed": run.report["batch_failed"],
    }

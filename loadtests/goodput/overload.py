"""What happens past goodput, with clients that leave if they get no token for 45 s."""

from dataclasses import replace

from gateway.lab.goodput import steady
from gateway.lab.outcomes import attainment, attainment_by, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Adjusted
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BUILT_IN_CLASSES

OURS = Deployment("taichi")
PATIENCE = 45.0
LOADS = (1, 1.1, 1.25, 1.5, 2)
# From one gateway through Redis to another, on a busy network.
DELAY = 0.002


def impatient(experiment):
    workload = Adjusted(experiment.workload, lambda r: replace(r, patience=PATIENCE))
    return replace(experiment, workload=workload)


def curve(experiment, goodput, deployment=OURS):
    """A summary at each of `LOADS`."""
    runs = (impatient(experiment).run(deployment, load * goodput) for load in LOADS)
    return [summarise(steady(run.outcomes)) for run in runs]


def with_replicas(experiment, goodput):
    def eight():
        return Replicas([Scheduler(POLICIES["taichi"]) for _ in range(8)], DELAY)

    shared = replace(experiment, replicas=eight, count=experiment.count // 2)
    return [found["attainment"] for found in curve(shared, goodput)]


def with_a_flood(experiment, goodput):
    """Three tenants send a fifth of goodput each, and a fourth the rest of the load.

    At each load: the attainment of all, and that of the worst off of the three.
    """
    found, seconds = [], experiment.count / goodput / 2
    for load in LOADS:
        shares = {"a": 0.2, "b": 0.2, "c": 0.2, "flood": load - 0.6}
        requests = [
            replace(request, tenant=tenant)
            for number, (tenant, share) in enumerate(shares.items())
            for request in _stretch(experiment, share * goodput, 0, seconds, number)
        ]
        outcomes = steady(_run(experiment, requests))
        by_tenant = attainment_by(outcomes, lambda request: request.tenant)
        found.append((attainment(outcomes), min(by_tenant[tenant] for tenant in "abc")))
    return found


def with_batch_work(experiment, goodput):
    """Batch work of the same sizes comes on top, at half of goodput. Only the rest is judged."""
    seconds, batch = experiment.count / goodput / 2, BUILT_IN_CLASSES["batch"]
    more = [replace(r, slo=batch) for r in _stretch(experiment, goodput / 2, 0, seconds, 1)]
    runs = (
        _run(experiment, _stretch(experiment, x * goodput, 0, seconds, 0) + more) for x in LOADS
    )
    return [attainment(steady([o for o in run if not o.request.slo.is_batch])) for run in runs]


def recovery(experiment, goodput):
    """Attainment in each half minute after two minutes at twice goodput give way to 0.8 times."""
    stretches = ((0.8, 0, 60), (2, 60, 120), (0.8, 180, 150))
    requests = [
        request
        for number, (load, start, seconds) in enumerate(stretches)
        for request in _stretch(experiment, load * goodput, start, seconds, number)
    ]
    found = attainment_by(_run(experiment, requests), lambda request: (request.at - 180) // 30)
    return [found[half_minute] for half_minute in range(4)]


def _stretch(experiment, rate, start, seconds, number):
    seed = 10 * experiment.seed + number
    requests = impatient(experiment).workload.sample(rate, round(rate * seconds), seed)
    return [replace(request, at=start + request.at) for request in requests]


def _run(experiment, requests):
    return Simulator(experiment.fleet, OURS, experiment.seed).run(requests).outcomes

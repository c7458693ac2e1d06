"""What happens past goodput, with clients that leave if they get no token for 45 s."""

from dataclasses import replace
from statistics import fmean

from gateway.lab.goodput import steady
from gateway.lab.outcomes import attainment, attainment_by, percentile, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Adjusted
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.goodput.measures import deployment, goodput
from loadtests.goodput.store import kept

OURS = Deployment("taichi")
PATIENCE = 45.0
LOADS = (1, 1.1, 1.25, 1.5, 2)
# From one gateway through Redis to another, on a busy network.
DELAY = 0.002


def impatient(experiment):
    workload = Adjusted(experiment.workload, lambda r: replace(r, patience=PATIENCE))
    return replace(experiment, workload=workload)


@kept
def at_load(row, seed, load, policy):
    """At that multiple of the default policy's goodput."""
    rate = load * goodput(row, seed, "taichi")
    return summary(impatient(row.experiment(seed)).run(deployment(row, policy), rate))


def summary(run):
    outcomes = steady(run.outcomes)
    in_slos = [min(o.ttft, PATIENCE) / o.ttft_slo for o in outcomes]
    return summarise(outcomes) | {
        "p99_ttft_in_slos": percentile(in_slos, 0.99),
        "unserved": fmean(bool(o.error) for o in outcomes),
    }


@kept
def with_replicas(row, seed, load):
    def eight():
        return Replicas([Scheduler(POLICIES["taichi"]) for _ in range(8)], DELAY)

    shared = replace(impatient(row.experiment(seed)), replicas=eight, count=row.count // 2)
    run = shared.run(OURS, load * goodput(row, seed, "taichi"))
    return {"attainment": attainment(steady(run.outcomes))}


@kept
def with_a_flood(row, seed, load):
    """Three tenants send a fifth of goodput each, and a fourth the rest of the load."""
    experiment, rate = row.experiment(seed), goodput(row, seed, "taichi")
    shares, seconds = {"a": 0.2, "b": 0.2, "c": 0.2, "flood": load - 0.6}, row.count / rate / 2
    requests = [
        replace(request, tenant=tenant)
        for number, (tenant, share) in enumerate(shares.items())
        for request in _stretch(experiment, share * rate, 0, seconds, number)
    ]
    outcomes = steady(_run(experiment, requests))
    by_tenant = attainment_by(outcomes, lambda request: request.tenant)
    return {"attainment": attainment(outcomes), "others": min(by_tenant[t] for t in "abc")}


@kept
def with_batch_work(row, seed, load):
    """Batch work of the same sizes comes on top, at half of goodput. Only the rest is judged."""
    experiment, rate = row.experiment(seed), goodput(row, seed, "taichi")
    seconds, batch = row.count / rate / 2, BUILT_IN_CLASSES["batch"]
    more = [replace(r, slo=batch) for r in _stretch(experiment, rate / 2, 0, seconds, 1)]
    outcomes = _run(experiment, _stretch(experiment, load * rate, 0, seconds, 0) + more)
    return {"attainment": attainment(steady([o for o in outcomes if not o.request.slo.is_batch]))}


@kept
def recovery(row, seed):
    """Attainment in each half minute after two minutes at twice goodput give way to 0.8 times."""
    experiment, rate = row.experiment(seed), goodput(row, seed, "taichi")
    stretches = ((0.8, 0, 60), (2, 60, 120), (0.8, 180, 150))
    requests = [
        request
        for number, (load, start, seconds) in enumerate(stretches)
        for request in _stretch(experiment, load * rate, start, seconds, number)
    ]
    found = attainment_by(_run(experiment, requests), lambda request: (request.at - 180) // 30)
    return [found[half_minute] for half_minute in range(4)]


def _stretch(experiment, rate, start, seconds, number):
    seed = 10 * experiment.seed + number
    requests = impatient(experiment).workload.sample(rate, round(rate * seconds), seed)
    return [replace(request, at=start + request.at) for request in requests]


def _run(experiment, requests):
    return Simulator(experiment.fleet, OURS, experiment.seed).run(requests).outcomes

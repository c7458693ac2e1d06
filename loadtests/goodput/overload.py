"""What happens past goodput, with clients that leave if they get no token for 45 s."""

from dataclasses import replace
from statistics import fmean

from gateway.lab.goodput import steady
from gateway.lab.outcomes import attainment, attainment_by, percentile, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads.base import Adjusted, untold
from loadtests.goodput.measures import deployment, goodput
from loadtests.goodput.store import kept
from loadtests.sharing import gateways

OURS = Deployment("taichi")
PATIENCE = 45.0
LOADS = (1, 1.25, 2)


def _waits_3_slos(request):
    return replace(request, slo=replace(request.slo, longest_wait=3, longest_wait_is_multiple=True))


# What the gateway is told, in place of the row's own SLOs.
SETTINGS = {"no-slos": untold, "longest-wait": _waits_3_slos}


def impatient(row, seed, shorter=1, change=lambda request: request):
    workload = Adjusted(row.workload(), lambda r: replace(change(r), patience=PATIENCE))
    return replace(row, workload=lambda: workload, count=row.count // shorter).trial(seed)


@kept
def at_load(row, seed, load, policy):
    """At that multiple of the default policy's goodput. `policy` may be one of `SETTINGS`."""
    # A shorter stretch of a trace would have other bursts, and another goodput.
    rate, shorter = load * goodput(row, seed, "taichi"), 1 if row.has_times else 2
    if policy in SETTINGS:
        trial, policy = impatient(row, seed, shorter, SETTINGS[policy]), "taichi"
    else:
        trial = impatient(row, seed, shorter)
    return summary(trial.run(deployment(row, policy), rate))


def summary(run):
    outcomes = steady(run.outcomes)
    in_slos = [min(o.ttft, PATIENCE) / o.ttft_slo for o in outcomes]
    return summarise(outcomes) | {
        "p99_ttft_in_slos": percentile(in_slos, 0.99),
        "worst_ttft_in_slos": max(in_slos),
        "worst_ttft_s": max(min(o.ttft, PATIENCE) for o in outcomes),
        "p99_end_to_end_s": percentile([o.end_to_end for o in outcomes if not o.error], 0.99),
        "unserved": fmean(bool(o.error) for o in outcomes),
    }


@kept
def with_replicas(row, seed, load):
    shared = replace(impatient(row, seed, shorter=2), scheduler=lambda: gateways(*["taichi"] * 8))
    run = shared.run(OURS, load * goodput(row, seed, "taichi"))
    return {"attainment": attainment(steady(run.outcomes))}


@kept
def with_a_flood(row, seed, load):
    """Three tenants send a fifth of goodput each, and a fourth the rest of the load."""
    trial, rate = impatient(row, seed), goodput(row, seed, "taichi")
    shares, seconds = {"a": 0.2, "b": 0.2, "c": 0.2, "flood": load - 0.6}, row.count / rate / 2
    requests = [
        replace(request, tenant=tenant)
        for number, (tenant, share) in enumerate(shares.items())
        for request in _stretch(trial, share * rate, 0, seconds, number)
    ]
    outcomes = steady(_run(trial, requests))
    by_tenant = attainment_by(outcomes, lambda request: request.tenant)
    return {"attainment": attainment(outcomes), "others": min(by_tenant[t] for t in "abc")}


@kept
def recovery(row, seed):
    """Attainment in each half minute after two minutes at twice goodput give way to 0.8 times."""
    trial, rate = impatient(row, seed), goodput(row, seed, "taichi")
    stretches = ((0.8, 0, 60), (2, 60, 120), (0.8, 180, 150))
    requests = [
        request
        for number, (load, start, seconds) in enumerate(stretches)
        for request in _stretch(trial, load * rate, start, seconds, number)
    ]
    found = attainment_by(_run(trial, requests), lambda request: (request.at - 180) // 30)
    return [found[half_minute] for half_minute in range(4)]


def _stretch(trial, rate, start, seconds, number):
    requests = trial.traffic.workload.sample(rate, round(rate * seconds), 10 * trial.seed + number)
    return [replace(request, at=start + request.at) for request in requests]


def _run(trial, requests):
    return trial.simulator(OURS).run(requests).outcomes

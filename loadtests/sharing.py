"""Simulated: several replicas, a canary, and a tenant that floods, each on four backends.

python -m loadtests.sharing --traces DIR replicas
python -m loadtests.sharing --traces DIR canary
python -m loadtests.sharing --traces DIR tenants
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

from gateway.lab.outcomes import attainment, attainment_by
from gateway.lab.reports import table
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Slo
from loadtests.goodput.rows import rows
from loadtests.replicas import Replicas

ROWS = ("Azure conv 1/100", "Azure code 3/80", "summaries 6/50", "mixed classes")
TAICHI, STOCK = Deployment("taichi"), Deployment("stock")
# From one gateway through Redis to another, on a busy network.
DELAY = 0.002


def gateways(*policies, delay=DELAY, traffic=None):
    return Replicas([Scheduler(POLICIES[policy]) for policy in policies], delay, traffic)


def replicas(trial):
    one = trial.goodput(TAICHI, precision=0.02)
    found = {"one gateway, /s": f"{one:.3g}"}
    for label, delay in (("8 replicas", DELAY), ("8 that share nothing", None)):
        eight = replace(trial, scheduler=partial(gateways, *["taichi"] * 8, delay=delay))
        found[label] = f"{eight.goodput(TAICHI, 0.97 * one, 0.02) / one:.2f}"
    return found


def canary(trial):
    """At the goodput of plain routing, a tenth of the traffic goes through `taichi` instead."""
    rate = trial.goodput(STOCK, precision=0.04)
    requests, found = trial.traffic.script(rate, trial.seed).requests, {}
    for policy in ("aggregated", "taichi"):
        split = gateways("aggregated", policy, delay=None, traffic=(9, 1))
        outcomes = Simulator(trial.fleet, TAICHI, scheduler=split).run(requests).outcomes
        place = {id(request): index for index, request in enumerate(requests)}
        for owner, label in enumerate(("the rest", "the tenth")):
            own = [o for o in outcomes if split.owners.get(place[id(o.request)]) == owner]
            found[f"{label}, {policy}"] = f"{attainment(own):.1%}"
    return found


def tenants(trial):
    """One tenant sends 80% of its half. The other does too, and then sends ten times its half."""
    half, sample = trial.goodput(TAICHI, precision=0.04) / 2, trial.traffic.workload.sample
    count = trial.traffic.count // 4
    quiet = [replace(r, tenant="quiet") for r in sample(0.8 * half, count, trial.seed)]
    others = {
        "beside a fair tenant": (0.8, None),
        "flood": (10, None),
        "flood, 1 ms / 1 ms": (10, Slo("chat", 0.001, 0.001)),
        "flood, 500 ms / 30 ms": (10, Slo("chat", 0.5, 0.03)),
    }
    found = {}
    for label, (times, slo) in others.items():
        other = sample(times * half, round(count * times / 0.8), trial.seed + 1)
        other = [replace(r, tenant="other", slo=slo or r.slo) for r in other]
        run = Simulator(trial.fleet, TAICHI).run(quiet + other, until=quiet[-1].at + 120)
        met = attainment_by(run.outcomes, lambda request: request.tenant)["quiet"]
        ended = sum(outcome.request.tenant == "quiet" for outcome in run.outcomes)
        found[label] = f"{met * ended / count:.1%}"
    return found


def main():
    scenarios = {each.__name__: each for each in (replicas, canary, tenants)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--traces", type=Path, required=True)
    parser.add_argument("--row", action="append")
    parser.add_argument("--seed", type=int, default=7)
    args = parser.parse_args()
    for row in rows(args.traces):
        if row.name in (args.row or ROWS):
            found = scenarios[args.scenario](row.trial(args.seed))
            print(table([["Simulated", *found], [row.name, *found.values()]]), flush=True)


if __name__ == "__main__":
    main()

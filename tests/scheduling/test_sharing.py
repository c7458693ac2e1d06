"""Tenants, replicas and large fleets, in the simulator."""

from collections import Counter
from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment, attainment_by
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from gateway.scheduling.decisions import Refuse
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.replicas.mirror import Mirror
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Slo, Tuning
from loadtests.replicas import Replicas
from tests.scheduling.fleet import CHOSEN, Fleet
from tests.support.sizes import long_variant

FOUR, TAICHI = (A100,) * 4, Deployment("taichi")
CODE = synthetic.code()
FULL = CODE.bound(FOUR)


def sent_by(tenant, share, seconds, seed, slo=None):
    requests = CODE.sample(share * FULL, round(share * FULL * seconds), seed)
    return [replace(r, tenant=tenant, slo=slo or r.slo) for r in requests]


def test_under_contention_tokens_go_by_weight():
    requests = sent_by("heavy", 2, 60, 1) + sent_by("light", 2, 60, 2)
    simulator = Simulator(FOUR, TAICHI, tuning=Tuning(weights={"heavy": 3}))
    tokens = Counter()
    for outcome in simulator.run(requests, until=60).outcomes:
        tokens[outcome.request.tenant] += outcome.request.prompt + outcome.request.output
    assert 2.5 < tokens["heavy"] / tokens["light"] < 3.6


@pytest.mark.parametrize("slo", [pytest.param(None, marks=long_variant), Slo("chat", 0.5, 0.03)])
def test_a_flood_does_not_spoil_another_tenants_slo(slo):
    quiet = sent_by("quiet", 0.35, 50, 1)

    def met(other):
        outcomes = Simulator(FOUR, TAICHI).run(quiet + other, until=quiet[-1].at + 20).outcomes
        return sum(o.met for o in outcomes if o.request.tenant == "quiet") / len(quiet)

    assert met(sent_by("other", 5, 50, 2, slo)) >= met(sent_by("other", 0.35, 50, 2)) - 0.02


def test_a_busy_tenant_may_use_what_an_idle_one_leaves():
    requests = sent_by("busy", 0.7, 60, 1) + sent_by("idle", 0.02, 60, 2)
    assert (
        min(
            attainment_by(
                Simulator(FOUR, TAICHI).run(requests).outcomes, lambda r: r.tenant
            ).values()
        )
        > 0.9
    )


def test_replicas_that_mirror_each_other_do_as_well_as_one_and_leave_nothing():
    requests = CODE.sample(0.85 * FULL, 500, 1)

    def met(count, delay):
        schedulers = [Scheduler(POLICIES["taichi"]) for _ in range(count)]
        run = Simulator(FOUR, TAICHI, scheduler=Replicas(schedulers, delay)).run(requests)
        for scheduler in schedulers:
            assert not scheduler.ledger.jobs and not scheduler.policy.queued()
            assert not any(b.booked_kv or b.tpots for b in scheduler.ledger.usable)
        return attainment(run.outcomes)

    assert met(4, 0.002) > met(1, None) - 0.03 > met(4, None)


def test_a_sampled_fleet_still_follows_prefixes():
    fleet, agents = (A100,) * 24, synthetic.Agents()
    simulator = Simulator(fleet, TAICHI)
    requests = agents.sample(0.4 * agents.bound(fleet), 1200, 1)
    cached = []
    counted = simulator.scheduler.prompt_counted
    simulator.scheduler.prompt_counted = lambda job, n, hit: (
        cached.append(hit),
        counted(job, n, hit),
    )
    assert attainment(simulator.run(requests).outcomes) > 0.95
    assert sum(cached) > 0.7 * sum(request.prompt for request in requests)


@pytest.mark.parametrize("load", [0.4, 0.85, 1.6])
@pytest.mark.parametrize(
    "workload", [CODE, pytest.param(synthetic.chat(), marks=long_variant)], ids=["code", "chat"]
)
def test_backends_needed_follows_the_load_even_in_overload(workload, load):
    rate, simulator = load * workload.bound(FOUR), Simulator(FOUR, TAICHI)
    simulator.run(workload.sample(rate, round(70 * rate), 1), until=60)
    needed = simulator.scheduler.view.capacity.backends_needed()
    assert 0.65 < needed / (4 * load / 0.85) < 1.35


def test_a_replica_never_sheds_the_request_of_another():
    ours, theirs = Fleet(), Fleet()
    slo = replace(CHOSEN, shed=True)
    theirs.arrive(0, 100, slo)
    Mirror(ours.scheduler).heard("peer", Mirror(theirs.scheduler).everything(0), 0)
    own = ours.arrive(0, 100, slo)
    assert [refusal.job for refusal in ours.decide(2, Refuse)] == [own]


@pytest.mark.parametrize(("tenants", "updates"), [(20, 40), (500, 3)])
def test_the_shares_of_many_tenants_are_worked_out_less_often(tenants, updates, monkeypatch):
    fleet, times = Fleet(), []
    shares = fleet.scheduler.view.shares
    for number in range(tenants):
        fleet.scheduler.finished(fleet.arrive(0, 10, tenant=f"{number}"), 0, completed=False)
    update = shares.update
    monkeypatch.setattr(shares, "update", lambda *given: times.append(update(*given)))
    for tick in range(40):
        fleet.decide(tick / 8)
    assert len(times) == updates

"""Past its goodput the fleet stays as useful as at it, and says no where it must."""

from dataclasses import replace
from functools import cache

import pytest

from gateway.lab.goodput import steady
from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Refuse
from gateway.scheduling.types import BUILT_IN_CLASSES, LONGEST_RETRY_AFTER, Tuning
from tests.scheduling.fleet import CHOSEN, Fleet
from tests.support.sizes import long_variant

CODE = synthetic.slo("code", 3, 80)
# Of two backends. Waits are a third of their defaults, so that a queue settles in a short run.
GOODPUT, MAX_WAIT, PATIENCE = 5.0, 10, 15
SEEDS = [1, *(pytest.param(seed, marks=long_variant) for seed in (2, 3))]


def stretch(load, seconds, seed, start=0, slo=CODE, patience=PATIENCE):
    requests = synthetic.code(slo).sample(load * GOODPUT, round(load * GOODPUT * seconds), seed)
    return [replace(r, at=start + r.at, patience=patience) for r in requests]


def run(requests, policy="taichi", backends=2):
    tuning = Tuning(max_wait=MAX_WAIT)
    return Simulator([A100] * backends, Deployment(policy), tuning=tuning).run(requests).outcomes


@cache
def surge(load, seed):
    """Of 80 s at that load, and of the 30 s at 0.8 times goodput that follow."""
    outcomes = run(stretch(load, 80, seed) + stretch(0.8, 30, seed + 10, start=80))
    during = [o for o in outcomes if o.arrived < 80]
    return steady(during), [o for o in outcomes if o.arrived >= 80]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("load", [1.4, 2])
def test_more_load_does_not_lower_the_rate_of_requests_in_slo(load, seed):
    assert load * attainment(surge(load, seed)[0]) > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_the_fleet_recovers_as_soon_as_the_load_falls(seed):
    during, after = surge(2, seed)
    assert attainment(during) < 0.8 and attainment(after) > 0.88


def test_late_work_has_a_floor_while_others_would_fill_the_fleet():
    short = [Request(1000, 1, at=0.1 * n, slo=CHOSEN, patience=2) for n in range(600)]
    long = [Request(4000, 1, at=15 + n / 100, slo=replace(CHOSEN, ttft=0.1)) for n in range(3)]
    outcomes = run(short + long, backends=1)
    waits = [o.ttft for o in outcomes if o.request.prompt == 4000]
    assert min(waits) > MAX_WAIT and max(waits) < 2 * MAX_WAIT


def test_shedding_leaves_nobody_waiting_in_vain():
    found = summarise(run(stretch(2, 40, 1, slo=replace(CODE, shed=True))))
    assert found["errors"].keys() == {"refused"} and found["worst_lateness_s"] < 1
    assert 2 * found["attainment"] > 1


@pytest.mark.parametrize("seed", SEEDS)
def test_overload_with_an_slo_that_is_only_our_default_is_no_worse_than_plain_routing(seed):
    requests = stretch(1.6, 40, seed, slo=BUILT_IN_CLASSES["chat"], patience=600)
    ours, plain = (summarise(run(requests, policy)) for policy in ("taichi", "stock"))
    # Under either policy only the first few are in SLO, so the waits say more than that share.
    assert not ours["errors"] and ours["attainment"] > plain["attainment"] - 0.02
    assert ours["end_to_end_s"]["p50"] < 1.1 * plain["end_to_end_s"]["p50"]
    assert ours["end_to_end_s"]["p99"] < plain["end_to_end_s"]["p99"] + MAX_WAIT


def blocked():
    """Its only backend has no room, for as long as the test lasts."""
    fleet = Fleet(kv=10_000)
    fleet.stream(0, 9400, replace(CHOSEN, tpot=1000))
    return fleet


@pytest.mark.parametrize(
    ("slo", "seconds"),
    [
        (replace(CHOSEN, queue_timeout=20), 20),
        (replace(CHOSEN, ttft=60, queue_timeout=20), 20),
        (replace(BUILT_IN_CLASSES["batch"], queue_timeout=20), 20),
        (CHOSEN, 600),
    ],
    ids=["late", "on-time", "batch", "default"],
)
def test_a_request_is_refused_when_its_queue_timeout_is_up(slo, seconds):
    fleet = blocked()
    job = fleet.arrive(0, 2000, slo)
    assert not fleet.scheduler.decide(0) + fleet.scheduler.decide(seconds - 0.1)
    (refused,) = fleet.decide(seconds + 0.1, Refuse)
    assert (refused.job, refused.refusal.status, refused.refusal.code) == (
        job,
        429,
        "queue_timeout",
    )
    assert not fleet.scheduler.waiting and fleet.scheduler.live_jobs == 1


def test_batch_work_has_no_queue_timeout_unless_it_is_given_one():
    fleet = blocked()
    fleet.arrive(0, 2000, BUILT_IN_CLASSES["batch"])
    assert not fleet.scheduler.decide(0) + fleet.scheduler.decide(86_400)


@pytest.mark.parametrize(("stuck_for", "refused"), [(3, False), (10, True)])
def test_a_request_is_refused_early_once_it_is_plain_that_it_would_time_out(stuck_for, refused):
    fleet, slo = blocked(), replace(CHOSEN, queue_timeout=20)
    for _ in range(10):
        fleet.arrive(0, 2000, slo)
    assert not fleet.scheduler.decide(1)
    newcomer = fleet.arrive(stuck_for, 2000, slo)
    assert [refuse.job for refuse in fleet.decide(stuck_for + 1, Refuse)] == [newcomer] * refused


def test_retry_after_is_the_time_that_the_tenants_own_queue_needs_at_its_pace():
    fleet = blocked()
    jobs = [fleet.arrive(0, 2000, tenant="busy") for _ in range(30)]
    for now in range(1, 11):
        fleet.decide(now)
        fleet.scheduler.finished(jobs.pop(), now, completed=False)
    retry_after = fleet.scheduler.retry_after
    assert retry_after("busy", 10) == pytest.approx(20, rel=0.15), "20 wait, and one left a second"
    assert (retry_after("idle", 10), retry_after("busy", 500)) == (1, LONGEST_RETRY_AFTER)
    fleet.arrive(9, 2000, replace(CHOSEN, shed=True), tenant="busy")
    (refused,) = fleet.decide(10, Refuse)
    assert refused.refusal.retry_after == retry_after("busy", 10)


def test_clients_that_leave_between_slices_leave_no_kv_behind():
    simulator = Simulator([A100] * 2, Deployment("taichi", connector=False))
    found = simulator.run(stretch(1.5, 15, 1, slo=synthetic.slo("code", 3, 35), patience=2))
    assert found.slices > 100 and any(outcome.error for outcome in found.outcomes)
    assert not any(engine.cache.used for engine in simulator.engines.values())
    assert all(backend.kv_used < 1 for backend in simulator.scheduler.ledger.usable)

"""SLOs that nobody gave follow the fleet's unloaded speed and each prompt's length."""

from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Request, untold
from gateway.scheduling.types import AUTO
from tests.scheduling.fleet import Fleet

# The first token, each 1,000 new tokens and each later token, in seconds. A step takes 21 ms.
ON_AN_A100 = 1.0, 0.47, 0.063


def quiet(slower=1):
    return [Request(500 + 700 * (n % 5), 30, at=2.0 * slower * n) for n in range(30)]


def came_to(simulator):
    slo = simulator.scheduler.snapshot(0).auto_slo
    return slo.ttft, slo.ttft_per_1k, slo.tpot


@pytest.mark.parametrize(
    ("slower", "expected"), [(1, ON_AN_A100), (10, (8.5, 4.7, 0.63)), (0.2, (1.0, 0.094, 0.05))]
)
def test_they_follow_the_hardware_down_to_what_nobody_would_notice(slower, expected):
    simulator = Simulator([A100.slowed(slower)], Deployment("taichi"))
    assert simulator.scheduler.snapshot(0).auto_slo is None
    simulator.run(quiet(slower))
    assert came_to(simulator) == pytest.approx(expected, rel=0.15)


def test_they_do_not_drift_up_with_load():
    """Experts make a busy step far slower than a quiet one, which a straight line cannot fit."""
    simulator = Simulator([replace(A100, experts_ms=60, expert_share=0.04)], Deployment("taichi"))
    seen = []
    for when in (60, 85):
        simulator.call_at(when, lambda now: seen.append(came_to(simulator)))
    flood = [Request(100, 150, at=60 + n / 10) for n in range(280)]
    simulator.run(quiet() + flood, until=86)
    assert seen[1] == pytest.approx(seen[0], rel=0.1)


def test_a_long_prompt_has_more_time_and_a_given_slo_is_left_alone():
    fleet = Fleet()
    short, long = (fleet.arrive(0, tokens, AUTO) for tokens in (100, 100_000))
    given = fleet.arrive(0, 100_000, AUTO.with_times(2.0, None))
    assert short.ttft_slo < 1.1 and long.ttft_slo > 30 and long.slo.tpot > short.slo.tpot
    assert (given.ttft_slo, given.slo.tpot) == (2.0, long.slo.tpot)


def test_the_first_request_to_a_slow_fleet_is_not_judged_by_a_guess():
    fleet = Fleet()
    job = fleet.arrive(0, 50, AUTO)
    fleet.decide(0)
    for token in range(20):
        fleet.scheduler.tokens_came(job, 1, 2 + 0.2 * token)
    fleet.scheduler.finished(job, 6, completed=True)
    assert job.met_slo and job.slo.tpot > 0.4


def test_they_gain_most_of_what_the_real_slos_would():
    requests = [untold(r) for r in synthetic.BUILT_IN["mixed"]().sample(6, 400, 7)]
    ours, stock = (
        attainment(Simulator([A100] * 4, Deployment(policy)).run(requests).outcomes)
        for policy in ("taichi", "stock")
    )
    assert ours > 0.9 and stock < 0.8

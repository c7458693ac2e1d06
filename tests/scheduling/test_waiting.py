"""No request waits for ever, and none makes the rest wait for it."""

from dataclasses import replace
from math import inf

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Move, Refuse
from gateway.scheduling.types import BUILT_IN_CLASSES, Role, Slo
from tests.scheduling.fleet import CHOSEN, Fleet

BATCH = BUILT_IN_CLASSES["batch"]
NO_TTFT = replace(CHOSEN, ttft=inf)


def busy_fleet(now):
    fleet = Fleet(Role.PREFILL, Role.PREFILL, Role.DECODE, kv=10_000, flow_decodes=False)
    for name, tokens in zip("abc", (3000, 2000, 1000), strict=True):
        fleet.stream(now, tokens, replace(CHOSEN, tpot=10), on=name)
    return fleet


def test_a_request_that_fits_no_backend_is_sent_for_the_backend_to_judge():
    fleet = busy_fleet(0)
    huge = fleet.arrive(0, 11_000)
    assert fleet.started(0) == [huge]


def test_a_request_goes_to_a_backend_that_can_hold_it_though_a_smaller_one_is_empty():
    fleet = Fleet(Role.PREFILL, Role.DECODE)
    fleet.change("a", kv_tokens=1000)
    fleet.arrive(0, 2000)
    assert [start.backend for start in fleet.decide(0)] == ["b"]


@pytest.mark.parametrize("slo", [CHOSEN, BATCH], ids=["late", "batch"])
def test_a_request_that_waits_for_room_reserves_one_backend(slo):
    fleet = busy_fleet(40)
    large = fleet.arrive(0, 9400, slo)
    assert not fleet.started(2)
    for _ in range(3):
        fleet.arrive(40, 1000)
    starts = fleet.decide(40)
    assert len(starts) == len({start.backend for start in starts}) == 2
    (reserved,) = fleet.backends.keys() - {start.backend for start in starts}
    for stream in list(fleet.backends[reserved].decodes):
        fleet.scheduler.finished(stream, 40.01, completed=True)
    assert fleet.started(40.01) == [large]


@pytest.mark.parametrize(
    "slo", [NO_TTFT, replace(NO_TTFT, shed=True), BATCH], ids=["no-ttft", "shedding", "batch"]
)
def test_a_request_with_no_ttft_slo_starts_while_others_keep_coming(slo):
    others = [Request(300, 30, at=0.25 * n, slo=CHOSEN) for n in range(240)]
    patient = Request(20_000, 5, at=1, slo=slo)
    run = Simulator([A100], Deployment("taichi")).run([patient, *others])
    (outcome,) = [o for o in run.outcomes if o.request is patient]
    assert not outcome.error and outcome.ttft < 50


@pytest.mark.parametrize("ttft", [0.001, 0.1])
def test_a_tight_slo_bears_on_others_only_while_its_request_is_there(ttft):
    fleet, relaxed = Fleet(), replace(CHOSEN, ttft=30)
    hasty = fleet.arrive(0, 10, replace(CHOSEN, ttft=ttft))
    assert fleet.started(0) == [hasty]
    fleet.scheduler.finished(hasty, 0.1, completed=True)
    jobs = [fleet.arrive(1, 500, relaxed) for _ in range(2)]
    assert fleet.started(1) == jobs, "the second is sent while the first still runs"


def test_a_tight_slo_keeps_backlogs_short_while_its_request_is_there():
    fleet, relaxed = Fleet(), replace(CHOSEN, ttft=30)
    jobs = [fleet.arrive(0, 200, Slo("tight", 0.15, 10)) for _ in range(2)]
    for now, job in zip((0, 0.03), jobs, strict=True):
        assert fleet.started(now) == [job]
        fleet.scheduler.tokens_came(job, 1, now + 0.02)
    fleet.scheduler.finished(jobs[1], 0.1, completed=True)
    fleet.arrive(1, 500, relaxed), fleet.arrive(1, 500, relaxed)
    assert len(fleet.started(1)) == 1


@pytest.mark.parametrize("obstacle", ["model", "sequences"])
def test_kv_relief_tries_the_next_backend(obstacle):
    fleet = Fleet(Role.DECODE, Role.DECODE, Role.DECODE, kv=10_000)
    eligible = {"a", "c"} if obstacle == "model" else None
    if obstacle == "sequences":
        fleet.change("b", max_sequences=1, knows_max_sequences=True)
    fleet.stream(0, 100, on="b"), fleet.stream(0, 1000, on="c")
    for _ in range(4):
        fleet.stream(0, 2300, generated=150, eligible=eligible)
    (move,) = fleet.decide(0, Move)
    assert (move.target, move.reason) == ("c", "kv_pressure")


@pytest.mark.parametrize("miss", ["ttft", "tpot"])
def test_batch_work_yields_to_a_stream_that_has_missed_until_it_has_caught_up(miss):
    fleet = Fleet()
    late = fleet.stream(3, waited=3) if miss == "ttft" else fleet.stream(0)
    batch = fleet.arrive(3, 2000, BATCH)
    fleet.scheduler.tokens_came(late, 10, 3.1)
    assert not fleet.started(3.1)
    fleet.scheduler.tokens_came(late, 100, 4.6)
    assert fleet.started(4.6) == [batch]


def test_a_stream_that_has_missed_holds_back_only_batch_work():
    fleet = Fleet(Role.DECODE, Role.DECODE)
    fleet.stream(31, waited=3), fleet.stream(31, on="b", waited=3)
    _, urgent = fleet.arrive(0, 1000, BATCH), fleet.arrive(31, 2000)
    assert fleet.started(31) == [urgent]


def test_batch_work_does_not_spend_the_slack_that_a_late_request_waits_for():
    fleet = Fleet()
    fleet.stream(0, generated=5)
    fleet.arrive(0, 20_000), fleet.arrive(0, 500, BATCH)
    assert not fleet.started(0)


@pytest.mark.parametrize("back_after", [5, None])
def test_a_job_whose_leg_failed_before_its_first_token_waits_ten_seconds(back_after):
    fleet = Fleet()
    job = fleet.arrive(0, 100)
    fleet.decide(0)
    fleet.change("a", up=False)
    fleet.scheduler.leg_failed(job, 0, 0)
    assert not fleet.scheduler.decide(0.1) + fleet.scheduler.decide(4.9)
    if back_after:
        fleet.change("a", up=True)
        assert fleet.started(back_after) == [job]
    else:
        assert not fleet.scheduler.decide(9.9)
        assert [refuse.job for refuse in fleet.decide(10.1, Refuse)] == [job]


def test_requests_wait_ten_seconds_for_a_fleet_that_is_away_and_are_then_refused_at_once():
    fleet = Fleet()
    queued = fleet.arrive(0, 100)
    fleet.change("a", up=False)
    assert not fleet.decide(1, Refuse)
    later = fleet.arrive(5, 100)
    assert not fleet.decide(10.9, Refuse)
    assert [refuse.job for refuse in fleet.decide(11.1, Refuse)] == [queued, later]
    fleet.arrive(12, 100)
    assert fleet.decide(12, Refuse)[0].refusal.status == 503


def test_those_that_have_waited_for_a_fleet_go_back_to_its_queue():
    fleet = Fleet()
    fleet.change("a", up=False, max_sequences=1, knows_max_sequences=True)
    jobs = [fleet.arrive(0, 100) for _ in range(3)]
    assert not fleet.decide(0)
    fleet.change("a")
    assert fleet.started(0.1) == jobs[:1] and fleet.scheduler.waiting == 2

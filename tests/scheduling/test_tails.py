"""Urgent prompts pass long prefills, late ones do not starve, and batch work gives way."""

from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import BUILT_IN_CLASSES, Role, Slo
from tests.scheduling.fleet import CHOSEN, Fleet

URGENT, RELAXED = Slo("urgent", 1.0, 0.5), Slo("relaxed", 20.0, 0.5)
BATCH = BUILT_IN_CLASSES["batch"]


def run(requests, backends=1, profile=A100):
    return Simulator([profile] * backends, Deployment("taichi")).run(requests)


def test_an_urgent_prompt_passes_a_long_prefill_which_still_meets_its_own_slo():
    chats = [Request(200, 40, at=0.7 * n, slo=URGENT) for n in range(10)]
    found = run([*chats, Request(20_000, 5, at=0.2, slo=RELAXED)])
    assert found.slices and all(outcome.met for outcome in found.outcomes)


@pytest.mark.parametrize(("backends", "is_paused"), [(2, True), (3, False)])
def test_a_prefill_pauses_only_on_the_last_backend_that_is_free(backends, is_paused):
    fleet = Fleet(Role.DECODE, *[Role.PREFILL] * (backends - 1))
    fleet.arrive(0, 10, URGENT)
    fleet.decide(0)
    fleet.arrive(0.01, 20_000, RELAXED, can_slice=True)
    (start,) = fleet.decide(0.2)
    assert bool(start.slice_end) == is_paused


def test_below_goodput_a_late_request_passes_those_that_have_time():
    busy = [Request(6000, 1, at=n, slo=RELAXED, has_media=True) for n in (0, 0, 0, 0, *range(20))]
    late = Request(300, 1, at=0.05, slo=replace(URGENT, ttft=0.5))
    outcomes = run([*busy, late]).outcomes
    assert next(o.ttft for o in outcomes if o.request is late) < 1.5
    assert all(o.met for o in outcomes if o.request is not late)


@pytest.mark.parametrize(
    ("length", "ttft", "keeps"), [(3, 3, False), (3, 0.5, True), (99, 3, True)]
)
def test_where_answers_are_very_short_a_hand_offs_pause_comes_before_the_first_token(
    length, ttft, keeps
):
    fleet, slo = Fleet(Role.PREFILL, Role.DECODE), replace(CHOSEN, ttft=ttft)
    job = fleet.arrive(0, 2000, slo)
    for _ in range(30):
        job.peers.add(length)
    (start,) = fleet.decide(0)
    assert start.hand_off and start.keeps_first_token == keeps


def test_batch_work_is_cut_when_another_request_needs_its_kv_and_goes_on_later():
    batch = [Request(3000, 1500, slo=BATCH)] * 5
    chat = Request(8000, 20, at=6, slo=Slo("chat", 3.0, 0.2))
    found = run([*batch, chat], profile=replace(A100, kv_tokens=20_000))
    assert found.seams["pause"] and all(outcome.met for outcome in found.outcomes)
    assert len(found.outcomes) == 6

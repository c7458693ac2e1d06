"""A simulated answer that its backend gives in one piece."""

from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import BUILT_IN_CLASSES, Slo

STREAMED = Request(100, 200, slo=Slo("agent", 1.0, 0.04), tool_call_tokens=20)
WHOLE = replace(STREAMED, streamed=False)


def outcome_of(request, *others, stretches=False):
    run = Simulator([A100], Deployment("taichi"), stretches=stretches).run([request, *others])
    return next(outcome for outcome in run.outcomes if outcome.request is request)


@pytest.mark.parametrize("stretches", [False, True])
def test_alone_it_takes_as_long_as_a_stream(stretches):
    whole, streamed = (outcome_of(each, stretches=stretches) for each in (WHOLE, STREAMED))
    assert (whole.ttft, whole.end_to_end) == pytest.approx((streamed.ttft, streamed.end_to_end))


def test_the_gate_does_not_guard_it():
    batch = [Request(4000, 1, at=0.2, slo=BUILT_IN_CLASSES["batch"])] * 40
    assert outcome_of(STREAMED, *batch).met and not outcome_of(WHOLE, *batch).met


def test_its_two_slos_are_judged_as_one_sum():
    slo = replace(WHOLE.slo, ttft=0.001)
    assert outcome_of(replace(WHOLE, slo=slo)).met
    assert not outcome_of(replace(STREAMED, slo=slo)).met


def test_its_client_waits_for_all_of_it():
    errors = [outcome_of(replace(each, patience=1)).error for each in (WHOLE, STREAMED)]
    assert errors == ["hung_up", None]

"""A simulated answer that its backend gives in one piece."""

from dataclasses import replace

import pytest
from msgspec import structs

from gateway.lab.hardware.profile import A100
from gateway.lab.simulation import flight, samples
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import BUILT_IN_CLASSES, Slo

STREAMED = Request(100, 200, slo=Slo("agent", 1.0, 0.04), tool_call_tokens=20)
WHOLE = replace(STREAMED, streamed=False)


@pytest.fixture(autouse=True)
def in_one_piece(monkeypatch):
    """As under a parser whose streamed answers differ from its whole ones."""

    def spec_of(request, session):
        spec = samples.spec_of(request, session)
        return structs.replace(spec, observed=request.streamed, can_move=False)

    monkeypatch.setattr(flight, "spec_of", spec_of)


def outcome_of(request, *others, stretches=False):
    run = Simulator([A100], Deployment("taichi"), stretches=stretches).run([request, *others])
    return next(outcome for outcome in run.outcomes if outcome.request is request)


@pytest.mark.parametrize("stretches", [False, True])
def test_alone_it_takes_as_long_as_a_stream(stretches):
    whole, streamed = (outcome_of(each, stretches=stretches) for each in (WHOLE, STREAMED))
    assert (whole.ttft, whole.end_to_end) == pytest.approx((streamed.ttft, streamed.end_to_end))


@pytest.mark.parametrize("slower", [1, 4])
def test_the_gate_guards_it_by_prediction_even_if_no_stream_has_shown_the_speed(slower):
    slo = replace(WHOLE.slo, ttft=slower, tpot=0.04 * slower)
    calls = [replace(WHOLE, slo=slo, output=100, at=3.0 * slower * n) for n in range(1, 25)]
    batch = [Request(4000, 1, slo=BUILT_IN_CLASSES["batch"], streamed=False)] * 120

    def met(policy):
        run = Simulator([A100.slowed(slower)], Deployment(policy)).run(calls + batch)
        return sum(o.met for o in run.outcomes if o.request in calls[12:])

    assert met("taichi") >= 11 and met("stock") < 3


def test_its_two_slos_are_judged_as_one_sum():
    slo = replace(WHOLE.slo, ttft=0.001)
    assert outcome_of(replace(WHOLE, slo=slo)).met
    assert not outcome_of(replace(STREAMED, slo=slo)).met


def test_its_client_waits_for_all_of_it():
    errors = [outcome_of(replace(each, patience=1)).error for each in (WHOLE, STREAMED)]
    assert errors == ["hung_up", None]

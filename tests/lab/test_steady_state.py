"""Goodput counts only what would last."""

from dataclasses import replace

import pytest

from gateway.lab.goodput import GOODPUT_SHARE, Verdict, judge, search, steady
from gateway.lab.outcomes import HUNG_UP, Outcome, summarise
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import Slo

REQUEST = Request(100, 10, slo=Slo("chat", 1, 0.1))


def served(arrived, ttft=0.5, lasts=1.0, request=REQUEST):
    return Outcome(request, ttft, 0.05, 0.05, ttft + lasts, None, arrived, arrived + ttft + lasts)


def test_an_empty_fleet_at_the_start_and_an_empty_queue_at_the_end_earn_nothing():
    outcomes = [served(n, 2 if 200 <= n < 900 and n % 8 == 0 else 0.5) for n in range(1000)]
    assert [o.arrived for o in steady(outcomes[::-1])] == list(range(200, 900))
    found = OpenLoop(None).report(outcomes, load=1)
    assert found["lasting"]["attainment"] < GOODPUT_SHARE < found["attainment"]


def test_a_run_that_is_in_slo_fails_if_its_unfinished_work_keeps_growing():
    verdict = judge([served(n / 10, lasts=1 + n / 100) for n in range(1000)])
    assert verdict.attainment == 1 and verdict.queue_grows
    assert verdict.score() < GOODPUT_SHARE and not verdict.is_final(), "a longer run may settle"


def test_a_burst_that_clears_is_no_growth():
    verdict = judge([served(n / 10, lasts=8 if 700 < n < 780 else 1) for n in range(1000)])
    assert verdict.is_final() and verdict.score() == 1


def test_a_warm_up_that_is_shorter_than_the_requests_asks_for_a_longer_run():
    assert judge([served(n, lasts=30) for n in range(100)]).too_short
    assert judge([served(n, lasts=30) for n in range(400)]).is_final()


@pytest.mark.parametrize(("wait", "passes"), [(59, True), (61, False)])
def test_attainment_cannot_be_bought_by_leaving_a_request_unserved(wait, passes):
    verdict = judge([served(n, wait if n == 500 else 0.5) for n in range(1000)])
    assert (verdict.score() >= GOODPUT_SHARE) == passes


def test_a_rate_that_could_not_last_does_not_pull_goodput_toward_itself():
    rates = search(100, precision=0.021)
    assert (next(rates), rates.send(0.99)) == (100, 104)
    with pytest.raises(StopIteration) as found:
        rates.send(Verdict(0.98, starved=True, queue_grows=False, too_short=False).score())
    assert found.value.value == 102


def test_each_phase_has_to_pass_by_itself():
    bad = [served(1000 + n, 2 if n % 2 else 0.5, 1, replace(REQUEST, phase=1)) for n in range(20)]
    assert judge([served(n) for n in range(1000)] + bad).attainment == 0.5


def test_the_summary_shows_that_the_long_prompts_paid():
    long = replace(REQUEST, prompt=980)
    left = Outcome(long, error=HUNG_UP, arrived=5, ended=50)
    found = summarise([left, *(served(n) for n in range(9))])
    assert (found["attainment"], found["attainment_by_tokens"]) == (0.9, 0.5)
    assert (found["attainment_longest_tenth"], found["worst_lateness_s"]) == (0, 44)

"""Sessions in a closed loop: who sends what, what is reported, and the baselines."""

from dataclasses import replace
from statistics import median

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import UNFINISHED, Outcome
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.base import Request, Session
from gateway.lab.workloads.coding_agents import agent_turn, coding_agents
from gateway.lab.workloads.sessions import COMMON, Loop, cut_warnings, fitted

SEGMENTS = ((COMMON, 100), (1, 4000), *((name, 50) for name in range(2, 20)))
LONG = Session(tuple(agent_turn(SEGMENTS[:n], 8, 2, 50) for n in range(2, 20)))


def measure(policy, live, kv_tokens=100_000, **options):
    fleet = [replace(A100, kv_tokens=kv_tokens)] * 2
    trial = Trial(ClosedLoop([LONG], Window(10, 40)), fleet, **options)
    return trial.report(Deployment(policy, connector=False), live)


def test_a_place_plays_session_after_session_which_share_only_their_tools():
    subagent = Session((agent_turn(((30, 70),), 1, 0.5, 70),))
    loop = Loop([Session(LONG.turns[:3], ((2, subagent),))], live=1, seed=0, ramp=0)
    (turn,), played, beside = loop.start(), [], []
    for _ in range(9):
        turn, *subagents = loop.after(turn)
        played.append(turn)
        beside += [(turn.turn, sub.at, sub.prompt, loop.after(sub)) for sub in subagents]
    start = next(index for index, turn in enumerate(played) if not turn.turn)
    first, second, _, again = played[start : start + 4]
    assert second.session == first.session != again.session
    assert second.segments[:2] == first.segments
    assert again.segments[0] == first.segments[0] and again.segments[1] != first.segments[1]
    assert beside[-1] == (2, 0.5, 70, [])


def test_sessions_are_cut_to_fit_and_say_so():
    (cut,) = fitted([LONG], longest=4520, longest_think=1)
    assert [turn.at for turn in cut.turns] == [1] * 9
    assert "50% of the turns" in cut_warnings([LONG], 4520)[0] and not cut_warnings([LONG], 9000)


def test_the_built_in_sessions_have_the_recorded_proportions():
    every = [turn for session in coding_agents() for turn in session.turns]
    later = [turn for session in coding_agents() for turn in session.turns[1:]]
    assert median(t.prompt for t in every) == pytest.approx(102_000, rel=0.15)
    assert median(t.output for t in every) == pytest.approx(217, rel=0.15)
    assert median(t.at for t in later) == pytest.approx(10, rel=0.15)
    assert sum(t.added for t in every) / sum(t.prompt for t in every) == pytest.approx(
        0.04, abs=0.01
    )


def test_a_turn_that_is_never_served_counts_its_wait():
    request = Request(1000, 2, turn=1)
    outcomes = [
        Outcome(request, ttft=5, arrived=0, ended=6, cached=0),
        Outcome(request, ttft=0.5, arrived=20, ended=21, cached=900),
        Outcome(request, ttft=4, arrived=8, ended=13, cached=100),
        Outcome(replace(request, turn=0), error=UNFINISHED, arrived=80, ended=110),
    ]
    result = ClosedLoop([], Window(10, 100)).report(outcomes, load=2)
    assert (result["turns_per_s"], result["attainment"], result["cache_hits"]) == (0.02, 0.5, 0.5)
    assert result["ttft_s"]["max"] == result["new_session_wait_s"] == 30
    assert result["lost_minutes_per_hour"] == pytest.approx(60 * (0.5 + 2 + 30) / 200)
    assert result["still_waiting"] == 1 and result["worst_lateness_s"] == 30 - request.slo.ttft


def test_the_short_cuts_agree_with_taking_every_step():
    quick, exact = (measure("sticky", 6, short_cuts=cuts) for cuts in (True, False))
    assert quick["turns_per_s"] == pytest.approx(6 / 2.3, rel=0.1)
    for key in ("turns_per_s", "cache_hits", "attainment"):
        assert quick[key] == pytest.approx(exact[key], rel=0.02)


def test_past_the_kv_admission_keeps_hits_by_making_sessions_wait_and_a_tier_by_its_size():
    sticky, admission = (measure(name, 12, 15_000) for name in ("sticky", "session-admission"))
    tiered = measure("sticky", 12, 15_000, offload=Offload(60_000))
    assert sticky["cache_hits"] < 0.5 and min(admission["cache_hits"], tiered["cache_hits"]) > 0.8
    assert admission["ttft_s"]["max"] > 3 * sticky["ttft_s"]["max"]
    assert tiered["turns_per_s"] > 1.2 * sticky["turns_per_s"]

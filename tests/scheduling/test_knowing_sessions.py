"""Which turns belong together, and what each backend still holds."""

from dataclasses import replace
from random import Random

import pytest

from gateway.scheduling.prefixes import cache, index
from gateway.scheduling.types import Slo
from tests.scheduling.sessions import AGENT, Agents, marks


def test_a_turn_is_known_by_its_prefix():
    fleet = Agents()
    first, second = fleet.serve(0, 1, 20_000), fleet.serve(10, 1, 23_000)
    assert first.turn.session and second.turn.session == first.turn.session
    assert (first.hit.why_cold, first.turn.added_tokens) == ("new", 20_000)
    assert (second.hit.why_cold, second.turn.added_tokens) == ("", 2999)


def test_sessions_that_open_alike_are_told_apart():
    fleet = Agents()
    turns = [
        fleet.serve(now, session, tokens, shared=18_000)
        for now, (session, tokens) in enumerate(
            [(1, 20_000), (2, 20_000), (1, 22_000), (3, 21_000)]
        )
    ]
    assert turns[2].turn.session == turns[0].turn.session
    assert len({turn.turn.session for turn in turns}) == 3


def test_a_session_outlives_a_rewrite_of_its_last_messages():
    fleet = Agents()
    first = fleet.serve(0, 1, 10_000)
    fleet.serve(1, 1, 40_000)
    rewritten = fleet.arrive(2, 42_000, AGENT, prefix=marks(1, 37_000) + marks(2, 42_000)[37:])
    assert rewritten.turn.session == first.turn.session


def test_a_session_never_crosses_tenants():
    fleet = Agents()
    ours, theirs = fleet.serve(0, 1, 20_000, tenant="a"), fleet.serve(1, 1, 21_000, tenant="b")
    assert ours.turn.session != theirs.turn.session and theirs.turn.added_tokens == 21_000


def test_a_clients_own_id_beats_the_prefix():
    fleet = Agents()
    fleet.serve(0, 1, 20_000)
    job = fleet.arrive(1, 21_000, AGENT, prefix=marks(1, 21_000), session="its-own")
    assert job.turn.session == "its-own" and not job.turn.is_later


def test_a_cache_miss_earns_no_time():
    fleet, slo = Agents(kv=30_000), Slo("agent", 100.0, 0.2, ttft_per_1k=0.5)
    first = fleet.serve(0, 1, 20_000, slo=slo)
    fleet.serve(1, 2, 29_000, slo=slo)
    again = fleet.serve(2, 1, 22_000, slo=slo)
    assert again.hit.why_cold == "evicted"
    assert (first.ttft_slo, again.ttft_slo) == (110, pytest.approx(101, abs=0.01))


def test_the_context_that_was_used_longest_ago_goes_first_from_its_end():
    fleet = Agents(kv=100_000)
    for now, session in enumerate([1, 2, 1, 3]):
        fleet.serve(now, session, 40_000)
    held = [fleet.holds(session, 40_000) for session in (1, 2, 3)]
    assert held == pytest.approx([40_000, 20_000, 40_000], abs=10)


def test_an_offload_tier_holds_what_the_gpu_has_lost():
    fleet = Agents(kv=100_000)
    fleet.change("a", offload_tokens=400_000)
    for session in range(1, 9):
        fleet.serve(session, session, 40_000)
    assert fleet.holds(1, 40_000) == 40_000


def test_a_tier_keeps_no_answer_and_a_load_from_it_is_timed_apart_from_the_prefill():
    fleet = Agents(kv=100_000)
    fleet.change("a", offload_tokens=10**6)
    backend, slow_load = fleet.backends["a"], 2.0
    for session in range(1, 13):
        job = fleet.turn(session, session, 40_000)
        assert fleet.started(session) == [job]
        fleet.scheduler.tokens_came(job, 500, session + 0.5)
        fleet.scheduler.finished(job, session + 0.5, completed=True)
    assert [fleet.holds(session, 41_000) for session in (1, 12)] == [40_000, 40_500]
    computing = backend.latency.prefill(1000, 40_000, 0, 0.02)
    for session in range(1, 11):
        job = fleet.turn(now := 100 * session, session, 41_000)
        (start,) = fleet.decide(now)
        fleet.scheduler.prompt_counted(job, 41_000, 40_000)
        fleet.end(job, now + slow_load + computing)
    assert start.predicted_seconds == pytest.approx(slow_load + computing, rel=0.1)
    assert backend.latency.prefill(1000, 40_000, 0, 0.02) == computing


@pytest.mark.parametrize(
    "hits", [(0, 8000, 8000), (0, 0, 8000), (0, 0, 0)], ids=["full", "hybrid", "all sliding"]
)
def test_a_cache_that_hits_only_at_checkpoints_is_found_out(hits):
    """Three questions are asked of each document."""
    fleet, surprises = Agents(kv=10**6), []
    for now in range(18):
        document, question = divmod(now, 3)
        prefix = marks(document + 1, 8000) + marks(100 + now, 10_000)[8:]
        job = fleet.arrive(now, 10_000, AGENT, prefix=prefix)
        assert fleet.started(now) == [job]
        surprises.append(job.hit.tokens != (hit := hits[question]))
        fleet.scheduler.prompt_counted(job, 10_000, hit)
        fleet.end(job, now + 0.5)
    assert sum(surprises[:6]) == 2 * hits[1:].count(0) and not any(surprises[6:])
    assert fleet.backends["a"].prefixes.size == 10**6
    fleet.serve(20, 50, 20_000), fleet.serve(30, 50, 25_000)
    assert fleet.holds(50, 20_000) == 20_000 and fleet.holds(50, 25_000) == 25_000
    assert fleet.holds(50, 23_000) == (23_000 if hits[1] else 20_000)


def test_a_restarted_backend_holds_nothing():
    fleet = Agents()
    fleet.serve(0, 1, 20_000)
    fleet.change("a", up=False)
    fleet.change("a", up=True)
    assert fleet.holds(1, 20_000) == 0


@pytest.mark.parametrize("true_size", [120_000, 800_000])
def test_the_size_of_a_cache_is_learned_from_its_hits(true_size):
    fleet, random, really = Agents(kv=300_000), Random(0), []
    for turn in range(400):
        session, now = random.randrange(1, 60), 1000 * turn
        job = fleet.turn(now, session, 20_000, slo=Slo())
        fleet.scheduler.ledger.start_prefill(job, fleet.backends["a"], 0, now)
        fleet.scheduler.policy.withdraw(job, now)
        fleet.scheduler.ledger.correct_prompt(job, 20_000, 19_999 * (session in really))
        fleet.end(job, now)
        really = [session, *(other for other in really if other != session)][: true_size // 20_000]
    assert fleet.backends["a"].prefixes.size == pytest.approx(true_size, rel=0.2)


def answer_turns(fleet, count, hit):
    """Turns of one session of 100,000 tokens, which its backend finds cached or not."""
    for _ in range(count):
        job = fleet.turn(0, 1, 100_000, replace(AGENT, ttft=900.0))
        assert fleet.started(0) == [job]
        fleet.scheduler.prompt_counted(job, 100_000, 99_999 * hit)
        fleet.end(job, 0)
    return fleet.backends["a"].prefixes.size


def test_a_cache_shrinks_by_steps_on_repeated_misses_and_recovers():
    fleet = Agents(kv=900_000)
    assert answer_turns(fleet, 5, hit=True) == answer_turns(fleet, 1, hit=False) == 900_000
    assert answer_turns(fleet, 2, hit=False) == pytest.approx(900_000 / 1.1**2)
    assert answer_turns(fleet, 60, hit=True) == 900_000


def test_misses_make_nobody_wait_for_kv_that_is_free():
    fleet = Agents(kv=900_000)
    for now in range(0, 50, 10):
        fleet.serve(now - 50, 1, 100_000, slo=replace(AGENT, ttft=900.0))
    assert answer_turns(fleet, 23, hit=False) < 120_000
    new = fleet.turn(1, 2, 50_000)
    assert fleet.started(1) == [new]


def test_memory_has_a_bound_where_the_kv_is_unknown():
    fleet = Agents(kv=None)
    for session in range(1, 200):
        fleet.serve(session, session, 200_000)
    assert cache.MOST_MARKS / 2 < len(fleet.backends["a"].prefixes) <= cache.MOST_MARKS


def test_a_fleets_memory_has_a_bound_however_many_backends_it_has():
    fleet = Agents(kv=None)
    for session in range(1, 200):
        fleet.serve(session, session, 200_000)
    for number in range(255):
        fleet.scheduler.backend_changed(replace(fleet.backends["a"].spec, name=f"{number}"), True)
    assert 2048 < len(fleet.backends["a"].prefixes) <= 4096
    assert fleet.holds(199, 200_000) == 200_000


def test_the_oldest_session_is_forgotten_at_the_bound(monkeypatch):
    monkeypatch.setattr(index, "MOST_MARKS", 10)
    monkeypatch.setattr(index, "MARKS_PER_BACKEND", 1)
    fleet = Agents()
    for session in range(1, 12):
        fleet.serve(session, session, 2000)
    assert [fleet.turn(20, session, 3000).turn.is_later for session in (11, 1)] == [True, False]


def test_a_backend_counts_its_sessions_until_they_fall_silent():
    fleet = Agents()
    for now, (session, tokens) in enumerate([(1, 5000), (1, 6000), (1, 7000), (2, 5000)]):
        fleet.serve(now, session, tokens)
    assert fleet.scheduler.snapshot(10).sessions == fleet.scheduler.backend("a").sessions == 1
    assert fleet.scheduler.snapshot(400).sessions == fleet.scheduler.backend("a").sessions == 0

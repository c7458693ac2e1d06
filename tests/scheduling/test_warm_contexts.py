"""Cold prefills wait their turn, instead of evicting contexts that are about to come back."""

from dataclasses import replace

import pytest

from gateway.scheduling.types import BUILT_IN_CLASSES, Role
from tests.scheduling.sessions import AGENT, Agents, marks

BATCH = BUILT_IN_CLASSES["batch"]


class Busy(Agents):
    """Two sessions on each backend fill four fifths of its KV, and come back every 10 s."""

    def __init__(self, backends=1, size=1, **fields):
        super().__init__(backends, kv=100_000 * size)
        self.tokens, self.now, self.turns = 40_000 * size, 0, []
        self._sessions, self._fields = range(1, 2 * backends + 1), fields
        for session in self._sessions:
            job = self.turn(0, session, self.tokens, **fields)
            self.scheduler.policy.withdraw(job, 0)
            self.scheduler.ledger.start_prefill(
                job, self.backends["abcd"[(session - 1) // 2]], 1, 0
            )
            self.end(job, 0)
        self.run(40)

    def run(self, until, sessions_go_on=True):
        """When each job that is not theirs started."""
        starts = {}
        while self.now < until:
            self.now += 1
            if sessions_go_on and self.now % 10 == 0:
                self.turns += [
                    self.turn(self.now, session, self.tokens, **self._fields)
                    for session in self._sessions
                ]
            while started := self.started(self.now):
                starts |= {self.end(job, self.now): self.now for job in started}
        return {job: now for job, now in starts.items() if job not in self.turns}


@pytest.mark.parametrize("size", [1, 8])
def test_a_cold_turn_waits_while_warm_ones_go_on_but_only_to_its_bound(size):
    fleet = Busy(size=size)
    cold = fleet.turn(40, 9, 50_000 * size)
    assert not fleet.run(339) and cold.wait.held_by == "warm_contexts"
    assert all(turn.met_slo and not turn.hit.why_cold for turn in fleet.turns)
    assert fleet.run(345) == {cold: 341}


def test_the_bound_is_well_inside_a_short_queue_timeout():
    fleet = Busy()
    cold = fleet.turn(40, 9, 50_000, replace(AGENT, queue_timeout=40.0))
    assert fleet.run(100) == {cold: 61}


def test_a_cold_turn_starts_once_the_others_have_stayed_away():
    fleet = Busy()
    cold = fleet.turn(40, 9, 50_000)
    assert fleet.run(100, sessions_go_on=False) == {cold: 71}


@pytest.mark.parametrize("tokens", [3000, 19_000])
def test_a_prompt_that_is_small_or_fits_beside_them_does_not_wait(tokens):
    fleet = Busy()
    job = fleet.turn(40, 9, tokens)
    assert fleet.run(50) == {job: 41}


def test_a_longest_wait_holds_for_a_cold_turn_too():
    fleet = Busy()
    cold = fleet.turn(40, 9, 50_000, replace(AGENT, longest_wait=30))
    assert fleet.run(100) == {cold: 71}


def test_prompts_that_continue_nothing_are_not_held():
    fleet = Agents(kv=100_000)
    assert all(fleet.serve(now, now + 1, 60_000).met_ttft for now in range(20))


def test_a_tenant_with_one_cold_turn_does_not_wait_behind_anothers_many():
    fleet = Busy(tenant="many")
    many = [fleet.turn(40, session, 50_000, tenant="many") for session in range(10, 16)]
    one = fleet.turn(40, 9, 50_000, tenant="one")
    starts = fleet.run(300, sessions_go_on=False)
    assert starts[one] <= starts[many[1]] < starts[many[-1]]


def test_batch_work_never_evicts_a_context_that_is_about_to_come_back():
    fleet = Busy()
    large = fleet.turn(40, 9, 30_000, BATCH)
    assert not fleet.run(1000) and not any(turn.hit.why_cold for turn in fleet.turns)
    assert fleet.run(1100, sessions_go_on=False) == {large: 1031}


def test_small_batch_work_cannot_add_up_to_an_eviction():
    fleet = Busy()
    for session in range(10, 110):
        fleet.turn(40, session, 3000, BATCH)
    assert fleet.run(100) and not any(turn.hit.why_cold for turn in fleet.turns)


@pytest.mark.parametrize(("can_pull", "leaves_at"), [(True, 47), (False, 67)])
def test_a_turn_leaves_its_full_backend_in_time_if_it_can_pull_its_context(can_pull, leaves_at):
    fleet = Busy()
    fleet.scheduler.backend_changed(replace(fleet.backends["a"].spec, name="b"), up=True)
    fleet.stream(40, 58_000, on="a")
    turn = fleet.turn(41, 2, 41_000, can_pull=can_pull)
    assert not any(fleet.started(now) for now in range(41, leaves_at))
    (start,) = fleet.decide(leaves_at)
    assert (start.job, start.backend, start.pull_from) == (turn, "b", "a" * can_pull)


@pytest.mark.parametrize("can_pull", [True, False])
def test_a_drained_backends_session_is_pulled_where_that_is_possible(can_pull):
    fleet = Agents(2, kv=200_000)
    fleet.serve(0, 1, 40_000)
    home = fleet.last_backend
    fleet.scheduler.drain_changed(home, True)
    turn = fleet.turn(10, 1, 41_000, can_pull=can_pull)
    (start,) = fleet.decide(10)
    assert start.backend != home
    assert (start.pull_from, turn.hit.why_cold) == (
        (home, "") if can_pull else ("", "backend_gone")
    )


def test_a_backend_that_takes_no_new_sessions_keeps_its_own():
    fleet = Agents(2, kv=10**6)
    fleet.serve(0, 1, 40_000)
    home = fleet.last_backend
    fleet.change(home, takes_new_sessions=False)
    for session in range(1, 6):
        fleet.serve(session, session, 41_000)
        assert (fleet.last_backend == home) == (session == 1)


def test_new_sessions_with_a_large_common_opening_spread_out():
    fleet = Agents(2, kv=400_000)
    for now in range(5):
        fleet.serve(now, 1, 31_000 + 1000 * now, shared=30_000)
    home = fleet.last_backend
    for _ in range(11):
        fleet.stream(5, 34_000, on=home)
    new = fleet.turn(5, 2, 31_000, shared=30_000)
    assert any(fleet.started(now) for now in range(5, 13)) and new.backend != home


@pytest.mark.parametrize(("turns", "placement"), [(0, "step_too_slow"), (9, "session")])
def test_a_large_context_is_not_handed_off_where_most_traffic_is_sessions(turns, placement):
    fleet = Agents(2, kv=400_000, decode_share=0.5)
    fleet.decide(0)
    decoders = {name for name, backend in fleet.backends.items() if backend.role is Role.DECODE}
    for now in range(turns):
        fleet.serve(now, 1, 30_000, eligible=decoders)
    fleet.turn(9, 2, 30_000, replace(AGENT, tpot=0.05))
    assert [start.placement_reason for start in fleet.decide(9)] == [placement]


def test_new_sessions_go_where_the_live_ones_hold_the_least():
    fleet, homes = Agents(2, kv=10**6), []
    for session, tokens in (1, 300_000), (2, 100_000), (3, 100_000), (4, 150_000), (5, 50_000):
        for turn in range(4):
            fleet.serve(session, session, tokens + 1000 * turn, slo=replace(AGENT, ttft=900.0))
        homes.append(fleet.last_backend)
    assert "".join(homes) == "abbba"


def test_sessions_that_share_a_system_prompt_spread_over_idle_backends():
    fleet, homes = Agents(3, kv=400_000), []
    for session in range(1, 5):
        for turn in range(4):
            fleet.serve(session, session, 21_000 + 1000 * turn, shared=20_000)
        homes.append(fleet.last_backend)
    assert "".join(homes[:3]) == "abc"


def test_named_sessions_that_open_alike_spread_from_their_first_turns():
    fleet, homes = Agents(3, kv=400_000), []
    for number in range(1, 4):
        prefix = marks(number, 21_000, shared=20_000)
        job = fleet.arrive(10 * number, 21_000, AGENT, prefix=prefix, session=f"s{number}")
        homes += [start.backend for start in fleet.decide(10 * number)]
        fleet.scheduler.tokens_came(job, 1000, 10 * number + 2)
    assert "".join(homes) == "abc"

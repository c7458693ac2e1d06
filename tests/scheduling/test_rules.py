"""Each rule of the default policy, as a short transcript."""

from dataclasses import replace

import pytest

from gateway.scheduling.decisions import Move, Refuse
from gateway.scheduling.types import BUILT_IN_CLASSES, Role
from tests.scheduling.fleet import CHOSEN, Fleet


@pytest.mark.parametrize("tokens", [10, 9000, 90_000])
@pytest.mark.parametrize("slo", [CHOSEN, replace(CHOSEN, shed=True), *BUILT_IN_CLASSES.values()])
def test_an_idle_fleet_adds_no_wait(tokens, slo):
    fleet = Fleet(Role.PREFILL, Role.DECODE)
    job = fleet.arrive(5.0, tokens, slo)
    assert fleet.started(5.0) == [job]


def test_a_long_prompt_starts_before_a_short_one_with_the_same_deadline():
    fleet = Fleet()
    short, long = fleet.arrive(0, 500), fleet.arrive(0, 4000)
    assert fleet.started(0) == [long], "and the backend is then closed"
    fleet.scheduler.finished(long, 0.45, completed=True)
    assert fleet.started(0.45) == [short]


def test_when_not_all_can_make_it_the_longest_gives_way():
    fleet = Fleet()
    long, *short = (fleet.arrive(0, tokens) for tokens in (6000, 2000, 2000, 2000))
    assert fleet.started(0) == short[:1] and long.wait.demoted


def test_shedding_refuses_the_doomed_with_a_429():
    fleet, shed = Fleet(), replace(CHOSEN, shed=True)
    long, *_ = (fleet.arrive(0, tokens, shed) for tokens in (6000, 2000, 2000, 2000))
    (refused,) = fleet.decide(0, Refuse)
    assert (refused.job, refused.refusal.status) == (long, 429)
    assert long not in fleet.scheduler.ledger.jobs


def test_the_gate_opens_once_the_neighbour_has_banked_enough():
    fleet = Fleet()
    stream, prefill = fleet.stream(0), fleet.arrive(0, 4000)
    assert not fleet.started(0)
    fleet.scheduler.tokens_came(stream, 4, 0.06)
    assert not fleet.started(0.06)
    fleet.scheduler.tokens_came(stream, 10, 0.2)
    assert fleet.started(0.2) == [prefill]


def test_a_stall_limit_keeps_out_a_step_that_is_too_long():
    fleet = Fleet()
    fleet.stream(0, slo=replace(CHOSEN, stall=0.1), generated=500)
    _, small = fleet.arrive(0, 2000), fleet.arrive(0, 500)
    assert fleet.started(0) == [small]


def test_the_gate_ignores_a_stream_that_no_step_could_satisfy():
    fleet = Fleet()
    fleet.stream(0, slo=replace(CHOSEN, tpot=0.005))
    prefill = fleet.arrive(0, 4000)
    assert fleet.started(0) == [prefill]


@pytest.mark.parametrize(
    ("longest_wait", "is_multiple", "starts_at"), [(None, False, None), (5, False, 6), (3, True, 7)]
)
def test_a_request_passes_a_shut_gate_only_after_its_longest_wait(
    longest_wait, is_multiple, starts_at
):
    fleet = Fleet()
    slo = replace(CHOSEN, ttft=2, longest_wait=longest_wait, longest_wait_is_multiple=is_multiple)
    stream = fleet.stream(0)
    fleet.arrive(0, 40_000, slo)
    starts = []
    for now in range(20):
        fleet.scheduler.finished(stream, now, completed=False)
        stream = fleet.stream(now)
        starts += [now for _ in fleet.started(now)]
    assert starts == ([starts_at] if starts_at else [])


def test_an_overdue_request_goes_first_but_does_not_force_the_gate():
    fleet = Fleet(max_wait=10)
    first, doomed = fleet.stream(0), fleet.arrive(0, 20_000)
    assert not fleet.started(0)
    fleet.scheduler.finished(first, 11, completed=False)
    stream, _ = fleet.stream(11, generated=10), fleet.arrive(11, 100)
    assert not fleet.started(11), "the short one would fit, but must leave the slack alone"
    fleet.scheduler.tokens_came(stream, 80, 11.5)
    assert fleet.started(11.5) == [doomed]


def test_old_batch_work_yields_once_it_has_had_its_share():
    fleet = Fleet()
    batch = [fleet.arrive(0, 2000, BUILT_IN_CLASSES["batch"]) for _ in range(5)]
    fleet.arrive(100, 2000)
    assert fleet.started(100) == batch[:1]
    fleet.decide(104)
    fleet.scheduler.finished(batch[0], 104.2, completed=True)
    urgent = fleet.arrive(104.2, 2000)
    assert not {*batch} & {*fleet.started(104.2)} and urgent.wait.latest_start > 104.2


@pytest.mark.parametrize(
    ("slo", "tuning", "reason"),
    [
        (CHOSEN, {}, "step_too_slow"),
        (replace(CHOSEN, tpot=1), {}, "step_fits_tpot"),
        (CHOSEN, {"transfer_cap_tokens": 10}, "transfer_cap"),
        (CHOSEN, {"prefill_share": 0}, "decode_heavy"),
    ],
)
def test_pin_or_hand_off(slo, tuning, reason):
    fleet = Fleet(Role.PREFILL, Role.DECODE, **tuning)
    job = fleet.arrive(0, 1000, slo)
    (start,) = fleet.decide(0)
    assert (start.placement_reason, start.hand_off) == (reason, reason == "step_too_slow")
    if start.hand_off:
        assert (start.backend, fleet.scheduler.exported(job, True, 0.1).backend) == ("a", "b")


def test_roles_follow_the_decodes():
    fleet = Fleet(None, None, None, None, kv=10_000)

    def decoders(now):
        fleet.decide(now)
        return sum(backend.role is Role.DECODE for backend in fleet.backends.values())

    streams = [fleet.stream(0, 7000, on=name) for name in "abc"]
    assert decoders(0) == 3
    for stream in streams[1:]:
        fleet.scheduler.finished(stream, 1, completed=True)
    assert (decoders(1), decoders(4)) == (3, 1)


@pytest.mark.parametrize(("learned", "decoder"), [(2030, "a"), (512, "b")])
def test_only_a_truly_smaller_chunk_size_takes_the_decode_role(learned, decoder):
    fleet = Fleet(None, None, kv=10_000)
    streams = [fleet.stream(0, 7000, on="a"), fleet.stream(0, 6000, on="b")]
    fleet.backends["b"].latency.chunk_size = learned
    fleet.decide(0)
    fleet.scheduler.finished(streams[1], 1, completed=True)
    fleet.decide(1), fleet.decide(4)
    assert [name for name, b in fleet.backends.items() if b.role is Role.DECODE] == [decoder]


def test_a_later_turn_waits_for_its_prefix_and_is_pinned_there():
    fleet = Fleet(Role.PREFILL, Role.PREFILL, Role.DECODE)
    marks = [(mark, 1000 * mark) for mark in range(1, 6)]
    first = fleet.arrive(0, 4000, prefix=marks[:4], can_hand_off=False)
    home = fleet.decide(0)[0].backend
    second = fleet.arrive(0.2, 5000, prefix=marks)
    assert not fleet.started(0.2), "two backends are idle, but its own is nearly free"
    fleet.scheduler.finished(first, 0.4, completed=True)
    (start,) = fleet.decide(0.4)
    assert (start.job, start.backend, start.placement_reason) == (second, home, "prefix_reused")


@pytest.mark.parametrize("policy", ["taichi", "taichi-paper"])
def test_near_full_kv_the_stream_with_most_slack_flows_away_and_does_not_bounce(policy):
    fleet = Fleet(Role.DECODE, Role.PREFILL, policy=policy, kv=10_000)
    streams = [fleet.stream(0, 2300, generated=n) for n in (50, 300, 100, 50)]
    (move,) = fleet.decide(0, Move)
    assert (move.job, move.target, move.with_kv, move.reason) == (
        streams[1],
        "b",
        True,
        "kv_pressure",
    )
    assert fleet.scheduler.was_cut(move.job, 300, 0) == "a"
    assert fleet.scheduler.exported(move.job, True, 0.03).backend == "b"
    fleet.scheduler.tokens_came(move.job, 1, 0.06)
    assert not fleet.decide(0.2, Move)


@pytest.mark.parametrize("prefill_waits", [True, False])
def test_a_stream_short_of_slack_leaves_a_prefiller_whose_gate_it_holds_shut(prefill_waits):
    fleet = Fleet(Role.PREFILL, Role.DECODE, decode_share=0.5)
    slow = fleet.stream(0)
    for _ in range(50):
        fleet.scheduler.view.outputs(CHOSEN).add(200)
    slow.peers = fleet.scheduler.view.outputs(CHOSEN)
    if prefill_waits:
        fleet.arrive(0, 4000)
    moves = [(move.job, move.target, move.reason) for move in fleet.decide(0, Move)]
    assert moves == [(slow, "b", "tpot_slack")] * prefill_waits


def test_a_drain_stays_under_the_transfer_cap():
    fleet = Fleet(Role.DECODE, Role.DECODE, transfer_cap_tokens=3500)
    for _ in range(10):
        fleet.stream(0, 1000)
    fleet.scheduler.drain_changed("a", True)
    assert len(fleet.decide(0, Move)) == 3 and not fleet.decide(0.2, Move)

"""The scheduler counts and predicts as the engine really behaves."""

from dataclasses import replace
from math import inf
from random import Random

import msgspec
import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Move
from gateway.scheduling.replicas.mirror import Mirror
from gateway.scheduling.replicas.reports import Report
from gateway.scheduling.types import Load, Role, Slo
from tests.scheduling.fleet import CHOSEN, Fleet

RELAXED = Slo("relaxed", 60, 10)


def told(fleet, other):
    """As another replica hears of the fleet's jobs."""
    report = msgspec.msgpack.encode(Mirror(fleet.scheduler).everything(0))
    Mirror(other.scheduler).heard("peer", msgspec.msgpack.decode(report, type=Report), 0)
    return other


def report(fleet, load, times):
    for _ in range(times):
        fleet.scheduler.load_reported("a", load)


# Sequences


@pytest.mark.parametrize("whose", ["ours", "another replica's"])
def test_the_choices_of_a_request_are_not_taken_for_other_traffic(whose):
    fleet = Fleet()
    fleet.stream(0, slo=RELAXED, sequences=16)
    fleet = fleet if whose == "ours" else told(fleet, Fleet())
    report(fleet, Load(running=16), 5)
    for tick in range(50):
        fleet.decide(tick / 5)
    fleet.arrive(10, 100)
    assert fleet.decide(10)[0].reason == "least_slack" and not fleet.backends["a"].foreign
    report(fleet, Load(running=20), 5)
    assert fleet.backends["a"].foreign == 3


def test_choices_fill_a_backends_slots():
    fleet = Fleet()
    fleet.change("a", max_sequences=8, knows_max_sequences=True)
    fleet.stream(0, slo=RELAXED, sequences=8)
    fleet.arrive(0, 100)
    assert not fleet.started(0)


def test_batches_of_embeddings_follow_each_other_without_a_gap():
    fleet = Fleet()
    batches = [fleet.arrive(0, 1000, RELAXED, sequences=500) for _ in range(2)]
    assert fleet.started(0) == batches


@pytest.mark.parametrize(("slots", "streams"), [(16, 40), (400, 470)])
def test_an_unknown_limit_on_sequences_is_learned(slots, streams):
    simulator = Simulator(
        [replace(A100, max_sequences=slots, kv_tokens=10**6)],
        Deployment("taichi"),
        tells_limits=False,
    )
    simulator.run([Request(10, 400, at=n / streams, slo=RELAXED) for n in range(streams)], until=14)
    assert simulator.scheduler.ledger.backends["backend-0"].max_sequences == slots


def fleet_that_stopped_at(slots, **load):
    fleet = Fleet()
    for _ in range(slots):
        fleet.stream(0, slo=RELAXED)
    report(fleet, Load(running=slots, waiting=1, **load), 3)
    report(fleet, Load(running=slots, **load), 1)
    return fleet


def test_a_learned_limit_holds_requests_back_and_is_tested_now_and_then():
    fleet = fleet_that_stopped_at(4)
    jobs = [fleet.arrive(0, 10, RELAXED) for _ in range(3)]
    assert not fleet.started(0)
    report(fleet, Load(running=4), 31)
    assert fleet.started(1) == jobs[:1]
    report(fleet, Load(running=5), 1)
    assert fleet.started(2) == jobs[1:]


@pytest.mark.parametrize("cause", ["full KV", "a long prefill", "a restart", "a stated limit"])
def test_no_limit_is_learned_from_waits_that_have_another_cause(cause):
    fleet = fleet_that_stopped_at(4, kv_usage=0.85 if cause == "full KV" else 0.1)
    if cause == "a long prefill":
        fleet = Fleet()
        fleet.arrive(0, 10, RELAXED), fleet.arrive(0, 10, RELAXED), fleet.decide(0)
        report(fleet, Load(running=1, waiting=1), 10)
    elif cause == "a restart":
        fleet.change("a", up=False), fleet.change("a", up=True)
    elif cause == "a stated limit":
        fleet.change("a", knows_max_sequences=True)
    job = fleet.arrive(1, 10, RELAXED)
    assert fleet.started(1) == [job]


# The chunk size


def test_the_chunk_size_is_learned_in_both_directions_when_it_changes():
    simulator = Simulator([A100], Deployment("stock"), tells_limits=False)
    backend, start = simulator.scheduler.ledger.backends["backend-0"], 0
    for chunk in (8192, 256, 16_384, 1024):
        simulator.engines["backend-0"].chunk_size = chunk
        prompts = [
            Request(size, 1, at=start + 8 * n, segments=((chunk + n, size),))
            for n, size in enumerate((19_000, 20_000, 21_000, 22_000), 1)
        ]
        start = simulator.run([Request(10, 1500, at=start), *prompts], give_up_at=inf).seconds + 1
        assert backend.latency.chunk_size == pytest.approx(chunk, rel=0.15)


@pytest.mark.parametrize(
    ("chunk", "drafts", "late_share"),
    [(512, 3, 0.0), (512, 3, 0.03), (2048, 0, 0.2), (2048, 3, 0.2)],
)
def test_the_chunk_size_is_learned_with_drafts_and_with_late_steps(chunk, drafts, late_share):
    profile, random = replace(A100, draft_tokens=drafts, draft_acceptance=0.7), Random(0)
    simulator = Simulator([profile], Deployment("stock", chunk), tells_limits=False)
    engine, learned = simulator.engines["backend-0"], []
    latency, begin_step = (
        simulator.scheduler.ledger.backends["backend-0"].latency,
        engine.begin_step,
    )

    def begin_late_step():
        seconds, imports = begin_step()
        is_late = seconds and random.random() < late_share
        return seconds + (random.expovariate(1 / 0.04) if is_late else 0), imports

    engine.begin_step = begin_late_step
    sizes = [7000] * 3 + [random.choice([100, 400, 900, 1500, 3000]) for _ in range(40)]
    prompts = [Request(size, 1, at=2 * n) for n, size in enumerate(sizes, 2)]
    for prompt in prompts[3:]:
        simulator.call_at(prompt.at, lambda now: learned.append(latency.chunk_size))
    simulator.run([Request(10, 12_000), *prompts], give_up_at=inf, until=90)
    assert learned == pytest.approx([chunk] * 40, rel=0.15)


@pytest.mark.parametrize(
    ("chunk", "sizes"),
    [(8192, [2500, 5000, 3000, 2600]), (3000, [2500, 5000]), (2048, [2200]), (1000, [1984])],
)
def test_a_large_chunk_size_is_learned_from_prompts_of_a_step_or_two(chunk, sizes):
    simulator = Simulator([A100], Deployment("stock", chunk), tells_limits=False)
    prompts = [Request(size, 1, at=2 * n) for n, size in enumerate([1000, 1500, *sizes], 1)]
    simulator.run([Request(10, 700), *prompts], give_up_at=inf)
    learned = simulator.scheduler.ledger.backends["backend-0"].latency.chunk_size
    assert learned == pytest.approx(chunk, rel=0.15)


@pytest.mark.parametrize("tokens", [20, 300, 1500])
def test_bare_steps_while_a_prompt_is_on_its_way_are_not_taken_for_chunks(tokens):
    fleet, now = Fleet(), 0
    fleet.change("a", chunk_size=None)
    stream = fleet.stream(0, slo=RELAXED)
    for _ in range(10):
        job = fleet.arrive(now, tokens, RELAXED)
        assert fleet.started(now) == [job]
        for gap in [0.015] * 10 + [0.015 + tokens / 10_000]:
            fleet.scheduler.tokens_came(stream, 1, now := now + gap)
        fleet.scheduler.tokens_came(job, 1, now)
        fleet.scheduler.finished(job, now, completed=True)
    assert fleet.backends["a"].latency.chunk_size == 2048


def test_a_chunk_size_that_is_stated_later_is_taken():
    fleet = Fleet()
    fleet.stream(0, slo=replace(CHOSEN, stall=0.1), generated=500)
    job = fleet.arrive(0, 2000)
    assert not fleet.started(0)
    fleet.change("a", chunk_size=512)
    assert fleet.started(0) == [job]


@pytest.mark.parametrize("slo", [replace(CHOSEN, tpot=0.25), replace(RELAXED, stall=0.3)])
@pytest.mark.parametrize("decodes", [True, False])
def test_a_prefill_that_stops_the_streams_counts_as_one_step(slo, decodes):
    fleet = Fleet()
    fleet.change("a", decodes_in_prefill=decodes)
    fleet.stream(0, slo=slo)
    fleet.arrive(0, 8000, RELAXED)
    assert bool(fleet.started(0)) == decodes


# Ranks that step together


@pytest.mark.parametrize(("groups", "starts"), [("xx", False), ("xy", True)])
def test_the_gate_guards_the_streams_of_ranks_that_step_together(groups, starts):
    fleet = Fleet(Role.PREFILL, Role.DECODE)
    for name, group in zip("ab", groups, strict=True):
        fleet.change(name, steps_with=group)
    fleet.stream(0, on="b")
    fleet.arrive(0, 4000)
    assert bool(fleet.started(0)) == starts


@pytest.mark.parametrize(("ranks", "rate"), [(2, 6), (4, 2)])
def test_ranks_that_step_together_keep_their_streams_in_slo(ranks, rate):
    requests = synthetic.code(synthetic.slo("code", 5, 50)).sample(rate, 200, 1)

    def met(known):
        simulator = Simulator([A100] * 4, Deployment("taichi"), ranks=ranks)
        for backend in list(simulator.scheduler.ledger.usable) if not known else ():
            simulator.scheduler.backend_changed(replace(backend.spec, steps_with=""), True)
        return attainment(simulator.run(requests).outcomes)

    assert met(known=True) > max(0.85, met(known=False) + 0.05)


# Adapters


def fleet_with_adapter_slots(slots, policy="taichi", count=2):
    fleet = Fleet(*[Role.DECODE] * count, policy=policy)
    for name in fleet.backends:
        fleet.scheduler.load_reported(name, Load(running=0, max_adapters=slots))
    return fleet


def home_of(fleet, adapter):
    job = fleet.arrive(0, 10, RELAXED, model=adapter, is_adapter=True)
    assert fleet.started(0) == [job]
    fleet.scheduler.tokens_came(job, 1, 0)
    return job.backend


@pytest.mark.parametrize("policy", ["taichi", "aggregated"])
@pytest.mark.parametrize("source", ["ledger", "replica", "metrics"])
def test_an_adapter_goes_where_it_runs_or_has_a_slot(policy, source):
    fleet = fleet_with_adapter_slots(1, policy)
    if source == "metrics":
        report(fleet, Load(running=1, adapters=frozenset({"law"}), max_adapters=1), 1)
    else:
        fleet.stream(0, slo=RELAXED, model="law", is_adapter=True)
    if source == "replica":
        fleet = told(fleet, fleet_with_adapter_slots(1, policy))
    for _ in range(3):
        fleet.stream(0, slo=RELAXED, on="b")
    homes = [home_of(fleet, adapter) for adapter in ("med", "law", "med", "law")]
    assert homes == ["b", "a", "b", "a"]


def test_one_adapter_does_not_take_every_backends_slot_while_one_will_do():
    fleet = fleet_with_adapter_slots(1)
    assert len({home_of(fleet, "law") for _ in range(5)}) == 1


def test_with_no_slot_free_one_backend_is_left_to_run_out_of_its_adapter():
    fleet = fleet_with_adapter_slots(1, count=3)
    for name in "aabcc":
        fleet.stream(0, slo=RELAXED, on=name, model="law", is_adapter=True)
    assert [home_of(fleet, "med") for _ in range(3)] == ["b"] * 3
    assert "b" not in {home_of(fleet, "law") for _ in range(6)}


# Exports


@pytest.mark.parametrize(("export_seconds", "with_kv"), [(0.04, True), (3.2, False)])
def test_a_move_is_priced_by_what_exports_have_cost_on_its_source(export_seconds, with_kv):
    """Computing such a context again takes 3 s."""
    fleet, moves = Fleet(Role.DECODE, Role.DECODE), []
    fleet.stream(0, slo=RELAXED, can_move=False)
    fleet.scheduler.drain_changed("a", True)
    for now in range(0, 40, 10):
        stream = fleet.stream(now, 20_000, RELAXED)
        moves += fleet.decide(now, Move)
        if fleet.scheduler.was_cut(stream, 1, now) == "a":
            fleet.scheduler.tokens_came(stream, 1, now + export_seconds)
        fleet.scheduler.finished(stream, now + 5, completed=False)
    assert moves[0].with_kv and moves[-1].with_kv == with_kv
    assert moves[-1].predicted_pause == pytest.approx(export_seconds, rel=0.5, abs=0.05)


def test_a_move_to_an_idle_backend_is_priced_at_the_planned_steps_and_the_exports_own():
    fleet = Fleet(Role.DECODE, Role.DECODE)
    fleet.stream(0, 2000, RELAXED)
    fleet.scheduler.drain_changed("a", True)
    (move,) = fleet.decide(0, Move)
    assert 2.5 < move.predicted_pause / fleet.backends["a"].decode_step() < 3.5


@pytest.mark.parametrize("busy", "ab")
def test_a_drain_leaves_a_stream_until_its_move_can_keep_to_its_stall_limit(busy):
    fleet = Fleet(Role.DECODE, Role.DECODE)
    stream = fleet.stream(0, 20_000, replace(RELAXED, stall=1), eligible={"a", "b"})
    long = fleet.arrive(0, 15_000, RELAXED, eligible={busy}, can_move=False)
    assert fleet.started(0) == [long]
    fleet.scheduler.drain_changed("a", True)
    assert not fleet.decide(0.1, Move)
    fleet.scheduler.tokens_came(long, 1, 2)
    assert [move.job for move in fleet.decide(2, Move)] == [stream]


def test_after_exports_that_give_no_lease_a_drain_moves_by_recompute_and_says_so():
    fleet, ways = Fleet(Role.DECODE, Role.DECODE), []
    scheduler, stream = fleet.scheduler, fleet.stream(0, 2000, RELAXED)
    scheduler.drain_changed("a", True)
    for now in range(5):
        for move in fleet.decide(now, Move):
            ways.append(move.with_kv)
            if scheduler.was_cut(stream, stream.generated, now) == "a":
                scheduler.exported(stream, False, now)
            scheduler.tokens_came(stream, 1, now + 0.03)
    assert ways == [True, True, False] and stream.backend == "b"
    assert scheduler.broken_links(5) == [("a", "b")] and not scheduler.broken_links(60)


def fleet_with_a_move():
    """The stream has banked enough to pay for the long prefill that now arrives."""
    fleet = Fleet(Role.DECODE, Role.DECODE)
    stream = fleet.stream(0, 2000, RELAXED, generated=100)
    fleet.scheduler.drain_changed("a", True)
    assert fleet.decide(0, Move)
    return fleet, stream, fleet.arrive(0, 20_000, RELAXED)


def test_a_moves_target_takes_no_prefill_until_the_stream_has_landed():
    fleet, stream, job = fleet_with_a_move()
    assert not fleet.started(0)
    fleet.scheduler.was_cut(stream, 100, 0.01)
    assert not fleet.started(0.01)
    assert fleet.scheduler.exported(stream, True, 0.04).backend == "b"
    assert not fleet.started(0.04)
    fleet.scheduler.tokens_came(stream, 1, 0.08)
    assert fleet.started(0.08) == [job]


@pytest.mark.parametrize("end", ["declined", "finished", "overdue"])
def test_a_move_that_is_not_made_does_not_keep_its_target_shut(end):
    fleet, stream, job = fleet_with_a_move()
    assert not fleet.started(0)
    if end == "declined":
        fleet.scheduler.move_declined(stream)
    elif end == "finished":
        fleet.scheduler.finished(stream, 0, completed=True)
    assert fleet.started(1 if end == "overdue" else 0.01) == [job]

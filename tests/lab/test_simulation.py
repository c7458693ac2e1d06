"""The shipped scheduler on the engine model, in virtual time."""

from dataclasses import replace

import pytest

from gateway.lab import goodput
from gateway.lab.hardware import roofline
from gateway.lab.hardware.gpus import find_gpu
from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.shapes import find_shape
from gateway.lab.hardware.store import built_in_profiles, dump_profile, load_profile
from gateway.lab.outcomes import attainment, summarise
from gateway.lab.simulation.deployments import SIMULATED_POLICIES, Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.simulation.trial import Trial
from gateway.lab.simulation.tuning import starting_point
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Request
from gateway.scheduling.types import Tuning
from tests.support.sizes import long_variant

EXACT = replace(A100, jitter=0)


@pytest.mark.parametrize(("policy", "steps"), [("aggregated", 2.5), ("disaggregated", 3.5)])
def test_new_work_waits_out_the_step_that_is_planned_already(policy, steps):
    """Once it has reached vLLM, a tiny prompt takes 2.5 steps, and an import 3.5."""
    fleet, streams = [replace(EXACT, reach_ms=0, transfer_setup_ms=0)] * 2, [Request(8, 900)] * 2
    probes = [Request(8, 2, at=1 + 0.317 * n) for n in range(40)]
    outcomes = Simulator(fleet, Deployment(policy)).run(streams + probes).outcomes
    taken = [o.ttft if policy == "aggregated" else o.stall for o in outcomes if o.request.at]
    assert sum(taken) / 40 / 0.0212 == pytest.approx(steps, abs=0.3)


def test_a_lone_request_takes_what_the_profile_says():
    (outcome,) = Simulator([EXACT], Deployment("stock")).run([Request(3000, 2)]).outcomes
    steps = [(2048, 2048 * 1024), (952, 952 * (2048 + 476))]
    ms = sum(4 + (17.1**2 + (0.137 * t) ** 2) ** 0.5 + 0.02 + 6.3e-6 * pairs for t, pairs in steps)
    assert outcome.ttft == pytest.approx((15 * (1 + 3000 / 4000) + ms) / 1000)
    assert outcome.tpot == pytest.approx((4 + 17.1 + 0.02 + 1.31e-4 * 3001) / 1000, rel=1e-3)


def test_speculative_decoding_yields_several_tokens_a_step():
    drafting = replace(EXACT, draft_tokens=3, draft_acceptance=1.0)
    plain, quick = (
        Simulator([profile], Deployment("taichi")).run([Request(100, 401)]).outcomes[0].tpot
        for profile in (EXACT, drafting)
    )
    assert plain / quick == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("policy", SIMULATED_POLICIES)
@pytest.mark.parametrize("workload", ["mixed", pytest.param("tool-agents", marks=long_variant)])
def test_every_request_ends_and_no_kv_is_left_even_when_it_is_scarce(policy, workload):
    fleet = [replace(A100, kv_tokens=25_000), replace(A100.slowed(1.5), kv_tokens=40_000)]
    trial = Trial(OpenLoop(synthetic.BUILT_IN[workload]()), fleet)
    simulator = Simulator(fleet, starting_point(trial, policy))
    outcomes = simulator.run(trial.traffic.workload.sample(3, 150, seed=3)).outcomes
    assert len(outcomes) == 150 and not any(outcome.error for outcome in outcomes)
    assert [engine.cache.used for engine in simulator.engines.values()] == [0, 0]


@pytest.mark.parametrize(
    ("deployment", "backends", "order"),
    [
        (Deployment("shortest-first"), 1, [4000, 300, 1000, 3000]),
        (Deployment("split-shortest-first", prefillers=1), 2, [4000, 300, 1000, 3000]),
        (Deployment("shortest-first", knob=4096), 1, [4000, 3000, 300, 1000]),
        (Deployment("disaggregated", prefillers=1), 2, [4000, 3000, 1000, 300]),
    ],
)
def test_a_baselines_queue_starts_the_shortest_prompt_when_there_is_room(
    deployment, backends, order
):
    requests = [Request(size, 2, at=n / 100) for n, size in enumerate((4000, 3000, 1000, 300))]
    # With small steps, no two prompts end in the same one.
    deployment = replace(deployment, chunk_size=256, prefill_chunk_size=256)
    run = Simulator([EXACT] * backends, deployment).run(requests)
    by_first_token = sorted(run.outcomes, key=lambda o: o.arrived + o.ttft)
    assert [o.request.prompt for o in by_first_token] == order


def test_full_engines_do_not_wait_for_each_others_leases_for_ever():
    trial = Trial(OpenLoop(synthetic.long_prompts(), 200), [A100] * 4, seed=1)
    run = trial.run(starting_point(trial, "taichi-in-engine"), 0.105)
    assert len(run.outcomes) == 200


@pytest.mark.parametrize("slowness", [0.2, 1, pytest.param(40, marks=long_variant)])
def test_the_latency_model_settles_within_a_tenth_from_a_cold_start(slowness):
    profile = A100.slowed(slowness)
    simulator = Simulator([profile], Deployment("taichi"))
    simulator.run(synthetic.code().sample(1 / slowness, 150, seed=1))
    latency = simulator.scheduler.ledger.backends["backend-0"].latency
    step = latency.decode_step(3, 6000)
    assert step == pytest.approx(profile.step_seconds(3, 3, 0, 6000), rel=0.1)
    for tokens in (1000, 2000, 6000):
        lone = Simulator([replace(profile, jitter=0)], Deployment("stock")).run(
            [Request(tokens, 1)]
        )
        predicted = latency.prefill(tokens, 0, 0, latency.decode_step(0, 0))
        assert predicted == pytest.approx(lone.outcomes[0].ttft, rel=0.1)


@pytest.mark.parametrize("chunk", [256, 8192])
def test_an_unknown_chunk_size_is_learned(chunk):
    simulator = Simulator([A100], Deployment("stock", chunk))
    backend = simulator.scheduler.ledger.backends["backend-0"]
    backend.latency = type(backend.latency)()
    simulator.run([Request(10, 2000), *(Request(n * 4000, 1, at=6.0 * n) for n in range(1, 5))])
    assert chunk / 2.1 < backend.latency.chunk_size < chunk * 1.2


def test_taichi_keeps_far_more_in_slo_than_plain_routing():
    trial = Trial(OpenLoop(synthetic.code(), 500), [A100] * 4)
    assert attainment(trial.run(Deployment("stock"), 11).outcomes) < 0.6
    assert attainment(trial.run(Deployment("taichi"), 11).outcomes) > 0.9


@pytest.mark.parametrize("auto", [pytest.param(True, marks=long_variant), False])
def test_an_slo_that_cannot_be_met_does_no_harm(auto):
    slo = replace(synthetic.slo("chat", 1, 100), auto_ttft=auto, auto_tpot=auto)
    trial = Trial(OpenLoop(synthetic.chat(slo), 150), [A100.slowed(6)] * 2)
    ours, stock = (summarise(trial.run(Deployment(p), 1).outcomes) for p in ("taichi", "stock"))
    assert not ours["errors"] and stock["attainment"] < 0.1
    assert ours["end_to_end_s"]["p99"] < 1.1 * stock["end_to_end_s"]["p99"]


def test_a_run_too_short_to_fill_the_fleet_does_not_claim_more_than_the_bound():
    trial = Trial(OpenLoop(synthetic.chat(synthetic.slo("loose", 30, 1000)), 10), [A100])
    assert 0 < trial.goodput(Deployment("stock"), precision=0.1) <= trial.bound


@long_variant
def test_flowing_prevents_preemption():
    def run(flow):
        fleet = [replace(A100, kv_tokens=40_000)] * 4
        trial = Trial(OpenLoop(synthetic.reasoning(), 200), fleet, tuning=Tuning(flow_decodes=flow))
        return trial.run(Deployment("taichi"), 0.55)

    pinned, flowing = run(False), run(True)
    assert flowing.seams["kv_pressure"] and flowing.preemptions < pinned.preemptions / 2


@pytest.mark.parametrize(("guess", "true"), [(1, 7.3), (50, 7.3), (5, 0)])
def test_the_search_finds_goodput(guess, true):
    search = goodput.search(guess)
    rate = next(search)
    with pytest.raises(StopIteration) as found:
        while True:
            rate = search.send(1.0 if rate <= true else 0.5)
    assert found.value.value == pytest.approx(true, rel=0.02)


def test_a_data_sheet_gives_about_what_was_measured():
    derived = roofline.derive("", find_gpu("RTX PRO 6000"), find_shape("llama-3.1-8b"))
    measured = load_profile("rtxpro6000-llama")
    assert derived.kv_bytes_per_token == 131_072
    for step in ((1, 1, 0, 1000), (64, 64, 0, 100_000), (2048, 1, 2e6, 0)):
        assert derived.step_seconds(*step) == pytest.approx(measured.step_seconds(*step), rel=0.2)


def test_a_saved_profile_opens_whole(tmp_path):
    for profile in built_in_profiles().values():
        (tmp_path / "p.yaml").write_text(dump_profile(profile))
        assert load_profile(str(tmp_path / "p.yaml")) == profile


def test_a_run_ends_with_its_last_answer():
    run = Simulator([A100] * 2, Deployment("disaggregated", prefillers=1)).run([Request(3000, 20)])
    assert run.seams["transfer"] and run.seconds == run.outcomes[0].end_to_end

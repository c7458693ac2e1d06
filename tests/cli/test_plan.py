"""`plan` and `profile`, run as a user runs them, on workloads that are quick to simulate."""

import json
from dataclasses import replace

import pytest
import yaml

from gateway.config import load_settings
from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.shapes import MODELS
from gateway.lab.kv_cache import Offload
from gateway.lab.planning.at_a_rate import AtARate, repeated
from gateway.lab.planning.checking import check_fleet, with_margin
from gateway.lab.planning.demand import Check
from gateway.lab.planning.of_sessions import OfSessions
from gateway.lab.planning.plan import make_plan
from gateway.lab.planning.setup import gateway_config, vllm_flags
from gateway.lab.planning.sizing import Option
from gateway.lab.planning.text import describe
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads.base import Recorded, Request, Session
from gateway.lab.workloads.synthetic import slo
from tests.support.sizes import long_variant

TAICHI = Deployment("taichi", connector=False)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """A plan takes dozens of simulated runs. These are fewer, and as short as they may be."""
    for name, value in {
        "at_a_rate._MOST": 60,
        "at_a_rate._LONGER": 2,
        "at_a_rate.LENGTHS": (1,),
        "of_sessions._WARM_UP": 3,
        "of_sessions._MOST_ROUNDS": 6,
        "of_sessions._LONGER": 2,
        "sizing._PRECISION": 0.15,
        "sizing._ROUGHLY": 0.15,
    }.items():
        monkeypatch.setattr(f"gateway.lab.planning.{name}", value)


@pytest.fixture
def light(tmp_path):
    (tmp_path / "lengths.csv").write_text("input,output\n" + "100,2\n" * 60)
    return f"--trace {tmp_path}/lengths.csv --rate 1 --ttft-slo 9s --tpot-slo 1s"


def test_a_plan_is_checked_and_gives_a_config_that_loads(run, tmp_path):
    table = tmp_path / "lengths.csv"
    table.write_text("input_tokens,output_tokens\n" + "6000,12\n300,20\n900,8\n" * 70)
    flags = f"--trace {table} --ttft-slo 3s --tpot-slo 60ms --rate 6"
    plan = json.loads(run(f"plan {flags} --json --config-out {tmp_path}/g.yaml")[1])
    ours, check = plan["recommended"], plan["check"]
    assert 2 <= ours["backends"] == check["backends"] < plan["plain_routing"]["backends"]
    assert check["attainment"] >= 0.92 and check["with_one_fewer"]
    assert ours["goodput_per_backend"] * ours["backends"] == pytest.approx(
        6 + 6 * check["headroom"]
    )
    cost = 2e6 * ours["backends"] / (3600 * 6 * 7240 / 3)
    assert ours["cost_per_million_tokens"] == pytest.approx(cost, rel=0.06)
    assert ("--kv-transfer-config" in plan["vllm_flags"]) == ours["connector"]
    settings = load_settings(tmp_path / "g.yaml", {})
    assert len(settings.backends) == ours["backends"]
    assert settings.slo_classes()["chat"].tpot == 0.06
    released = "backends goodput_per_backend cost_per_million_tokens chunk_size connector".split()
    for option in ("recommended", "plain_routing", "plain_routing_tuned"):
        assert set(released) <= set(plan[option])


def test_a_plan_says_when_nothing_would_pay(run, light):
    said = run(f"plan {light}")[1]
    assert "connector would not pay" in said and "with 1 GPU to a backend" in said
    assert "not add goodput" in said or "saves no backend" in said


@pytest.mark.parametrize(
    ("hardware", "gpus"),
    [
        ("--gpu h100 --model gpt-oss-120b", "1 GPU"),
        ("--gpu h200 --model llama-3.3-70b-fp8", "1 GPU"),
        ("--gpu h100 --model llama-3.3-70b", "4 GPUs"),
    ],
)
def test_even_an_impossible_plan_says_how_many_gpus_a_backend_has(run, light, hardware, gpus):
    said = run(f"plan {light} --tpot-slo 1ms {hardware}")[1]
    assert "No fleet" in said and f"with {gpus} to a backend" in said


def test_a_plan_names_what_it_did_not_understand(run, light, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**MODELS["qwen3-32b"], "num_lanes": 3}))
    said = run(f"plan {light} --tpot-slo 1ms --gpu h200 --model {tmp_path}")[1]
    assert "Not understood" in said and "num_lanes" in said


def test_a_written_profile_is_corrected_and_planned_with(run, light, tmp_path):
    written = run("profile --gpu h200 --model llama-3.3-70b-fp8 --kv-cache-dtype fp8")[1]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(yaml.safe_load(written) | {"gpus": 2}))
    said = run(f"plan {light} --profile {tmp_path}/mine.yaml")[1]
    assert "--kv-cache-dtype fp8" in said and "--tensor-parallel-size 2" in said


def peak(first):
    """One backend carries its mean rate with ease, but not 40 requests that come five a second."""
    requests, now = [], 0.0
    for index in range(200):
        requests.append(Request(3000, 1, now, slo=slo("a", 1, 100)))
        now += 0.2 if first <= index < first + 40 else 1.0
    return Recorded("peak", requests, real_times=True)


@pytest.mark.parametrize("first", [0, 100])
def test_a_peak_counts_wherever_it_is_in_the_trace(first):
    workload = peak(first)
    demand = AtARate(A100, workload.natural_rate, workload=workload)
    checked = check_fleet(demand, Option(TAICHI, each=2.0))
    assert checked.backends > 1 and checked.held.extent == "the whole trace of 200 requests"


def test_of_a_trace_over_the_limit_the_busiest_part_is_checked(monkeypatch):
    monkeypatch.setattr("gateway.lab.planning.at_a_rate.MOST_CHECKED", 40)
    workload = peak(150)
    check = AtARate(A100, 1, workload=workload).check(TAICHI, 1, workload.natural_rate)
    assert check.fault and "busiest 40" in check.extent


def test_a_repeated_trace_finds_nothing_cached_from_its_last_lap():
    trace = [Request(100, 1, at, segments=((7, 100),), answer_segment=7) for at in (0.0, 1.0)]
    requests = repeated(trace, rate=1, count=3)
    assert [r.at for r in requests] == [0, 1, 2, 3]
    assert requests[1].segments != requests[2].segments == requests[3].segments
    assert requests[2].answer_segment == requests[3].segments[0][0]


class Carries(AtARate):
    """Each backend carries 10 requests a second, whatever the short runs said."""

    def check(self, deployment, backends, load):
        return Check(backends, load, "", 100, 0.95 if load <= 10 * backends else 0.91, {})


@pytest.mark.parametrize("each", [5, 9, 14, 25])
def test_the_check_finds_the_fewest_backends_from_either_side(each):
    demand, option = Carries(A100, 61, workload=None), Option(TAICHI, each)
    checked = with_margin(demand, option, check_fleet(demand, option))
    assert checked.backends == 7 and "too close to count on" in checked.failed.fault
    assert 0.05 < checked.headroom <= 70 / 61 - 1


def test_a_large_fleet_is_checked_on_a_share_of_its_load():
    checked = check_fleet(Carries(A100, 2000, workload=None), Option(TAICHI, 11))
    assert checked.held.backends == 18 and 200 <= checked.backends <= 210


def test_the_check_gives_up_on_a_load_that_no_fleet_near_the_estimate_holds():
    assert check_fleet(Carries(A100, 2000, workload=None), Option(TAICHI, 1000)) is None


def long_sessions():
    """Nearly all of a turn is its history, which takes over the TTFT SLO to compute again."""
    target = replace(slo("a", 10, 9000), ttft_per_1k=8)

    def turn(session, place):
        segments = tuple((100 * session + n, 60 if n else 4000) for n in range(place + 1))
        return Request(4000 + 60 * place, 2, 90.0, slo=target, segments=segments)

    return [Session(tuple(turn(s, place) for place in range(40))) for s in range(1, 4)]


def test_a_fleet_does_not_hold_by_leaving_a_session_to_wait():
    demand = OfSessions(replace(A100.slowed(20), kv_tokens=13_000), 3, sessions=long_sessions())
    assert not demand.check(TAICHI, 1, 1).fault
    crowded = demand.check(TAICHI, 1, 3)
    assert crowded.starved and crowded.fault


@long_variant
def test_sessions_are_planned_in_developers_to_a_gpu_and_a_tier_is_priced():
    profile = replace(A100.slowed(20), kv_tokens=13_000, gpus=2)
    plan = make_plan(OfSessions(profile, 4, sessions=long_sessions()), gpu_price=2)
    ours, tier = plan["recommended"], plan["with_offload"]
    assert ours["gpus"] == 2 * ours["backends"] and ours["developers_per_gpu"] * ours["gpus"] >= 4
    assert tier["developers_per_gpu"] > 1.2 * ours["developers_per_gpu"]
    assert plan["rate"] == pytest.approx(4 / 92, rel=0.2)
    said = describe(json.loads(json.dumps(plan)))
    assert "For 4 sessions" in said and "add --offload-tokens 52000" in said


def test_a_tier_is_in_the_flags_and_the_config_and_does_not_replace_the_connector(tmp_path):
    turn = Request(100, 1, slo=replace(slo("a", 1, 100), ttft_per_1k=0.2))
    demand = OfSessions(A100, 1, offload=Offload(1_000_000), sessions=[Session((turn,))])
    assert vllm_flags(demand, TAICHI)[-2:] == ["--kv-offloading-size", "184"]
    flags = vllm_flags(demand, Deployment("taichi"))
    nixl, tier = json.loads(flags[-1])["kv_connector_extra_config"]["connectors"]
    assert "--kv-offloading-size" not in flags and nixl["kv_connector"] == "NixlConnector"
    assert tier["kv_connector_extra_config"] == {"cpu_bytes_to_use": 196_608_000_000}
    (tmp_path / "g.yaml").write_text(gateway_config(demand, TAICHI, 1))
    settings = load_settings(tmp_path / "g.yaml", {})
    assert settings.backends[0].offload_tokens == 1_000_000
    assert settings.slo_classes()["chat"].ttft_per_1k == 0.2

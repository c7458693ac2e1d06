"""Profiles for known models and GPUs: what fits, how long a step takes, and the saved file."""

from dataclasses import replace
from pathlib import Path

import pytest

from gateway.cli.main import build_parser
from gateway.cli.plan import demand_from
from gateway.errors import UsageError
from gateway.lab.hardware.gpus import GPUS, find_gpu
from gateway.lab.hardware.shapes import MODELS
from gateway.lab.hardware.store import built_in_profiles, load_profile
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.base import Request


@pytest.mark.parametrize(
    ("model", "gpu", "gpus"),
    [
        ("openai/gpt-oss-120b", "h100", 1),
        ("Llama-3.3-70B-Instruct-FP8", "h200", 1),
        ("llama-3.3-70b-fp8", "h100", 2),
        ("llama-3.3-70b", "h200", 2),
        ("llama-3.3-70b-int4", "h100", 1),
        ("Qwen/Qwen3-30B-A3B", "h100", 1),
        ("deepseek-v3.1", "h200", 8),
        ("deepseek-v3.1", "h100", 16),
    ],
)
def test_a_backend_has_the_fewest_gpus_that_serve(derive, model, gpu, gpus):
    derived = derive(model, f"--gpu {gpu}")
    assert derived.profile.gpus == gpus and f"A backend has {gpus} GPU" in derived.notes


@pytest.mark.parametrize("model", MODELS)
def test_every_known_model_is_understood_and_can_be_simulated(derive, model):
    derived = derive(model, "--gpu b200")
    run = Simulator([derived.profile], Deployment("stock")).run([Request(2000, 20)])
    assert 0.003 < run.outcomes[0].tpot < 0.05 and not derived.not_understood


def test_a_gpu_is_found_by_the_names_that_people_use():
    assert find_gpu("NVIDIA H100-SXM5-80GB") is GPUS["h100"]
    assert find_gpu("A100 40GB") is GPUS["a100-40gb"]
    with pytest.raises(UsageError, match="b200"):
        find_gpu("h100-pcie")


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("llama-3.3-70b", "--gpu h200 --tensor-parallel 1", "141 GB leave no room"),
        ("llama-3.3-70b", "--gpu h200 --tensor-parallel 3", "64 heads among 3"),
        ("lama", "--gpu h200", "not a config.json, nor one of llama-3.1-8b"),
        ("missing/config.json", "--gpu h200", "not a config.json"),
        ("x" * 5000, "--gpu h200", "not a config.json"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_served_is_refused(derive, model, flags, cause):
    with pytest.raises(UsageError, match=cause):
        derive(model, flags)


def test_a_folder_is_read_even_if_it_has_a_known_models_name(derive, tmp_path):
    (folder := tmp_path / "llama-3.1-8b").mkdir()
    (folder / "config.json").write_text("{}")
    with pytest.raises(UsageError, match="JSON object"):
        derive(str(folder))


def test_a_step_reads_only_the_experts_that_its_tokens_use(derive):
    profile = derive("qwen3-30b-a3b").profile

    def gigabytes_read(tokens):
        reading = replace(profile, overhead_ms=0, token_ms=0).step_seconds(tokens, 0, 0, 0)
        return reading * 4800 * 0.8

    # Of 30.5 billion parameters a token uses 3.3, and 0.3 of both are embeddings.
    assert gigabytes_read(1) == pytest.approx(2 * 3.04, rel=0.02)
    assert gigabytes_read(1000) == pytest.approx(2 * 30.2, rel=0.02)
    step = (8, 8, 0, 9000)
    assert profile.slowed(3).step_seconds(*step) == pytest.approx(3 * profile.step_seconds(*step))


def test_fp8_computes_faster_only_on_a_gpu_that_has_it(derive):
    def gain(gpu):
        plain, fp8 = (derive("llama-3.1-8b", f"--gpu {gpu} --weights {w}") for w in ("bf16", "fp8"))
        return plain.profile.token_ms / fp8.profile.token_ms, "unpacks FP8" in fp8.notes

    assert gain("h100") == (pytest.approx(1.5, rel=0.01), False)
    assert gain("a100") == (1, True)


def test_vllm_is_given_limits_that_it_can_start_with(derive):
    profile = derive("qwen3.8-27b-fp8", "--gpu l40s").profile
    assert profile.max_sequences < 64 and profile.vllm_flags == ("--max-model-len", "auto")


def test_a_saved_profile_can_be_corrected(derive):
    derived = derive("gpt-oss-120b", "--gpu h100")
    path = Path(derived.path)
    text = path.read_text()
    path.write_text(text.replace(f"kv_tokens: {derived.profile.kv_tokens}", "kv_tokens: 90000"))
    assert load_profile(derived.path) == replace(derived.profile, kv_tokens=90_000)
    for wrong, cause in (
        (text.replace("expert_share", "#"), "expert_share"),
        (text.replace("notes:", 'notes:\n- "\\e[2J"'), "notes"),
    ):
        path.write_text(wrong)
        with pytest.raises(UsageError, match=cause):
            load_profile(derived.path)


def test_the_built_in_step_times_stay_as_released():
    times = [p.step_seconds(600, 40, 3e5, 50_000) for p in built_in_profiles().values()]
    released = [0.09719981181493917, 0.07676580557716875, 0.037703220196785625, 0.13131989761010915]
    assert times == pytest.approx(released, rel=1e-12)


def test_windows_are_spread_over_the_workloads_own_length(derive, tmp_path):
    (path := tmp_path / "trace").write_text("input,output\n200,200\n")
    flags = "--gpu h100 --model gpt-oss-20b"
    arguments = build_parser().parse_args(["plan", f"--trace={path}", "--rate=1", *flags.split()])
    expected = derive("gpt-oss-20b", "--gpu h100 --context 300").profile
    assert demand_from(arguments).profile.kv_tokens == expected.kv_tokens

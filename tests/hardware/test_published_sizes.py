"""Sizes against published figures.

Logs of vLLM that their users published, for Llama 3.3, Qwen3-30B-A3B, gpt-oss-120b, gpt-oss-20b,
DeepSeek's weights (R1's, on what we take to be eight cards), Qwen3.8's KV and Gemma, in that order:

https://github.com/aihpi/litellm-k8s/blob/0ebbad75aa6aea55bc143b4bdc1cd39936e82f9a/docs/adding-models.md
https://github.com/ovg-project/kvcached/blob/e2fdc1722926ff220f7280c494b3d9eaf3ec1b0a/benchmarks/bench_dgx_spark/rixin.md
https://github.com/tonghuikang/blog/blob/034b47cfaf722bbf5ae60d05552b1dac14492489/_posts/2025-12-28-vllm-logs.md
https://github.com/llm-d/llm-d-benchmark/blob/259334868c5075da530cc6c90b43fceb11b6e6a7/config_explorer/empirical-vllm-memory-results.md
https://github.com/HabanaAI/vllm-fork/issues/809
https://github.com/mitchross/talos-argocd-proxmox/pull/1995
https://github.com/pastoriomarco/NemoClaw-Thor/blob/1dcf5cea3145b26d41abf6460bd9f5ac96c46d7e/KV-CACHE-BUDGET.md

MiniMax's figures are from its guide:

https://github.com/MiniMax-AI/MiniMax-M2.5/blob/60fa60fdbfbc8ac9c987fdc611d31d48c0ebd87d/docs/vllm_deploy_guide.md

DeepSeek's KV is V3's, from table 1 of arXiv 2505.09343. GLM-5.3, Kimi-K3 and Qwen3.8's weights are
from `recipes/models/` in vLLM 0.35's source, and include drafting layers. Nemotron's are the
parameters of its name.

Gemma's KV is not tested: we give 11,090 bytes a token against the log's 12,653. For a windowed
layer vLLM counts the chunk that is being prefilled, which is held only until the next step.
"""

import pytest

from gateway.lab.hardware.shapes import MODELS

GB, GIB = 1e9, 2**30


def compressed(bits, kind, group):
    weights = {"num_bits": bits, "type": kind, "group_size": group, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"only": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:model.visual.*", "re:.*in_proj_[ab]$"],
    }


def qwen_27b(quantisation):
    text = dict(MODELS["qwen3.8-27b"])
    del text["full_attention_interval"]
    text["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * 16
    vision = text.pop("vision_config")
    return {"text_config": text, "vision_config": vision, "quantization_config": quantisation}


GLM = {
    "num_hidden_layers": 78,
    "hidden_size": 6144,
    "vocab_size": 154_880,
    "max_position_embeddings": 2**20,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "indexer_types": ["full" if n < 3 or n % 4 == 2 else "shared" for n in range(78)],
    "first_k_dense_replace": 3,
    "intermediate_size": 12_288,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
GLM_FP8 = GLM | {"quantization_config": {"quant_method": "fp8"}}
UNQUANTISED = ["lm_head", *(f"model.layers.{n}.*" for n in (0, 1, 2, 78))] + [
    f"model.layers.{n}.{part}*"
    for n in range(3, 78)
    for part in ("self_attn", "mlp.shared_experts")
]
GLM_NVFP4 = GLM | {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": UNQUANTISED,
    }
}
KIMI_K3 = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 93,
    "hidden_size": 7168,
    "vocab_size": 163_840,
    "num_attention_heads": 96,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "kda_layers": [n for n in range(1, 93) if n % 4],
        "num_heads": 96,
        "head_dim": 128,
        "use_full_rank_gate": True,
    },
    "first_k_dense_replace": 1,
    "intermediate_size": 33_792,
    "num_experts": 896,
    "num_shared_experts": 2,
    "num_experts_per_token": 16,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "quantization_config": compressed(4, "float", 32)
    | {"ignore": ["self_attn", "shared_experts", "model.layers.0.mlp"]},
}
# How many layers have each feed-forward size, with attention and without.
PRUNED = {
    False: {5.25: 48, 2.625: 1},
    True: {5.25: 1, 3.28125: 1, 2.625: 5, 1.3125: 10, 1.0: 8, 0.5: 6},
}
NEMOTRON_49B = MODELS["llama-3.3-70b"] | {
    "intermediate_size": None,
    "num_key_value_heads": None,
    "block_configs": [
        {"attention": {"no_op": no_op, "n_heads_in_group": 8}, "ffn": {"ffn_mult": size}}
        for no_op, sizes in PRUNED.items()
        for size, layers in sizes.items()
        for _ in range(layers)
    ],
}
FP8_KV = "--kv-cache-dtype fp8"

WEIGHTS = {
    "llama-3.3-70b-fp8": ("llama-3.3-70b-fp8", 67.7 * GIB),
    "qwen3-30b-a3b": ("qwen3-30b-a3b", 56.88 * GIB),
    "gpt-oss-120b": ("gpt-oss-120b", 65.9651 * GIB),
    "gpt-oss-20b": ("gpt-oss-20b", 13.47 * GIB),
    "minimax-m2.5": ("minimax-m2.5", 220 * GB),
    "deepseek-v3.1": ("deepseek-v3.1", 8 * 79.41 * GIB),
    "glm-5.3-fp8": (GLM_FP8, 704 * GB),
    "glm-5.3-nvfp4": (GLM_NVFP4, 465 * GB),
    "qwen3.8-27b": ("qwen3.8-27b", 55.56 * GB),
    "qwen3.8-27b-fp8": (qwen_27b({"quant_method": "fp8"}), 30.87 * GB),
    "qwen3.8-27b-int4": (qwen_27b(compressed(4, "int", 128)), 19.5 * GB),
    "qwen3.8-27b-mxfp4": (qwen_27b(compressed(4, "float", 32)), 19.83 * GB),
    "gemma-4-26b-a4b": ("gemma-4-26b-a4b", 48.5 * GIB),
    "kimi-k3": (KIMI_K3, 1560 * GB),
    "nemotron-super-49b": (NEMOTRON_49B, 2 * 49 * GB),
}
# Latent attention's figures are for one GPU, and each of the eight holds it all.
KV = {
    "llama-3.3-70b-fp8": (FP8_KV, 5.11 * GIB / 33_504),
    "qwen3-30b-a3b": ("", 4.85 * GIB / 52_960),
    "gpt-oss-120b": ("--context 98304", 8.99 * GIB / (2.46 * 98_304)),
    "minimax-m2.5": ("", 240 * GB / 1e6),
    "deepseek-v3.1": ("--tensor-parallel 8", 8 * 70_272),
    "glm-5.3-fp8": (f"{FP8_KV} --tensor-parallel 8", 8 * 23 * GIB / 450_000),
    "qwen3.8-27b-fp8": (f"{FP8_KV} --tensor-parallel 2 --context 131072", 9.98 * GIB / 302_921),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_are_within_a_tenth_of_what_is_published(derive, name):
    model, published = WEIGHTS[name]
    derived = derive(model)
    assert derived.weights == pytest.approx(published, rel=0.1)
    assert not derived.not_understood


@pytest.mark.parametrize("name", KV)
def test_kv_for_a_token_is_within_a_tenth_of_what_is_published(derive, name):
    flags, published = KV[name]
    profile = derive(WEIGHTS[name][0], f"--gpu h200 {flags}").profile
    assert profile.kv_bytes_per_token == pytest.approx(published, rel=0.1)


def test_only_layers_with_attention_keep_kv(derive):
    assert derive(NEMOTRON_49B).profile.kv_bytes_per_token == 49 * 8 * 128 * 2 * 2
    kimi = derive(KIMI_K3, "--gpu b300 --tensor-parallel 8 --context 1024").profile
    state = 96 * 128 * (128 * 4 + 3 * 3 * 2)
    assert kimi.kv_bytes_per_token == 8 * 24 * 576 * 2 + 69 * 2 * state / 1024


@pytest.mark.parametrize(("tokens", "microseconds"), [(256, 864), (1024, 970), (2048, 1094)])
def test_experts_take_about_the_time_that_their_kernel_was_measured_at(
    derive, tokens, microseconds
):
    """Qwen3-30B-A3B's on an RTX PRO 6000. Its other weights are shrunk to almost nothing."""
    rest = {"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 1}
    profile = derive(MODELS["qwen3-30b-a3b"] | rest, "--gpu rtxpro6000").profile
    layer = (profile.step_seconds(tokens, 0, 0, 0) - profile.overhead_ms / 1000) / 48
    assert layer * 1e6 == pytest.approx(microseconds, rel=0.1)

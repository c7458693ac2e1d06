"""What a config.json says decides the profile, and what is not understood is named."""

import json
import re

import pytest

from gateway.errors import UsageError

# 1 GiB of embeddings, 1 of output head, 2 of attention and 6 of feed-forward blocks.
SMALL = {
    "num_hidden_layers": 16,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 16_384,
    "vocab_size": 131_072,
}
GIB, LAYER_KV = 2**30, 2 * 4096 * 2
EXPERTS = SMALL | {"num_local_experts": 8, "num_experts_per_tok": 2}
FLOAT8 = {"num_bits": 8, "type": "float"}
ATTENTION = [f"model.language_model.layers.{n}.self_attn" for n in range(16)]


def quantised(shape=SMALL, **settings):
    return shape | {"quantization_config": settings}


def groups(ignore=(), **targets):
    weights = {"fp8": FLOAT8, "int4": {"num_bits": 4, "type": "int", "group_size": 32}}
    listed = {k: {"targets": names, "weights": weights[k]} for k, names in targets.items()}
    return quantised(quant_method="compressed-tensors", config_groups=listed, ignore=list(ignore))


@pytest.mark.parametrize(
    ("config", "gib"),
    [
        (SMALL, 10),
        (SMALL | {"tie_word_embeddings": True}, 9),
        (SMALL | {"hidden_act": "relu2"}, 8),
        ({"text_config": SMALL, "quantization_config": {"quant_method": "fp8"}}, 6),
        ({"text_config": quantised(quant_method="fp8"), "quantization_config": None}, 6),
        (quantised(quant_method="fp8", modules_to_not_convert=ATTENTION), 7),
        (quantised(quant_method="fp8", ignored_layers=["model.layers.*.mlp"]), 9),
        (quantised(quant_method="fp8", modules_to_not_convert=["gate", "lm_head"]), 6),
        (quantised(quant_method="fp8", ignore=["model.layers.1"]), 6.25),
        (quantised(quant_method="awq", bits=4, group_size=128), 2 + 8 * 4.16 / 16),
        (quantised(quant_method="gptq", bits=4, group_size=-1, dynamic={"-:.*attn.*": {}}), 5.5),
        (groups(fp8=["Linear"], ignore=[r"re:.*self_attn\..*"]), 7),
        (groups(fp8=["re:.*self_attn.*", "lm_head"], int4=["Linear"]), 2.5 + 6 * 4.5 / 16),
        (quantised(quant_method="modelopt", quantized_layers={"mlp": {"quant_algo": "FP8"}}), 7),
        (quantised(config_groups={"all": {"weights": FLOAT8}}), 6),
        ({"llm_config": SMALL}, 10),
        (SMALL | {"model_type": "gptj"}, 8),
        (SMALL | {"top_k": 50, "repetition_penalty": 1.1, "attn_type_list": [1] * 16}, 10),
        (EXPERTS, 52),
        (EXPERTS | {"moe_layer_start_index": 4, "moe_layer_end_index": 11}, 31),
        (EXPERTS | {"first_k_dense_replace": 8, "dense_intermediate_size": 32_768}, 34),
        # Gemma's experts are outside the `mlp` that its quantised copies leave in 16 bits.
        (
            quantised(EXPERTS | {"enable_moe_block": True}, quant_method="fp8", ignore=["*.mlp*"]),
            33,
        ),
        (EXPERTS | {"first_k_dense_replace": 8}, 31),
        (EXPERTS | {"n_shared_experts": 1}, 58),
        (quantised(EXPERTS, quant_method="mxfp4"), 4 + 48 * 4.25 / 16),
        (quantised(EXPERTS, quant_method="fp8", ignore=["block_sparse_moe.experts.5.w2"]), 35),
    ],
)
def test_the_weights_size(derive, config, gib):
    derived = derive(config)
    assert derived.weights / GIB == pytest.approx(gib, abs=0.06)
    assert not derived.not_understood


@pytest.mark.parametrize(
    ("config", "flags", "kv_bytes", "vllm_flags"),
    [
        (SMALL, "", 16 * LAYER_KV, ()),
        (SMALL, "--kv-cache-dtype FP8", 8 * LAYER_KV, ("--kv-cache-dtype", "fp8")),
        (quantised(quant_method="fp8", kv_cache_scheme=FLOAT8), "", 8 * LAYER_KV, ()),
        (
            quantised(quant_method="fp8", kv_cache_scheme=FLOAT8),
            "--kv-cache-dtype bfloat16",
            16 * LAYER_KV,
            ("--kv-cache-dtype", "bfloat16"),
        ),
        (SMALL | {"num_key_value_heads": 2}, "--tensor-parallel 2", LAYER_KV, ()),
        (SMALL | {"num_key_value_heads": 2}, "--tensor-parallel 8", 4 * LAYER_KV, ()),
        (SMALL | {"sliding_window": 960, "use_sliding_window": False}, "", 16 * LAYER_KV, ()),
        # With its spare block, this window is a quarter of the default context.
        (SMALL | {"sliding_window": 960, "model_type": "mistral"}, "", 4 * LAYER_KV, ()),
        (SMALL | {"sliding_window": 960, "model_type": "gemma2"}, "", 10 * LAYER_KV, ()),
        (
            SMALL | {"sliding_window": 960, "model_type": "gemma2"},
            "--context 900",
            16 * LAYER_KV,
            (),
        ),
        (SMALL | {"per_layer_config": {"05": {"head_dim": 256}}}, "", 17 * LAYER_KV, ()),
    ],
)
def test_the_kv_for_a_token(derive, config, flags, kv_bytes, vllm_flags):
    derived = derive(config, f"--gpu h200 {flags}")
    assert (derived.profile.kv_bytes_per_token, derived.profile.vllm_flags) == (
        kv_bytes,
        vllm_flags,
    )
    assert not derived.not_understood


def test_modelopts_own_file_is_read_beside_the_config(derive, tmp_path):
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    derived = derive(SMALL)
    assert (derived.weights, derived.profile.kv_bytes_per_token) == (6 * GIB, 8 * LAYER_KV)


def test_mamba_layers_keep_a_state_and_no_kv(derive):
    mamba = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    config = SMALL | mamba | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M-*-" * 2}
    derived = derive(config, "--gpu h200 --context 1024")
    state = 4 * 64 * 64 * 128 + 2 * 3 * (64 * 64 + 2 * 8 * 128)
    assert derived.profile.kv_bytes_per_token == 2 * LAYER_KV + 2 * 6 * state / 1024
    assert "6 layers keep a fixed state" in derived.notes and "over 1,024" in derived.notes
    assert not derived.not_understood


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (SMALL | {"compress_ratios": [4] * 16}, "compress_ratios"),
        (SMALL | {"sliding_window": 128, "model_type": "new"}, "sliding_window"),
        (SMALL | {"layer_types": ["folded"] * 16}, "folded"),
        (SMALL | {"layer_types": ["linear_attention"] * 16}, "linear attention"),
        (SMALL | {"attn_type_list": [0, 1] * 8}, "attn_type_list"),
        (SMALL | {"block_configs": [{"ffn": {"sparsify": ["2:4"]}}] * 16}, "sparsify"),
        (quantised(quant_method="ternary"), "ternary"),
        (quantised(quant_method="modelopt", quant_algo="FP2"), "FP2"),
        (quantised(kv_cache_scheme={"type": "int", "num_bits": 4}), "int4"),
        (groups(fp8=["MysteryLayer"]), "MysteryLayer"),
        (groups(fp8=["re:(.*)*x"]), "(.*)*x"),
        (groups(fp8=["re:["]), "re:["),
    ],
)
def test_layers_that_are_not_understood_are_sized_only_on_request(derive, caplog, config, name):
    with pytest.raises(UsageError, match=re.escape(name)):
        derive(config)
    derived = derive(config, "--gpu h200 --rough-sizes")
    assert name in derived.not_understood and name in caplog.text
    assert (derived.weights, derived.profile.kv_bytes_per_token) == (10 * GIB, 16 * LAYER_KV)


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"audio_config": {"layers": 2}}, "audio_config"),
        ({"vision_config": {"kind": "new"}}, "vision_config"),
        ({"\x1b[2Jred\n": 1}, r"\x1b[2Jred\n"),
    ],
)
def test_other_keys_are_named_in_a_warning(derive, caplog, more, name):
    derived = derive(SMALL | more)
    assert name in derived.not_understood and name in caplog.text
    assert derived.weights == 10 * GIB


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(derive, encoding):
    text = json.dumps(SMALL, indent=1).replace("\n", "\r\n")
    assert derive(text.encode(encoding)).profile == derive(SMALL).profile


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"", "not JSON"),
        (b'{\n"a": 1,}', "line 2"),
        (b"[1]", "JSON object"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b" " * (2**24 + 1), "16 MiB", id="huge"),
        ({"hidden_size": 8}, "num_attention_heads is missing"),
        (SMALL | {"intermediate_size": None, "model_type": "opt"}, "_size is missing.*'opt'"),
        (SMALL | {"block_configs": [{}]}, "block_configs has 1 entries"),
        (SMALL | {"block_configs": [{"ffn": {"ffn_mult": "2"}}] * 16}, r"\[0\].ffn.ffn_mult"),
        (SMALL | {"hidden_size": "4096"}, "hidden_size must be a whole number"),
        (SMALL | {"hidden_size": -1}, "hidden_size must be"),
        (SMALL | {"hidden_size": True}, "hidden_size must be"),
        (SMALL | {"hidden_size": float("nan")}, "hidden_size must be"),
        (SMALL | {"vocab_size": 10**400}, "vocab_size must be"),
        (SMALL | {"num_hidden_layers": 10**7}, "up to 512"),
        (SMALL | {"hybrid_override_pattern": "*" * 513}, "at most 512"),
        (SMALL | {"num_key_value_heads": [8, 4]}, "num_key_value_heads must be"),
        (SMALL | {"layer_types": ["full_attention"]}, "1 entries for 16 layers"),
        (SMALL | {"layer_types": [{}] * 16}, "layer_types must hold only text"),
        (SMALL | {"num_experts": 8}, "num_experts_per_tok is missing"),
        (EXPERTS | {"num_experts_per_tok": 9}, "up to 8"),
        (SMALL | {"quantization_config": "fp8"}, "must be an object"),
        (quantised(quant_method="awq"), "quantization_config.bits is missing"),
        (quantised(quant_method="fp8", ignore=[f"{n}*" for n in range(2001)]), "2,000 patterns"),
        (SMALL | {"intermediate_size": 10**8}, "no room"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(derive, config, cause):
    with pytest.raises(UsageError, match=cause):
        derive(config)

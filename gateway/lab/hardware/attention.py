"""The half of each layer that looks at earlier tokens: its weights, and what it keeps of them."""

from dataclasses import dataclass, field

from gateway.lab.hardware import block_configs
from gateway.lab.hardware.shapes import Config

FULL, WINDOW, STATE = "full", "window", "state"
_KINDS = {
    "full_attention": FULL,
    "attention": FULL,
    "deepseek_sparse_attention": FULL,
    "indexed_attention": FULL,
    "*": FULL,
    "sliding_attention": WINDOW,
    "chunked_attention": WINDOW,
    "linear_attention": STATE,
    "mamba": STATE,
    "M": STATE,
}
# Models whose config gives a window, but not which layers have it: every n-th has none.
_FULL_EVERY = {
    "gemma2": 2,
    "gemma3_text": 6,
    "gemma4_text": 6,
    "cohere2": 4,
    "llama4_text": 4,
    "gpt_oss": 2,
}
_MAMBA_HEADS = ("mamba_num_heads", "mamba_n_heads")
_GATED = ("qwen3_next", "qwen3_5")
_ALL_WINDOWED = ("mistral", "mixtral", "phi3", "starcoder2")


@dataclass(frozen=True)
class Attention:
    # Parameters, by the module's name within the layer.
    matrices: dict[str, int] = field(default_factory=dict)
    # Tensor parallelism shares out the KV heads. GPUs beyond their number hold copies.
    kv_heads: int = 1
    # The numbers that one KV head keeps for a token.
    kv_size: int = 0
    # For one token attending to one other.
    flops: int = 0
    window: int = 0
    # What a layer with no KV keeps for each sequence.
    state_bytes: int = 0
    latent: bool = False
    # Sparse attention picks tokens by a key of its own, always in 8 bits.
    sparse: bool = False
    index_bytes: int = 0


def read_attention(
    config: Config, hidden: int, types: dict[int, str], unknown: list[str]
) -> list[Attention]:
    """`types` has each layer's type as the config names it, or "" where it does not."""
    layers = []
    if all(name in _KINDS for name in types.values()):
        config.skip("sliding_window", "global_attn_every_n_layers", "full_attn_idxs")
    if set(config.items("attn_type_list", int)) - {1}:
        unknown.append("attn_type_list")
    for number, name in types.items():
        if name and name not in _KINDS:
            unknown.append(f"layer type {name} (taken as full attention)")
        kind = _KINDS.get(name, FULL) if name else _implied_kind(config, number)
        if kind == STATE and "linear_num_value_heads" in config.values:
            layers.append(_delta_net(config, hidden))
        elif kind == STATE and config.text("model_type") == "kimi_linear":
            layers.append(_kimi_delta(config, hidden, unknown))
        elif kind == STATE and config.values.keys() & _MAMBA_HEADS:
            layers.append(_mamba(config, hidden))
        elif kind == STATE:
            unknown.append("this model's linear attention (taken as full attention)")
            layers.append(_ordinary(config, hidden, FULL, number, unknown))
        elif config.size("kv_lora_rank", default=0):
            layers.append(_latent(config, hidden, number))
        else:
            layers.append(_ordinary(config, hidden, kind, number, unknown))
    return layers


def _implied_kind(config: Config, number: int) -> str:
    model_type = config.text("model_type")
    if model_type == "kimi_linear":
        # It counts layers from 1.
        is_linear = number + 1 in config.section("linear_attn_config").items("kda_layers", int)
        return STATE if is_linear else FULL
    if every := config.size("full_attention_interval", default=0):
        return STATE if (number + 1) % every else FULL
    if model_type in _FULL_EVERY:
        every = config.size("sliding_window_pattern", default=_FULL_EVERY[model_type])
        return WINDOW if (number + 1) % every else FULL
    if "use_sliding_window" in config.values:
        _window(config)
        windowed = number >= config.size("max_window_layers", default=0)
        return WINDOW if windowed and config.flag("use_sliding_window") else FULL
    return WINDOW if model_type in _ALL_WINDOWED else FULL


def _window(config: Config) -> int:
    return config.size("sliding_window", "attention_chunk_size", default=0)


def _ordinary(config: Config, hidden: int, kind: str, number: int, unknown: list[str]) -> Attention:
    heads = config.size("num_attention_heads", "n_head")
    size = config.size("head_dim", "attention_head_dim", default=max(hidden // heads, 1))
    kv_heads = config.size(
        "num_key_value_heads", default=1 if config.flag("multi_query") else heads
    )
    kv_heads = block_configs.kv_heads(config, number, heads) or kv_heads
    if kind == FULL:
        size = config.size("global_head_dim", default=size)
        kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
    changes = config.section("per_layer_config")
    own = changes.section(
        next((key for key in changes.values if key.zfill(3) == f"{number:03}"), "")
    )
    size = own.size("head_dim", default=size)
    kv_heads = own.size("num_key_value_heads", default=kv_heads)
    unknown += [f"per_layer_config's {key}" for key in own.unread()]
    value_size = config.size("v_head_dim", default=size)
    gated = config.flag("attn_output_gate", config.text("model_type").startswith(_GATED))
    matrices = {
        "self_attn.q_proj": hidden * heads * size * (1 + gated),
        "self_attn.k_proj": hidden * kv_heads * size,
        "self_attn.v_proj": hidden * kv_heads * value_size,
        "self_attn.o_proj": hidden * heads * value_size,
    }
    both = size + value_size
    window = _window(config) if kind == WINDOW else 0
    return Attention(matrices, kv_heads, both, 2 * heads * both, window)


def _latent(config: Config, hidden: int, number: int) -> Attention:
    """All heads share one compressed vector for a token."""
    heads, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", default=0)
    value, query_rank = config.size("v_head_dim"), config.size("q_lora_rank", default=0)
    config.skip("num_key_value_heads", "head_dim", "qk_head_dim")
    queries = heads * (plain + rotary)
    matrices = {
        "self_attn.q_a_proj": hidden * query_rank,
        "self_attn.q_b_proj" if query_rank else "self_attn.q_proj": (query_rank or hidden)
        * queries,
        "self_attn.kv_a_proj_with_mqa": hidden * (rank + rotary),
        "self_attn.kv_b_proj": rank * heads * (plain + value),
        "self_attn.g_proj": heads * value * hidden * config.flag("mla_use_output_gate"),
        "self_attn.o_proj": heads * value * hidden,
    }
    sparse, index_bytes = bool(config.size("index_topk", default=0)), 0
    indexers = config.items("indexer_types", str)
    if sparse and indexers[number : number + 1] != ["shared"]:
        size = config.size("index_head_dim")
        matrices["self_attn.indexer.wq_b"] = query_rank * config.size("index_n_heads") * size
        index_bytes = size + 4
    flops = 2 * (queries + heads * value)
    return Attention(
        matrices, 1, rank + rotary, flops, latent=True, sparse=sparse, index_bytes=index_bytes
    )


def _delta_net(config: Config, hidden: int) -> Attention:
    key_size = config.size("linear_key_head_dim")
    keys = config.size("linear_num_key_heads") * key_size
    values = config.size("linear_num_value_heads") * config.size("linear_value_head_dim")
    matrices = {
        "linear_attn.in_proj_qkv": hidden * (2 * keys + values),
        "linear_attn.in_proj_z": hidden * values,
        "linear_attn.out_proj": hidden * values,
    }
    recent = (2 * keys + values) * (config.size("linear_conv_kernel_dim", default=4) - 1)
    return Attention(matrices, state_bytes=2 * recent + _state_width(config) * values * key_size)


def _kimi_delta(config: Config, hidden: int, unknown: list[str]) -> Attention:
    """Moonshot's configs have a section for it, and those that Transformers saves do not."""
    own = config.section("linear_attn_config")
    heads = config.size("linear_num_heads", default=0) or own.size("num_heads")
    size = config.size("linear_head_dim", default=0) or own.size("head_dim")
    kernel = config.size("linear_conv_kernel_dim", default=0)
    kernel = own.size("short_conv_kernel_size", default=kernel or 4)
    inner = heads * size
    low_rank = (hidden + inner) * size
    matrices = {f"self_attn.{name}_proj": hidden * inner for name in "qkvo"} | {
        "self_attn.g_proj": hidden * inner if own.flag("use_full_rank_gate") else low_rank,
        "self_attn.f_proj": low_rank,
        "self_attn.b_proj": hidden * heads,
    }
    own.skip("num_heads", "head_dim", "kda_layers", "full_attn_layers", "gate_lower_bound")
    unknown += [f"linear_attn_config's {key}" for key in own.unread()]
    # vLLM keeps this state in 32 bits.
    return Attention(matrices, state_bytes=2 * 3 * inner * (kernel - 1) + 4 * inner * size)


def _mamba(config: Config, hidden: int) -> Attention:
    heads = config.size(*_MAMBA_HEADS)
    inner = heads * config.size("mamba_head_dim", "mamba_d_head")
    state = config.size("ssm_state_size", "mamba_d_state")
    mixed = inner + 2 * state * config.size("n_groups", "mamba_n_groups", default=1)
    matrices = {"mamba.in_proj": hidden * (inner + mixed + heads), "mamba.out_proj": hidden * inner}
    recent = mixed * (config.size("conv_kernel", "mamba_d_conv", default=4) - 1)
    return Attention(matrices, state_bytes=2 * recent + _state_width(config) * inner * state)


def _state_width(config: Config) -> int:
    default = "float32" if config.text("model_type") == "nemotron_h" else ""
    dtype = config.text("mamba_ssm_dtype") or config.text("mamba_ssm_cache_dtype") or default
    return 4 if dtype == "float32" else 2

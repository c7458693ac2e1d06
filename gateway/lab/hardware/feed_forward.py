"""The half of each layer that looks at one token: a dense block, or a mixture of experts."""

from dataclasses import dataclass, field

from gateway.lab.hardware import block_configs
from gateway.lab.hardware.shapes import Config

_UNGATED = ("gpt2", "gptj", "gpt_bigcode", "nemotron_h", "starcoder2", "phi", "gpt_neox")


@dataclass(frozen=True)
class FeedForward:
    # Parameters that every token uses, by the module's name within the layer.
    matrices: dict[str, int] = field(default_factory=dict)
    # Each routed expert has these modules, each of `width` by `inner`.
    expert_modules: tuple[str, ...] = ()
    width: int = 0
    inner: int = 0


def count_experts(config: Config) -> tuple[int, int]:
    """The routed experts in a layer, and those of them that a token uses."""
    keys = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    if not (experts := config.size(*keys, default=0)):
        return 0, 0
    keys = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k")
    return experts, config.size(*keys, "num_experts_per_token", most=experts)


def has_experts(config: Config, layers: int) -> list[bool]:
    first = config.size(
        "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0
    )
    step = config.size(
        "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", default=1
    )
    config.skip("moe_layer_freq", "moe_layer_end_index")
    endless = config.values.get("moe_layer_end_index") == -1
    last = layers if endless else config.size("moe_layer_end_index", default=layers)
    dense = set(config.items("mlp_only_layers", int))
    if not count_experts(config)[0]:
        return [False] * layers
    if types := config.items("mlp_layer_types", str, layers):
        return [name != "dense" for name in types]
    if listed := set(config.items("moe_layers", int)):
        return [number in listed for number in range(layers)]
    if isinstance(config.values.get("moe_layer_freq"), list):
        return [bool(each) for each in config.items("moe_layer_freq", int, layers)]
    every = config.size("moe_layer_freq", default=1)
    return [
        first <= n <= last and n % every == 0 and (n + 1) % step == 0 and n not in dense
        for n in range(layers)
    ]


def dense_block(config: Config, hidden: int, number: int) -> FeedForward:
    # Where the dense layers have a key of their own, intermediate_size is the experts'.
    inner = block_configs.inner_size(config, number, hidden)
    inner = inner or config.size("intermediate_size_mlp", "dense_intermediate_size", default=0)
    default = 4 * hidden if "n_embd" in config.values else None
    inner = inner or config.size("intermediate_size", "n_inner", default=default)
    return FeedForward({f"mlp.{name}": hidden * inner for name in _modules(config)})


def mixture(config: Config, hidden: int, number: int) -> FeedForward:
    inner = config.size("moe_intermediate_size", "intermediate_size")
    always_one = config.text("model_type") == "llama4_text"
    count = config.size(
        "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=int(always_one)
    )
    shared = config.size(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
        default=count * inner,
    )
    matrices = {f"mlp.shared_experts.{name}": hidden * shared for name in _modules(config)}
    matrices["mlp.gate"] = hidden * count_experts(config)[0]
    experts = "mlp.experts"
    if config.flag("enable_moe_block"):
        # Gemma's experts are beside its dense block, so a rule for `mlp` leaves them out.
        matrices, experts = matrices | dense_block(config, hidden, number).matrices, "moe.experts"
    width = config.size("moe_latent_size", "routed_expert_hidden_size", default=hidden)
    if width != hidden:
        matrices |= {f"mlp.fc{n}_latent_proj": hidden * width for n in (1, 2)}
    modules = tuple(f"{experts}.0.{name}" for name in _modules(config))
    return FeedForward(matrices, modules, width, inner)


def _modules(config: Config) -> tuple[str, ...]:
    activation = config.text("mlp_hidden_act") or config.text("hidden_act")
    ungated = config.text("model_type") in _UNGATED or activation in ("relu2", "xielu")
    return ("up_proj", "down_proj") if ungated else ("gate_proj", "up_proj", "down_proj")

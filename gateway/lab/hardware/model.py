"""What a config.json says of a model: its weights, what its layers keep, and what is left over."""

import re
from collections import Counter
from dataclasses import dataclass, field

from gateway.lab.hardware import block_configs, feed_forward
from gateway.lab.hardware.attention import Attention, read_attention
from gateway.lab.hardware.quantisation import MXFP4, PLAIN, Format, Quantisation
from gateway.lab.hardware.shapes import Config, Shape

_MOST_LAYERS = 512
# Gemma 3's config leaves out whatever has its default.
_DEFAULTS = {
    "gemma3_text": {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
    }
}
_TIED = ("gemma", "cohere", "gpt2")
# Nemotron's layers have attention or a feed-forward block, never both. True for experts.
_FEED_FORWARD_ONLY = {"-": False, "mlp": False, "E": True, "moe": True}
# Keys that change no size by much. Drafting layers (MTP) are loaded only for speculation.
_HARMLESS = re.compile(
    r"""^_ | ^(architectures|auto_map|transformers_version|model_type|id2label|label2id)$
    | ^(dtype|torch_dtype|use_cache|return_dict|pretraining_tp|ep_size|chunk_size|expand)$
    | ^(n_group|topk_group|topk_method|scoring_func|max_window_layers|full_attention_interval)$
    | ^(intermediate_size(_mlp)?|vocab_size_per_layer_input|attention_k_eq_v|output_gate_type)$
    | ^(mamba_expand|mamba_chunk_size|use_mamba_kernels|num_logits_to_keep)$
    | ^(initial_context_length|original_max_position_embeddings|position_embedding_type)$
    | ^(n_ctx|index_topk_freq|index_skip_topk_offset|use_bidirectional_attention)$
    | ^(attn_res_block_size|mla_use_nope|num_expert_group|use_grouped_topk|seq_aux|ignore_index)$
    | ^(max_length|num_beams|num_beam_groups|num_return_sequences|top_k|top_p|typical_p)$
    | ^(moe_shared_expert_overlap|use_unified_vision_chunk|num_key_value_heads|dim_model_base)$
    | ^(expert_selection_fn|shared_expert_combination_strategy|projector_hidden_size)$
    | ^(select_layer|layer_switch|order_of_interleaved_layers|use_moe|moe_capacity)$
    | _implementation$ | flash_att | _aux_ | _penalty$ | _placeholder$ | _fp32
    | ^vision_feature_ | ^linear_(a_log|dt|allow)_
    | token_(id|index)s?$ | tokens_per_image | image_ | _act$ | activation | bias | drop | norm
    | _eps | rope | rotary | initializer | _loss | router_ | softcap | scal | multiplier | _limit$
    | swiglu | task_specific | time_step | temperature | summary_ | mtp | nextn
    | sliding_window_pattern""",
    re.VERBOSE,
)
# A key that was not read, and is not harmless, stops the sizing if it has one of these words.
_SHAPES_A_MODEL = re.compile(
    r"(^|_)(attn|attention|compress|conv|dim|dsa|experts?|ffn|heads?|hidden|kv|layers?|linear"
    r"|mamba|mlp|moe|quantization|rank|ssm|window)(_|$)"
)


@dataclass
class Model:
    hidden: int
    heads: int
    max_len: int
    experts: int
    experts_per_token: int
    attention: list[Attention] = field(default_factory=list)
    # Parameters by format: those that every token uses, the routed experts', and the output head's.
    dense: Counter[Format] = field(default_factory=Counter)
    routed: Counter[Format] = field(default_factory=Counter)
    head: Counter[Format] = field(default_factory=Counter)
    # Held, but not read in a step of text: the embeddings, and an image encoder.
    idle: Counter[Format] = field(default_factory=Counter)
    # The halves of layers, each of which ends with an all-reduce.
    blocks: int = 0
    fp8_kv: bool = False
    # What was not understood and changes the sizes, and what probably changes them little.
    unknown: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    @property
    def weights(self) -> Counter[Format]:
        return self.dense + self.routed + self.head + self.idle


def size_in_bytes(parameters: Counter[Format]) -> float:
    return sum(form.bits / 8 * count for form, count in parameters.items())


def read_model(shape: Shape) -> Model:
    config = Config(_DEFAULTS.get(str(shape.get("model_type")), {}) | shape)
    model = Model(
        config.size("hidden_size", "n_embd"),
        config.size("num_attention_heads", "n_head"),
        config.size("max_position_embeddings", "n_positions", "model_max_length", default=131_072),
        *feed_forward.count_experts(config),
    )
    formats = Quantisation(config.section("quantization_config"), model.unknown)
    types = _layer_types(config)
    block_configs.check(config, len(types), model.unknown)
    _add_attention(model, config, formats, types)
    _add_feed_forward(model, config, formats, types)
    table = model.hidden * config.size("vocab_size")
    model.head[formats.format_of("lm_head")] += table
    if not config.flag("tie_word_embeddings", config.text("model_type").startswith(_TIED)):
        model.idle[PLAIN] += table
    model.idle[PLAIN] += _image_encoder(config.section("vision_config"), model.ignored)
    model.fp8_kv = formats.fp8_kv
    for key in config.unread():
        if not _HARMLESS.search(key):
            (model.unknown if _SHAPES_A_MODEL.search(key) else model.ignored).append(key)
    model.ignored += formats.unmatched(len(types))
    if formats.narrows and all(form.bits == 16 for form in model.weights):
        model.unknown.append("which modules are quantised")
    return model


def _layer_types(config: Config) -> list[str]:
    pattern = list(config.text("hybrid_override_pattern"))
    if listed := config.items("layers_block_type", str) or pattern:
        config.size("num_hidden_layers", default=0)
        if len(listed) > _MOST_LAYERS:
            raise config.error("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
        return listed
    layers = config.size("num_hidden_layers", "n_layer", most=_MOST_LAYERS)
    return config.items("layer_types", str, layers) or [""] * layers


def _add_attention(model: Model, config: Config, formats: Quantisation, types: list[str]) -> None:
    numbers = [n for n, name in enumerate(types) if name not in _FEED_FORWARD_ONLY]
    numbers = [n for n in numbers if block_configs.has(config, n, block_configs.ATTENTION)]
    if not numbers:
        raise config.error("layer_types", "has no layer with attention or a state")
    model.attention = read_attention(
        config, model.hidden, {n: types[n] for n in numbers}, model.unknown
    )
    for number, layer in zip(numbers, model.attention, strict=True):
        _add_block(model, formats, number, layer.matrices)


def _add_feed_forward(
    model: Model, config: Config, formats: Quantisation, types: list[str]
) -> None:
    mixtures = dict(enumerate(feed_forward.has_experts(config, len(types))))
    if alone := {n: _FEED_FORWARD_ONLY[t] for n, t in enumerate(types) if t in _FEED_FORWARD_ONLY}:
        mixtures = alone
    for number, is_mixture in mixtures.items():
        if not block_configs.has(config, number, block_configs.FEED_FORWARD):
            continue
        read = feed_forward.mixture if is_mixture else feed_forward.dense_block
        block = read(config, model.hidden, number)
        _add_block(model, formats, number, block.matrices)
        for name in block.expert_modules:
            form = formats.format_of(f"model.layers.{number}.{name}")
            width, inner = block.width, block.inner
            if form == MXFP4:  # vLLM pads these experts to its kernels' tiles.
                width, inner = width + -width % 256, inner + -inner % 128
            model.routed[form] += model.experts * width * inner


def _add_block(model: Model, formats: Quantisation, number: int, matrices: dict[str, int]) -> None:
    model.blocks += 1
    for name, count in matrices.items():
        if count:
            model.dense[formats.format_of(f"model.layers.{number}.{name}")] += count


def _image_encoder(config: Config, ignored: list[str]) -> int:
    layers = config.size("num_hidden_layers", "depth", "vt_num_hidden_layers", default=0)
    hidden = config.size("embed_dim", "vt_hidden_size", "hidden_size", default=0)
    inner = config.size("intermediate_size", "vt_intermediate_size", default=4 * hidden)
    if config.values and not layers * hidden:
        ignored.append("vision_config")
    return layers * hidden * (4 * hidden + 2 * inner)

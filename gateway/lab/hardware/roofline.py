"""Derives a profile from a model's shape and a GPU's data sheet."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.errors import UsageError
from gateway.lab.hardware.profile import Profile

# The shares of a data sheet's peaks that vLLM's kernels reach.
_WEIGHT_READS, _MATMULS, _KV_READS, _ATTENTION = 0.8, 0.7, 0.75, 0.5
_USABLE_MEMORY, _ACTIVATION_BYTES = 0.9, 3e9
_BYTES = 2


@dataclass(frozen=True)
class Gpu:
    memory_gib: float
    memory_gb_per_s: float
    # Dense, in 16 bits.
    tflops: float
    # Between the GPUs of one backend, in each direction.
    peer_gb_per_s: float = 25.0


GPUS = {
    "a100": Gpu(80, 2039, 312, 300),
    "a100-40gb": Gpu(40, 1555, 312, 300),
    "h100": Gpu(80, 3350, 989, 450),
    "h200": Gpu(140, 4800, 989, 450),
    "l40s": Gpu(45, 864, 362),
    "rtx4090": Gpu(24, 1008, 165),
    "rtxpro6000": Gpu(96, 1792, 504, 50),
}


def _shape(layers: int, hidden: int, heads: int, inner: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return {"num_hidden_layers": layers, **sizes, **attention}


MODELS = {
    "llama-3.1-8b": _shape(32, 4096, 32, 14336, 128256),
    "llama-3.1-70b": _shape(80, 8192, 64, 28672, 128256),
    "qwen2.5-14b": _shape(48, 5120, 40, 13824, 152064),
    "qwen3-32b": _shape(64, 5120, 64, 25600, 151936),
}


def find_gpu(name: str) -> Gpu:
    """A known GPU, or a data sheet as `GiB,GB/s,TFLOPS`."""
    if gpu := GPUS.get(re.sub(r"[\s_]", "", name.lower()).removesuffix("-80gb")):
        return gpu
    numbers = name.split(",")
    if len(numbers) == 3 and all(re.fullmatch(r"\s*[1-9]\d{0,5}(\.\d+)?\s*", n) for n in numbers):
        return Gpu(*map(float, numbers))
    raise UsageError(f"GPU {name!r:.80} is not one of {', '.join(GPUS)}, nor GiB,GB/s,TFLOPS")


def find_shape(model: str) -> dict[str, Any]:
    """A known model, a Hugging Face config.json or its folder, or a name on the Hub."""
    if shape := MODELS.get(model.lower().rpartition("/")[2].removesuffix("-instruct")):
        return shape
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    try:
        if not path.exists() and re.fullmatch(r"[\w.-]+/[\w.-]+", model):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        config: dict[str, Any] = json.loads(path.read_bytes())
        return dict(config.get("text_config", config))
    except Exception as error:  # The Hub's client has many kinds.
        raise UsageError(
            f"model {model!r:.80} is not one of {', '.join(MODELS)}, "
            f"and its config.json cannot be read ({type(error).__name__})"
        ) from None


def derive(name: str, gpu: Gpu, shape: dict[str, Any], gpus: int | None = None) -> Profile:
    """Without `gpus`, it takes the fewest that leave a fifth of their memory for KV."""

    def size(*keys: str, default: int | None = None) -> int:
        value = next((shape[key] for key in keys if shape.get(key)), default)
        if not isinstance(value, int) or value < 0:
            raise UsageError(f"the model's config.json has no usable {keys[0]}")
        return value

    layers, hidden = size("num_hidden_layers", "n_layer"), size("hidden_size", "n_embd")
    heads = size("num_attention_heads", "n_head")
    head_size = size("head_dim", default=hidden // heads)
    kv_size = 2 * size("num_key_value_heads", default=heads) * head_size
    if latent := size("kv_lora_rank", default=0):
        kv_size = latent + size("qk_rope_head_dim", default=0)
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=1)
    inner = size("moe_intermediate_size", "intermediate_size", default=4 * hidden)
    attention, expert = hidden * (2 * heads * head_size + kv_size), 3 * hidden * inner
    active = layers * (attention + expert * size("num_experts_per_tok", default=1))
    head = hidden * size("vocab_size")
    weights = _BYTES * (layers * (attention + expert * experts) + head)

    memory = gpu.memory_gib * 2**30 * _USABLE_MEMORY - _ACTIVATION_BYTES
    gpus = gpus or next((n for n in (1, 2, 4, 8) if weights < 0.8 * n * memory), 16)
    kv_bytes = _BYTES * layers * kv_size
    kv_tokens = int((gpus * memory - weights - _BYTES * head) / kv_bytes)
    if kv_tokens < 1024:
        raise UsageError(
            f"the model's {weights / 1e9:.0f} GB leave no room for KV on {gpus} GPU(s)"
        )
    bytes_per_ms, flops_per_ms = gpus * gpu.memory_gb_per_s * 1e6, gpus * gpu.tflops * 1e9
    reduced = 2 * layers * _BYTES * hidden * 2 * (gpus - 1) / gpus
    return Profile(
        name,
        overhead_ms=3.0,
        weights_ms=weights / bytes_per_ms / _WEIGHT_READS,
        token_ms=2 * active / flops_per_ms / _MATMULS,
        sequence_ms=0.01 + 2 * head / flops_per_ms / _MATMULS,
        prefill_attention_ms=4 * layers * heads * head_size / flops_per_ms / _ATTENTION,
        decode_attention_ms=kv_bytes / bytes_per_ms / _KV_READS,
        all_reduce_ms=reduced / (gpu.peer_gb_per_s * 1e6),
        kv_tokens=kv_tokens,
        kv_bytes_per_token=kv_bytes,
        max_model_len=size("max_position_embeddings", default=131_072),
        gpus=gpus,
    )

"""Derives a profile from a model's shape and a GPU's data sheet."""

import logging
from collections import Counter

from gateway.errors import UsageError
from gateway.lab.hardware.gpus import Gpu
from gateway.lab.hardware.memory import Memory, allocate
from gateway.lab.hardware.model import read_model, size_in_bytes
from gateway.lab.hardware.notes import not_understood, notes_on
from gateway.lab.hardware.profile import Profile
from gateway.lab.hardware.quantisation import Format
from gateway.lab.hardware.shapes import Shape, named

log = logging.getLogger(__name__)

# The shares of a data sheet's peaks that vLLM's kernels reach. Those for dense layers are
# checked by loadtests.engine_model.
_WEIGHT_READS, _MATMULS, _KV_READS, _ATTENTION = 0.8, 0.7, 0.75, 0.5
# The first is fitted to LLMServingSim's timings of Qwen3-30B-A3B on an RTX PRO 6000. The second
# lies between GPUStack's runs of gpt-oss-120b: we give 23,300 tokens/s on an H100 against 17,059,
# and 7,400 on an A100 against 9,353.
# https://github.com/casys-kaist/LLMServingSim/blob/0235d160fb4437359b49937a5346c723b0054c0a/profiler/perf/RTXPRO6000/Qwen/Qwen3-30B-A3B-Instruct-2507/bf16/tp1/moe.csv
# https://docs.gpustack.ai/latest/performance-lab/gpt-oss-120b/h100
# https://docs.gpustack.ai/2.0/performance-lab/gpt-oss-120b/a100
_EXPERT_MATMULS, _UNPACKED_EXPERT_MATMULS = 0.43, 0.2
# Over 16 bits, as an assumption. Data sheets promise 2 for FP8 and 4 for FP4.
_NARROW_GAIN = 1.5
# The memory for activations assumes this. At vLLM's default on an H100, llm-d measured up to
# 7.4 GiB.
_MOST_SEQUENCES = 256
CONTEXT = 4096


def derive(
    name: str,
    gpu: Gpu,
    shape: Shape,
    gpus: int | None = None,
    kv_cache_dtype: str = "auto",
    context: int = CONTEXT,
    rough: bool = False,
) -> Profile:
    """`context` is the length of a typical sequence, over which windows and states are spread.

    Unless it may be `rough`, a model whose layers are not all understood is refused.
    """
    model = read_model(shape)
    if model.unknown and not rough:
        raise UsageError(
            "the model cannot be sized, because its config.json has what is not understood: "
            f"{named(model.unknown + model.ignored)}. Measure a backend with bench --fit-profile, "
            "or give --rough-sizes and correct the result"
        )
    fp8_kv = model.fp8_kv if kv_cache_dtype == "auto" else kv_cache_dtype == "fp8"
    memory = allocate(model, gpu, gpus, fp8_kv)
    if model.unknown or model.ignored:
        log.warning("%s", not_understood(model))
    gpus, context = memory.gpus, min(context, model.max_len)
    bytes_per_ms, flops_per_ms = gpus * gpu.memory_gb_per_s * 1e6, gpus * gpu.tflops * 1e9
    share = model.experts_per_token / model.experts if model.routed else 0.0
    token_flops = _flops(model.dense, gpu, _MATMULS, _MATMULS)
    token_flops += share * _flops(model.routed, gpu, _EXPERT_MATMULS, _UNPACKED_EXPERT_MATMULS)
    # Past its window, a layer costs the same for every token, and for every sequence in a step.
    token_flops += sum(a.flops * min(a.window, context / 2) for a in model.attention) / _ATTENTION
    sequence_ms = 0.01 + _flops(model.head, gpu, _MATMULS, _MATMULS) / flops_per_ms
    sequence_ms += (memory.windows(context) + 2 * memory.state) / bytes_per_ms / _KV_READS
    pair_flops = sum(layer.flops for layer in model.attention if not layer.window)
    reduced = model.blocks * 2 * model.hidden * 2 * (gpus - 1) / gpus
    kv_bytes = -(-memory.sequence(context) // context)
    return Profile(
        name,
        overhead_ms=3.0,
        weights_ms=size_in_bytes(model.dense + model.head) / bytes_per_ms / _WEIGHT_READS,
        experts_ms=size_in_bytes(model.routed) / bytes_per_ms / _WEIGHT_READS,
        expert_share=share,
        token_ms=token_flops / flops_per_ms,
        sequence_ms=sequence_ms,
        prefill_attention_ms=pair_flops / flops_per_ms / _ATTENTION,
        decode_attention_ms=memory.per_token / bytes_per_ms / _KV_READS,
        all_reduce_ms=reduced / (gpu.peer_gb_per_s * 1e6),
        kv_tokens=max(int(memory.for_kv / kv_bytes), 64),
        kv_bytes_per_token=kv_bytes,
        max_sequences=_most_sequences(memory),
        max_model_len=model.max_len,
        gpus=gpus,
        vllm_flags=_vllm_flags(memory),
        notes=notes_on(memory, context),
    )


def _flops(parameters: Counter[Format], gpu: Gpu, reached: float, unpacked: float) -> float:
    """What one token costs, in operations at the GPU's peak for 16 bits."""
    total = 0.0
    for form, count in parameters.items():
        gain = _NARROW_GAIN if form.bits < 16 else 1.0
        total += 2 * count / (reached * gain if form.needs >= gpu.least_bits else unpacked)
    return total


def _most_sequences(memory: Memory) -> int:
    """However short they are, each needs its state."""
    return min(_MOST_SEQUENCES, int(memory.for_kv / memory.sequence(1)))


def _vllm_flags(memory: Memory) -> tuple[str, ...]:
    flags: tuple[str, ...] = ()
    if memory.fp8_kv != memory.model.fp8_kv:
        flags += ("--kv-cache-dtype", "fp8" if memory.fp8_kv else "bfloat16")
    # vLLM will not start unless its longest request fits, and our estimate of the room is rough.
    if memory.for_kv < 2 * memory.sequence(memory.model.max_len):
        flags += ("--max-model-len", "auto")
    return flags

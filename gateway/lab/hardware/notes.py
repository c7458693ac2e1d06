"""Says what a derived profile assumed, what it stands in for, and what it did not understand."""

from gateway.lab.hardware.memory import Memory
from gateway.lab.hardware.model import Model, size_in_bytes
from gateway.lab.hardware.shapes import named

_GPUS_IN_A_HOST = 8


def notes_on(memory: Memory, context: int) -> tuple[str, ...]:
    model = memory.model
    notes = [_sizes(memory), *_stand_ins(memory, context)]
    if memory.copies > 1:
        latent = any(layer.latent for layer in model.attention)
        why = "Latent attention is not split" if latent else "KV heads are few"
        notes.append(f"{why}, so the GPUs hold {memory.copies:g} copies of the KV.")
    if model.routed:
        notes.append(
            f"A token uses {model.experts_per_token} of {model.experts} experts, taken to be "
            "chosen evenly. Expert parallelism is not modelled."
        )
    narrow = {form.name for form in model.weights if form.needs < memory.gpu.least_bits}
    if narrow:
        notes.append(
            f"This GPU unpacks {' and '.join(sorted(narrow))} weights to 16 bits to use them."
        )
    if memory.gpus > _GPUS_IN_A_HOST:
        notes.append(f"{memory.gpus} GPUs may span hosts, whose slower link is not modelled.")
    if model.unknown or model.ignored:
        notes.append(not_understood(model))
    return tuple(notes)


def not_understood(model: Model) -> str:
    names = named(model.unknown + model.ignored)
    return f"Not understood in the config, so the sizes may be wrong: {names}."


def _sizes(memory: Memory) -> str:
    weights = memory.model.weights
    formats = " and ".join(dict.fromkeys(form.name for form, _ in weights.most_common()))
    gpus = "1 GPU" if memory.gpus == 1 else f"{memory.gpus} GPUs"
    return (
        f"A backend has {gpus}, with {_gib(size_in_bytes(weights))} of weights ({formats}) and "
        f"{_gib(memory.for_kv)} for KV ({'FP8' if memory.fp8_kv else '16 bits'}), by data sheet."
    )


def _stand_ins(memory: Memory, context: int) -> list[str]:
    layers, notes = memory.model.attention, []
    kinds = []
    if windows := [layer.window for layer in layers if layer.window]:
        kinds.append(f"{len(windows)} layers keep a window of {max(windows):,} tokens")
    if states := sum(bool(layer.state_bytes) for layer in layers):
        kinds.append(f"{states} layers keep a fixed state")
    if kinds:
        fixed = memory.sequence(context) - context * memory.per_token
        notes.append(
            f"{' and '.join(kinds)}: {fixed / 2**20:,.0f} MiB a sequence, beside "
            f"{memory.per_token:,} bytes a token. The simulator counts only tokens, so this is "
            f"spread over {context:,} of them. That overstates longer sequences, and understates "
            "shorter ones."
        )
    if any(layer.sparse for layer in layers):
        notes.append("Sparse attention is timed as full attention: too slow for long prompts.")
    return notes


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"

"""Writes the model that timed vLLM serves: a config and a tokenizer, with no weights."""

import json
from pathlib import Path

from gateway.lab.bench.prompts import _WORDS

NAME = "timed"
_MARKS = ["<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The words of `bench`'s prompts are a token each, as it expects. Any other byte is a token.
WORDS = tuple(_WORDS)


def write_model(folder, longest):
    pieces = [*_byte_letters(), *(f"\u0120{word}" for word in WORDS), *_MARKS]
    ids = {piece: number for number, piece in enumerate(pieces)}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float32"}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 64}
    config |= {"vocab_size": len(ids), "max_position_embeddings": longest}
    config |= {"bos_token_id": ids[_MARKS[0]], "eos_token_id": ids[_MARKS[1]]}
    config["answer_token_ids"] = [ids[f"\u0120{word}"] for word in WORDS]
    chat = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _MARKS[1]}
    files = {"config": config, "tokenizer": _tokenizer(ids)}
    files["tokenizer_config"] = chat | {"chat_template": _TEMPLATE}
    for name, values in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(values))
    return folder


def _byte_letters():
    """A byte-level tokenizer writes the 68 bytes that do not print as the letters from 256 on."""
    return map(chr, [*range(33, 127), *range(161, 173), *range(174, 256 + 68)])


def _tokenizer(ids):
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[m], "content": m, "special": True} | plain for m in _MARKS],
        "pre_tokenizer": by_bytes,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": [], "ignore_merges": True},
    }

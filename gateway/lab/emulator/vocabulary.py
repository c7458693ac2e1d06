"""A small reversible tokenizer and a chat template."""

import json
import re
from collections.abc import Iterable
from itertools import product
from string import ascii_lowercase
from typing import Any

WORDS = """
    the a slow quick river mountain window garden letter engine morning silver paper little
    carries finds opens follows builds keeps turns waits under over beside before after and
    stream token steady bright quiet empty early market bridge lantern harbour meadow signal
    gathers crosses remembers answers with without toward through every another stone cloud
""".split()

_SPECIAL = [b"<|start|>", b"<|assistant|>", b"<|end|>", b"<think>", b"</think>"]
START, ASSISTANT, EOS, THINK, END_THINK = range(len(_SPECIAL))
_SYLLABLES = ["".join(s) for n in (2, 3) for s in product(ascii_lowercase, repeat=n)]
_TEXTS = [*(f" {word}" for word in WORDS), ".<", *_SYLLABLES]
_TEXTS += [f" {syllable}" for syllable in (*ascii_lowercase, *_SYLLABLES)]

PIECES = [*_SPECIAL, *(bytes([b]) for b in range(256)), *dict.fromkeys(t.encode() for t in _TEXTS)]
IDS = {piece: token for token, piece in enumerate(PIECES)}
_PIECE = re.compile(rb" (?:%b)\b| ?[a-z]{1,3}|." % "|".join(WORDS).encode(), re.DOTALL)


def encode(text: str) -> list[int]:
    return [IDS[piece] for piece in _PIECE.findall(text.encode(errors="replace"))]


def decode(ids: Iterable[int]) -> str:
    return b"".join([PIECES[token] for token in ids]).decode(errors="replace")


def text_of(part: dict[str, Any]) -> str | None:
    return part.get("name" if part.get("type") == "tool_reference" else "text")


def render_chat(messages: list[dict[str, Any]], tools: Any) -> list[int]:
    ids = [START, *encode(json.dumps(tools)), EOS] if tools else []
    for message in messages:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "\n".join("[media]" if t is None else t for t in map(text_of, content))
        if message.get("tool_calls"):
            content += json.dumps(message["tool_calls"])
        role = message["role"]
        ids += [ASSISTANT] if role == "assistant" else [START, *encode(f"{role}\n")]
        ids += [*encode(content), EOS]
    return [*ids, ASSISTANT]

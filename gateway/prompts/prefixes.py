"""Chained hashes of a prompt's text, which find a shared prefix with no tokenizer."""

from array import array
from hashlib import blake2b

from gateway.prompts.body import Body, Route
from gateway.prompts.text import PromptText
from gateway.scheduling.types import PrefixMark

# About 256 tokens.
_BYTES_PER_MARK = 1024
MAX_MARKS = 1024


def prefix_marks(body: Body, text: PromptText, tokens: int, cache: str = "") -> list[PrefixMark]:
    """A mark every so many bytes, and one at the end of each message."""
    if text.prompts > 1 or body.route is Route.EMBEDDINGS:
        return []
    try:
        pieces = [array("I", text.ids).tobytes()] if text.ids is not None else text.pieces
    except (TypeError, OverflowError):
        return []
    total = sum(map(len, pieces))
    # vLLM keeps a separate cache for each salt, and for each LoRA adapter.
    scope = body.model, cache, body.get("cache_salt")
    chain = blake2b(ascii(scope).encode(), digest_size=7)
    marks: list[PrefixMark] = []
    hashed = 0
    for piece in pieces:
        for start in range(0, len(piece), _BYTES_PER_MARK):
            if len(marks) == MAX_MARKS:
                return marks
            block = piece[start : start + _BYTES_PER_MARK]
            chain.update(block)
            hashed += len(block)
            marks.append((int.from_bytes(chain.digest()), tokens * hashed // total))
    return marks

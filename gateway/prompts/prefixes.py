"""Chained hashes of a prompt's text, which find a shared prefix with no tokenizer."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from hashlib import blake2b

from gateway.prompts.body import Body, Route
from gateway.prompts.text import PromptText
from gateway.scheduling.types import PrefixMark

# About 256 tokens.
_BYTES_PER_MARK = 1024
# Replicas of different versions share these first marks, so their places must not change.
_CLOSE_MARKS = 1024
# After those, there are 2**7 marks each time that the text doubles, and the last messages' ends.
_DOUBLING_BITS, _LAST_MESSAGES = 7, 32
# A prompt is counted only up to its model's context, and text beyond that is not worth hashing.
_MOST_BYTES_PER_TOKEN = 16


class PrefixHashes:
    """Marks from a prompt's start to its end: at most about 2,400, for one of 64 MiB."""

    def __init__(self, body: Body, cache: str) -> None:
        # vLLM keeps a separate cache for each salt, and for each LoRA adapter.
        scope = body.model, cache, body.get("cache_salt")
        self._chain = blake2b(ascii(scope).encode(), digest_size=7)
        self._hashed = self._size = 0
        # Each mark's hash, and the bytes up to it.
        self._hashes, self._places = array("q"), array("q")
        self._last_ends: list[tuple[int, int]] = []

    def extended(self, text: PromptText, tokens: int) -> "PrefixHashes":
        """A copy with that text added. `tokens` are those of the whole prompt."""
        new = copy(self)
        new._chain, new._hashes, new._places = self._chain.copy(), self._hashes[:], self._places[:]
        new._last_ends = self._last_ends[:]
        new.extend(text, tokens)
        return new

    def extend(self, text: PromptText, tokens: int) -> None:
        for piece in [array("I", text.ids).tobytes()] if text.ids is not None else text.pieces:
            if self._hashed == self._size:
                self._add(piece, _MOST_BYTES_PER_TOKEN * tokens)
            self._size += len(piece)

    def marks(self, tokens: int) -> list[PrefixMark]:
        marks: Iterable[tuple[int, int]] = zip(self._places, self._hashes, strict=True)
        if self._last_ends:
            marks = sorted([*marks, *self._last_ends])
        size = self._size
        return [(mark, tokens * place // size) for place, mark in marks]

    def _add(self, piece: bytes, most: int) -> None:
        start, before = 0, self._hashed
        while start < len(piece):
            close = len(self._hashes) < _CLOSE_MARKS
            if not close and self._hashed > most:
                return
            end = start + _BYTES_PER_MARK if close else _next_far_mark(self._hashed) - before
            self._chain.update(piece[start:end])
            start, self._hashed = end, before + min(end, len(piece))
            mark = int.from_bytes(self._chain.digest())
            if close or end <= len(piece):
                self._hashes.append(mark)
                self._places.append(self._hashed)
            else:
                self._last_ends = [*self._last_ends[1 - _LAST_MESSAGES :], (self._hashed, mark)]


def hash_prefixes(body: Body, text: PromptText, tokens: int, cache: str) -> PrefixHashes:
    hashes = PrefixHashes(body, cache)
    if text.prompts <= 1 and body.route is not Route.EMBEDDINGS:
        with suppress(TypeError, OverflowError):  # What should be token ids is not.
            hashes.extend(text, tokens)
    return hashes


def prefix_marks(body: Body, text: PromptText, tokens: int, cache: str = "") -> list[PrefixMark]:
    return hash_prefixes(body, text, tokens, cache).marks(tokens)


def _next_far_mark(offset: int) -> int:
    """Its place depends on nothing that follows it, so a later turn has the same mark."""
    stride = max(_BYTES_PER_MARK, 1 << max(offset.bit_length() - 1 - _DOUBLING_BITS, 0))
    return (offset // stride + 1) * stride

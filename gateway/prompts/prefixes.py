"""Chained hashes of a prompt's text, which find a shared prefix with no tokenizer."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from hashlib import blake2b

from gateway.apis.body import Body
from gateway.prompts.text import PromptText
from gateway.scheduling.types import PrefixMark

# About 256 tokens. A message's end that is this near the next mark takes its place.
_NEAR = 1024
# So many of the other ends are marks too, the last, so that a turn finds the one before it.
_LAST_MESSAGES = 32
# A prompt is counted only up to its model's context, and text beyond that is not worth hashing.
_MOST_BYTES_PER_TOKEN = 16
# A template may write these at the very start of the prompt.
TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs", "reasoning_effort", "reasoning")


class PrefixHashes:
    """Marks from a prompt's start to its end: about 2,200, for one of 64 MiB."""

    def __init__(self, body: Body, cache: str) -> None:
        # vLLM keeps a separate cache for each salt, and for each LoRA adapter.
        scope = body.model, cache, body.get("cache_salt")
        self._chain = blake2b(ascii(scope).encode(), digest_size=7)
        for name in TEMPLATE_FIELDS:
            if value := body.get(name):
                self._chain.update(ascii((name, value)).encode())
        self._hashed = self._size = 0
        # Each mark's hash, and the bytes up to it.
        self._hashes, self._places = array("q"), array("q")
        self._last_ends: list[tuple[int, int]] = []
        # The bytes of the turn before, and its tokens as a backend counted them.
        self._counted = 0, 0

    def extended(self, counted: int, text: PromptText, tokens: int) -> "PrefixHashes":
        """A copy with that text added, which takes it from `counted` tokens to `tokens`."""
        new = copy(self)
        new._counted = self._size, counted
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
        size, (start, known) = self._size, self._counted
        if not (start < size and known < tokens):
            start = known = 0
        return [
            (mark, known * place // start)
            if place < start
            else (mark, known + (tokens - known) * (place - start) // (size - start))
            for place, mark in marks
        ]

    def _add(self, piece: bytes, most: int) -> None:
        start, before, places = 0, self._hashed, self._places
        while start < len(piece) and self._hashed <= most:
            due = (places[-1] if places else 0) + _spacing(len(places))
            self._chain.update(piece[start : due - before])
            self._hashed = min(due, before + len(piece))
            start, mark = self._hashed - before, int.from_bytes(self._chain.digest())
            if due - self._hashed < _NEAR:
                self._hashes.append(mark)
                places.append(self._hashed)
            else:
                self._last_ends = [*self._last_ends[1 - _LAST_MESSAGES :], (self._hashed, mark)]


def hash_prefixes(body: Body, text: PromptText, tokens: int, cache: str = "") -> PrefixHashes:
    hashes = PrefixHashes(body, cache)
    if text.prompts <= 1 and body.api.generates:
        with suppress(TypeError, OverflowError):  # What should be token ids is not.
            hashes.extend(text, tokens)
    return hashes


def marks_of_segments(segments: Iterable[tuple[int, int]]) -> list[PrefixMark]:
    """For a prompt with no text: each message by a name and its tokens, of four bytes each."""
    marks: list[PrefixMark] = []
    other_ends, last, end = [], 0, 0
    for name, length in segments:
        base, end = name << 24, end + length
        while (due := last + _spacing(len(marks)) // 4) - end < _NEAR // 4:
            last = due if due < end else end
            marks.append((base + last, last))
        if last < end:
            other_ends.append((base + end, end))
    return sorted(marks + other_ends[-_LAST_MESSAGES:], key=lambda mark: mark[1])


def _spacing(marks: int) -> int:
    """The bytes to the next mark. Nothing after it matters, so a later turn has the same mark."""
    return _NEAR << marks // 512 * 2

"""Turns a trace's `hash_ids`, one for each block of a prompt, into shared prefixes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from gateway.lab.workloads.base import Segment
from gateway.lab.workloads.sessions import leading

MOONCAKE_BLOCK = 512
_USUAL_BLOCKS = (MOONCAKE_BLOCK, *(2**n for n in range(13)))

# A prompt's tokens, and its ids.
Prompt = tuple[int, Sequence[int]]


def read_ids(value: Any) -> Sequence[int]:
    """They are text where the trace has been turned into CSV."""
    try:
        ids = msgspec.json.decode(value) if isinstance(value, str) else value
        return msgspec.convert(ids, tuple[int, ...], strict=False)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("hash_ids must be a list of whole numbers") from None


def block_size(prompts: Sequence[Prompt]) -> int | None:
    """The tokens that an id stands for. None if that varies, as when the ids were made of text."""
    sizes = [(tokens, len(ids)) for tokens, ids in prompts if ids]
    least = max([-(-tokens // ids) for tokens, ids in sizes], default=1)
    most = min([tokens // ids or 1 for tokens, ids in sizes], default=1)
    # A last, partial block has an id in some traces, and none in others.
    trials = [(size, spare) for size in _USUAL_BLOCKS for spare in (size - 1, 0)]
    trials += [(most, 0), (least, least - 1)]
    fits = [
        sum([(tokens + spare) // size == ids for tokens, ids in sizes]) for size, spare in trials
    ]
    if max(fits) >= 0.9 * len(sizes):
        return trials[fits.index(max(fits))][0]
    # Mooncake's format also allows ids for the start of a prompt alone.
    fit_within = all((ids - 1) * MOONCAKE_BLOCK < tokens for tokens, ids in sizes)
    return MOONCAKE_BLOCK if fit_within else None


def segments_of(prompts: Sequence[Prompt], block: int | None) -> list[tuple[Segment, ...]]:
    if block == MOONCAKE_BLOCK and _stand_for_prefixes(prompts):
        return [_one_for_each_id(tokens, ids, block) for tokens, ids in prompts]
    tree = _Tree(block)
    return [tree.add(tokens, ids) for tokens, ids in prompts]


def _stand_for_prefixes(prompts: Sequence[Prompt]) -> bool:
    """Otherwise an id stands for its own block, which is not cached after another beginning."""
    before: dict[int, int | None] = {}
    return all(
        name >= 0 and before.setdefault(name, last) == last
        for _, ids in prompts
        for last, name in zip((None, *ids), ids, strict=False)
    )


def _one_for_each_id(tokens: int, ids: Sequence[int], block: int) -> tuple[Segment, ...]:
    pairs = zip(ids, range(0, tokens, block), strict=False)
    return tuple((name, min(block, tokens - start)) for name, start in pairs)


@dataclass(frozen=True, slots=True)
class _Branch:
    """A prompt that was the first to go on as it does after its first `shared_ids`."""

    name: int
    tokens: int
    ids: Sequence[int]
    shared_ids: int
    shared_tokens: int
    segments: tuple[Segment, ...]


class _Tree:
    """Gives a prompt one segment for all that is new in it, since small blocks are very many."""

    def __init__(self, block: int | None) -> None:
        self._block = block
        # By the branch that it leaves, the place where it does, and its id there.
        self._branches: dict[tuple[int, int, int], _Branch] = {}

    def add(self, tokens: int, ids: Sequence[int]) -> tuple[Segment, ...]:
        branch, place = _Branch(0, 0, (), 0, 0, ()), 0
        while place < len(ids) and (fork := self._branches.get((branch.name, place, ids[place]))):
            branch, end = fork, min(len(ids), len(fork.ids))
            place = next((n for n in range(place, end) if ids[n] != fork.ids[n]), end)
        segments = leading(branch.segments, min(self._tokens_in(branch, place), tokens))
        shared = sum([length for _, length in segments])
        if place < len(ids) and shared < tokens:
            name = len(self._branches) + 1
            segments += ((name, tokens - shared),)
            fork = _Branch(name, tokens, ids, place, shared, segments)
            self._branches[branch.name, place, ids[place]] = fork
        return segments

    def _tokens_in(self, branch: _Branch, ids: int) -> int:
        if self._block or not ids:
            return ids * (self._block or 0)
        share = (ids - branch.shared_ids) / (len(branch.ids) - branch.shared_ids)
        return branch.shared_tokens + round(share * (branch.tokens - branch.shared_tokens))

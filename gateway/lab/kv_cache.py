"""The engine model's KV memory, with vLLM's prefix cache: shared blocks, evicted by LRU."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass


class KvCache:
    """Counts in tokens. A block has a name only once it is full and computed."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.used = 0
        # Goes up whenever the blocks that sequences hold may have changed.
        self.changes = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def lookup(self, blocks: Sequence[int]) -> tuple[int, int]:
        """How many leading blocks are cached, and how many of those another sequence holds."""
        self.evict()
        hits = held = 0
        for block in blocks:
            if block in self._references:
                held += 1
            elif block not in self._idle:
                break
            hits += 1
        return hits, held

    def share(self, blocks: Sequence[int]) -> None:
        """Names blocks whose tokens are already counted. A block in use twice is held once."""
        references = self._references
        self.changes += 1
        for block in blocks:
            if block in references:
                references[block] += 1
                self.used -= self.block_size
            else:
                references[block] = 1
                self._idle.pop(block, None)

    def release(self, blocks: Sequence[int], tokens: int) -> None:
        """Frees a sequence of `tokens`, the first of which are in the shared `blocks`."""
        self.evict()
        self.used -= tokens
        self.changes += 1
        references = self._references
        for block in reversed(blocks):
            if references[block] > 1:
                references[block] -= 1
                self.used += self.block_size
            else:
                del references[block]
                self._idle[block] = None

    def evict(self) -> None:
        for _ in range(len(self._idle) - max(self.capacity - self.used, 0) // self.block_size):
            self._idle.popitem(last=False)


@dataclass(frozen=True, slots=True)
class Offload:
    """A tier of CPU memory behind each backend's KV."""

    tokens: int
    gb_per_s: float = 25.0
    # Whether the scheduler is given its size.
    told: bool = True


class OffloadTier:
    """Every block of a prompt is written through to it, but no answer, and it too evicts by LRU."""

    def __init__(self, offload: Offload, block_size: int) -> None:
        self.capacity, self.gb_per_s = offload.tokens, offload.gb_per_s
        self._most = offload.tokens // block_size
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def lookup(self, blocks: Sequence[int], hits: int) -> int:
        """How many leading blocks can be had, when the GPU has the first `hits`."""
        while hits < len(blocks) and blocks[hits] in self._blocks:
            hits += 1
        return hits

    def store(self, blocks: Sequence[int]) -> None:
        stored = self._blocks
        for block in reversed(blocks):
            stored[block] = None
            stored.move_to_end(block)
        for _ in range(len(stored) - self._most):
            stored.popitem(last=False)

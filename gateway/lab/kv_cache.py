"""The engine model's KV memory, with vLLM's prefix cache: shared blocks, evicted by LRU."""

from collections import OrderedDict
from collections.abc import Sequence


class KvCache:
    """Counts in tokens. A block has a name only once it is full and computed."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self.used = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def lookup(self, blocks: Sequence[int]) -> tuple[int, int]:
        """How many leading blocks are cached, and how many of those another sequence holds."""
        self._evict()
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
        for block in blocks:
            if block in references:
                references[block] += 1
                self.used -= self.block_size
            else:
                references[block] = 1
                self._idle.pop(block, None)

    def release(self, blocks: Sequence[int], tokens: int) -> None:
        """Frees a sequence of `tokens`, the first of which are in the shared `blocks`."""
        self._evict()
        self.used -= tokens
        references = self._references
        for block in reversed(blocks):
            if references[block] > 1:
                references[block] -= 1
                self.used += self.block_size
            else:
                del references[block]
                self._idle[block] = None

    def _evict(self) -> None:
        for _ in range(len(self._idle) - max(self.capacity - self.used, 0) // self.block_size):
            self._idle.popitem(last=False)

"""Where a hit can end in one backend's prefix cache.

With full attention it ends anywhere. With Mamba or sliding-window layers it ends only at a
checkpoint: where an earlier prompt ended or, if other layers attend in full, where one branched off
from another. vLLM does not always say which kind it is, so that is learned from its hits.
"""

from collections.abc import Sequence
from math import inf
from operator import itemgetter

from gateway.scheduling.types import PrefixMark

# A prompt tells two kinds apart only if they would give it hits that differ by this many tokens.
_TELLING = 512
# So many hits in a row that fell back to the next kind's show that all do.
_IN_A_ROW = 2
_HASH = itemgetter(0)

# A prompt's hit under each kind: anywhere, at any checkpoint, and at a prompt's end.
Hits = tuple[int, int, int]


class Checkpoints:
    def __init__(self) -> None:
        # Whether each is a prompt's end.
        self.marks: dict[int, bool] = {}
        self._fell_back = [0, 0]
        # An index into `Hits`.
        self.kind = 0

    def hits(self, cached: Sequence[PrefixMark]) -> Hits:
        at_any = 0
        for mark, tokens in reversed(cached):
            if mark in self.marks:
                at_any = at_any or tokens
                if self.marks[mark]:
                    return cached[-1][1], at_any, tokens
        return cached[-1][1], at_any, 0

    def left_by(self, prefix: Sequence[PrefixMark], cached: int) -> dict[int, bool]:
        """Those along a new prompt, of whose marks so many are cached, with the ones it adds."""
        found = {prefix[cached - 1][0]: False} if cached else {}
        for mark in self.marks.keys() & map(_HASH, prefix[:cached]):
            found[mark] = self.marks[mark]
        return found | dict.fromkeys(map(_HASH, prefix[-1:]), True)

    def saw(self, hits: Hits, reported: int) -> float:
        """Returns the checkpoint to which it fell back, if it did, which is then no eviction."""
        most = inf
        for kind in (0, 1):
            if hits[kind] - hits[kind + 1] > _TELLING:
                if reported < (hits[kind] + hits[kind + 1]) / 2:
                    self._fell_back[kind], most = self._fell_back[kind] + 1, hits[kind + 1]
                else:
                    self._fell_back[kind:] = [0] * (2 - kind)
        known = [kind for kind in (1, 2) if self._fell_back[kind - 1] >= _IN_A_ROW]
        self.kind = max(known, default=0)
        return most

"""Which request last had each prefix. It keeps a few marks of each prompt, and drops the oldest."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from gateway.scheduling.types import PrefixMark

# For the whole fleet: the greater of the first two, counting no more backends than the third.
MOST_MARKS, MARKS_PER_BACKEND, MOST_BACKENDS = 65_536, 2048, 256


@dataclass(slots=True)
class Seen:
    """What is kept of a request."""

    session: str
    last_mark: int
    # The tokens of its session's first prompt, which may all be shared with other sessions.
    first_tokens: int
    # Where its context is: until it ends, where the turn before left it.
    home: str
    started_on: str = ""
    answer: int = 0
    ended: float = inf


class PrefixIndex:
    """Marks near a prompt's end are kept within a scope, to find its next turn.

    Marks from its start are kept for everyone, to find the backends that have what prompts share.
    """

    def __init__(self) -> None:
        self._seen: OrderedDict[int, Seen] = OrderedDict()
        self.size = MOST_MARKS

    def add_end(self, prefix: Sequence[PrefixMark], scope: int, seen: Seen) -> None:
        """Its last mark, and ever fewer before it, since a client may rewrite its last messages."""
        last, *before = [prefix[-(2**power)] for power in range(len(prefix).bit_length())]
        own = [last, *[each for each in before if each[1] > seen.first_tokens]]
        self._add([mark ^ scope for mark, _ in own], seen)

    def earlier_turn(self, prefix: Sequence[PrefixMark], scope: int) -> tuple[Seen | None, int]:
        """The request that this prompt continues, and how many marks it repeats of that one."""
        seen = self._seen
        for index in range(len(prefix) - 1, -1, -1):
            if earlier := seen.get(prefix[index][0] ^ scope):
                return earlier, index + 1
        return None, 0

    def add_start(self, prefix: Sequence[PrefixMark], seen: Seen) -> None:
        self._add(_from_the_start(prefix), seen)

    def holders(self, prefix: Sequence[PrefixMark]) -> list[str]:
        """Those with the longest match first."""
        found = map(self._seen.get, reversed(_from_the_start(prefix)))
        return [seen.started_on for seen in found if seen]

    def _add(self, keys: Iterable[int], seen: Seen) -> None:
        for key in keys:
            self._seen[key] = seen
            self._seen.move_to_end(key)
        while len(self._seen) > self.size:
            self._seen.popitem(last=False)


def _from_the_start(prefix: Sequence[PrefixMark]) -> list[int]:
    return [prefix[2**power - 1][0] for power in range(len(prefix).bit_length())]

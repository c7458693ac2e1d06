"""How much longer a stream is likely to run, judged by the finished streams of its class."""

from bisect import bisect_left, insort
from collections import deque

_WINDOW = 500
_FEWEST = 20


class OutputLengths:
    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []

    def add(self, tokens: int) -> None:
        if len(self._recent) == _WINDOW:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]
        self._recent.append(tokens)
        insort(self._sorted, tokens)

    @property
    def known(self) -> bool:
        return len(self._sorted) >= _FEWEST

    def remaining(self, generated: int, quantile: float) -> int:
        """The tokens still to come for all but `quantile` of the streams that got this far."""
        lengths = self._sorted
        start = bisect_left(lengths, generated + 1)
        if len(lengths) - start < _FEWEST:
            return 0
        return lengths[start + int((len(lengths) - start) * quantile)] - generated


NONE_YET = OutputLengths()

"""The replicas that have stopped or gone silent, and so taken their requests with them."""

from collections.abc import Callable, Collection
from time import time

MOST_KEPT = 64


class Departures:
    def __init__(self) -> None:
        self.others: Callable[[], Collection[str]] = tuple
        # When each of the latest was found to be gone.
        self.times: dict[str, float] = {}
        self._present: set[str] = set()

    def look(self) -> None:
        present = set(self.others())
        times = self.times | dict.fromkeys(self._present - present, time())
        # One that was only cut off comes back with all that it had.
        gone = [(name, when) for name, when in times.items() if name not in present]
        self.times, self._present = dict(gone[-MOST_KEPT:]), present

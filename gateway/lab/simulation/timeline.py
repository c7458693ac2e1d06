"""Virtual time, and what is due to happen in it."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()

    def at(self, when: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (when, next(self._order), action, argument))

    def after(self, seconds: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (self.now + seconds, next(self._order), action, argument))

    def run_next(self, by: float) -> bool:
        """Runs the next event, if one is due by then."""
        if not self._events or self._events[0][0] > by:
            return False
        self.now, _, action, argument = heappop(self._events)
        action(argument)
        return True

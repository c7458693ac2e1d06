"""Timeouts that leave out the time in which this process itself did not run.

After a pause, such as a busy machine causes, timers fire before the answers that came are read.
"""

import asyncio
from collections.abc import Callable
from math import inf
from types import TracebackType

# A timer that is this late has been held up by a pause of ours.
PAUSE = 0.25


class Countdown:
    """It counts in short steps, and a step that ends late does not count."""

    def __init__(self, seconds: float, on_end: Callable[[], object]) -> None:
        self.left, self._on_end = seconds, on_end
        self._loop, self._longest_step = asyncio.get_running_loop(), min(seconds / 4, PAUSE)
        self._begin_step()

    def cancel(self) -> None:
        self._timer.cancel()

    def _begin_step(self) -> None:
        step = min(self.left, self._longest_step)
        self._timer = self._loop.call_later(step, self._end_step, step, self._loop.time())

    def _end_step(self, step: float, began: float) -> None:
        if self._loop.time() - began < step + PAUSE:
            self.left -= step
        self._begin_step() if self.left > 1e-9 else self._on_end()


class patience:
    """As `asyncio.timeout`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds, self._timeout = inf if seconds is None else seconds, asyncio.timeout(None)

    async def __aenter__(self) -> Countdown:
        timeout = await self._timeout.__aenter__()
        self._countdown = Countdown(self._seconds, lambda: timeout.reschedule(0))
        return self._countdown

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._countdown.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

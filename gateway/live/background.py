"""Tasks that nobody waits for, kept alive until they end."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from gateway.backends.bugs import report_bug

Result = TypeVar("Result")


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            report_bug("A background task failed", error)

    async def finish(self, within: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=within)
        self.cancel()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


async def repeat(work: Callable[[], Awaitable[None] | None], pause: Callable[[], float]) -> None:
    """A bug in one round is logged, and must not end the rounds that keep the gateway well."""
    while True:
        try:
            if pending := work():
                await pending
        except Exception as error:
            report_bug("A periodic task failed", error)
        await asyncio.sleep(pause())

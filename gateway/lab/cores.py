"""Spreads slow work over the machine's cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from gateway.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_every_core(
    work: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[tuple[Item, Result]]:
    """Yields each item with its result as soon as that is ready.

    Each gets a forked process, because a workload is made of closures, which cannot be pickled.
    """
    if min(core_count(), len(items)) == 1:
        yield from ((item, work(item)) for item in items)
        return
    waiting, context = list(reversed(items)), multiprocessing.get_context("fork")
    running: dict[Any, tuple[Item, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < core_count():
                item, (reader, writer) = waiting.pop(), context.Pipe(duplex=False)
                child = context.Process(target=_work, args=(work, item, writer), daemon=True)
                with writer:
                    child.start()
                running[reader] = item, child
            for ready in wait(running):
                yield _collect(ready, *running.pop(ready))
    finally:
        for _, unfinished in running.values():
            unfinished.kill()
            unfinished.join()


def _work(work: Callable[[Item], Result], item: Item, writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this.
    try:
        writer.send(work(item))
    except UsageError as error:
        writer.send(error)


def _collect(reader: Any, item: Item, child: BaseProcess) -> tuple[Item, Any]:
    try:
        result = reader.recv()
    except EOFError:
        result = UsageError(f"the process for {item} died; it may have run out of memory")
    reader.close()
    child.join()
    if isinstance(result, UsageError):
        raise result
    return item, result

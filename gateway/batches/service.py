"""A replica's batch work: it watches the queue, and takes what no living replica is running."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from gateway.backends.bugs import report_bug
from gateway.batches.files import Files
from gateway.batches.host import Host
from gateway.batches.objects import StoreError, open_objects
from gateway.batches.queue import Entry, Queue
from gateway.batches.registry import Registry
from gateway.batches.room import Room
from gateway.batches.sweeping import sweep
from gateway.batches.turn import BEATS, Turn, Workplace
from gateway.config.batches import BatchSettings
from gateway.live.background import repeat
from gateway.telemetry.metrics import Metrics, Reading

# On one replica, and for one tenant there. As many again may be on their way to an end.
MOST_RUNNING, MOST_FOR_A_TENANT = 16, 4
SWEEP_SECONDS = 600.0
_MOST_SHOWN = 100
_TIME_TO_SAVE = 5.0


class Batches:
    def __init__(self, settings: BatchSettings, host: Host, metrics: Metrics) -> None:
        assert settings.store
        self.settings, self.host = settings, host
        self._objects = objects = open_objects(settings.store)
        self._queue = queue = Queue(objects)
        self.files = files = Files(objects, queue, settings)
        self.registry = Registry(objects, queue, files)
        self._place = Workplace(host, queue, files, self.registry, Room(host), metrics)
        self._turns: dict[str, tuple[Turn, asyncio.Task[None]]] = {}
        # The queue as it was last seen, and since when each batch's report has been the same.
        self._entries: list[Entry] = []
        self._unchanged: dict[str, tuple[tuple[int, int], float]] = {}
        self._news = asyncio.Event()
        self._rounds: list[asyncio.Task[None]] = []

    def start(self) -> None:
        rounds = repeat(self._watch, lambda: 0), repeat(self._sweep, lambda: SWEEP_SECONDS)
        self._rounds = [asyncio.create_task(each) for each in rounds]

    async def stop(self) -> None:
        """Requests in flight are dropped. Whoever goes on with their batch sends them again."""
        tasks = [*self._rounds, *(task for _, task in self._turns.values())]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_TIME_TO_SAVE)

    def close(self) -> None:
        self._objects.close()

    def look_now(self) -> None:
        self._news.set()

    async def _watch(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self.settings.takeover / BEATS):
                await self._news.wait()
        self._news.clear()
        with suppress(StoreError):
            await self._look()

    async def _look(self) -> None:
        self._entries = entries = await self._queue.entries()
        before, self._unchanged, moment = self._unchanged, {}, monotonic()
        free = []
        for entry in entries:
            batch_id, report = entry.batch.id, (entry.turn, entry.progress.beat)
            last, since = before.get(batch_id, (None, moment))
            self._unchanged[batch_id] = report, (since := since if last == report else moment)
            if batch_id in self._turns:
                ours = self._turns[batch_id][0].entry
                ours.cancelling_at = ours.cancelling_at or entry.cancelling_at
            # Only our own clock is read, so the replicas' need not agree.
            elif (
                not entry.turn or entry.progress.given_up or moment - since > self.settings.takeover
            ):
                free.append(entry)
        for entry in sorted(free, key=lambda each: each.batch.expires_at):
            if self._may_take(entry) and await self.registry.is_accepted(entry.batch):
                self._take(entry)

    def _may_take(self, entry: Entry) -> bool:
        if entry.must_stop:
            return len(self._turns) < 2 * MOST_RUNNING
        batch, tenants = entry.batch, [turn.entry.batch.tenant for turn, _ in self._turns.values()]
        has_room = len(tenants) < MOST_RUNNING and tenants.count(batch.tenant) < MOST_FOR_A_TENANT
        return has_room and self.host.is_open and self.host.key(batch.tenant, batch.key) is not None

    def _take(self, entry: Entry) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._turns[entry.batch.id]
            if not task.cancelled() and (error := task.exception()):
                report_bug("A batch could not be carried on", error)
            # After a failure of the store, to look at once would be to spin.
            elif not self._is_failing:
                self.look_now()

        turn = Turn(self._place, entry)
        task = asyncio.create_task(turn.run())
        self._turns[entry.batch.id] = turn, task
        task.add_done_callback(ended)

    async def _sweep(self) -> None:
        with suppress(StoreError):
            await sweep(self.files, self._queue, self.registry)

    @property
    def _is_failing(self) -> bool:
        return monotonic() - self._objects.failed_at < self.settings.takeover

    def held_by(self, entry: Entry) -> str | None:
        is_keyless = self.host.key(entry.batch.tenant, entry.batch.key) is None
        return "key_not_valid" if is_keyless else entry.progress.held_by

    def readings(self) -> Iterator[Reading]:
        """Every replica sees the same queue."""
        totals: Counter[tuple[str, tuple[str, ...]]] = Counter()
        for entry in self._entries:
            tenant, progress = entry.batch.tenant, entry.progress
            left = progress.total - progress.completed - progress.failed
            totals["batches", (tenant, entry.status)] += 1
            for state, count in (
                ("completed", progress.completed),
                ("failed", progress.failed),
                ("left", left),
            ):
                totals["batch_requests", (tenant, state)] += count
        yield from ((*series, count) for series, count in totals.items())
        yield "batch_store_failing", (), self._is_failing

    def describe(self) -> dict[str, Any]:
        """For the dashboard: those whose windows end first."""
        shown = [
            {"id": entry.batch.id, "tenant": entry.batch.tenant, "status": entry.status}
            | {name: getattr(entry.progress, name) for name in ("total", "completed", "failed")}
            | {"expires_at": entry.batch.expires_at, "held_by": self.held_by(entry)}
            for entry in sorted(self._entries, key=lambda e: e.batch.expires_at)[:_MOST_SHOWN]
        ]
        return {"unfinished": len(self._entries), "shown": shown, "is_failing": self._is_failing}

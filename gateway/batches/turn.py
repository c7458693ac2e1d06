"""One replica's turn at a batch: from taking it, until it ends or another has taken it over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import TypeVar

from gateway.batches.files import ContentLost, Files
from gateway.batches.host import Host
from gateway.batches.inputs import BadInput, lines_of, make_plan, read_request
from gateway.batches.objects import StoreError
from gateway.batches.queue import Entry, Queue
from gateway.batches.records import End, Ending, Problem, now
from gateway.batches.registry import Registry
from gateway.batches.results import PART_BYTES, Results
from gateway.batches.room import Room
from gateway.batches.sending import KeyGone, Sender
from gateway.telemetry.metrics import Metrics

Result = TypeVar("Result")

# A replica reports this many times within `batches.takeover`.
BEATS = 5
# With more than this unsaved, as on a full disk, no request is sent.
_MOST_UNSAVED = 4 * PART_BYTES
# Results are saved ever less often, so that a day's batch has few parts. A crash loses at most
# this share of the work so far, or this many seconds.
_SAVE_AFTER_SHARE, _SAVE_AFTER_SECONDS = 0.01, 60.0
_TICK = 0.1

log = logging.getLogger(__name__)


@dataclass
class Workplace:
    """What all of a replica's turns share."""

    host: Host
    queue: Queue
    files: Files
    registry: Registry
    room: Room
    metrics: Metrics
    # Planning takes memory for each request, so one batch does it at a time.
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)


class Turn:
    def __init__(self, place: Workplace, entry: Entry) -> None:
        self._place, self._batch = place, entry.batch
        self.entry = Entry(
            entry.batch, entry.turn + 1, deepcopy(entry.progress), entry.cancelling_at
        )
        self._progress, self._progress.given_up = self.entry.progress, False
        self._takeover = place.files.settings.takeover
        self._results: Results | None = None
        self._sender: Sender | None = None
        # Until then, no other replica can have taken it over.
        self._sure_until = -inf
        self._is_lost = self._is_closing = False

    async def run(self) -> None:
        """If it is cancelled, it saves what it has and lets another replica go on at once."""
        place, batch, began = self._place, self._batch, monotonic()
        with suppress(StoreError):
            if not await place.queue.take(batch.id, self.entry.turn, self._progress):
                return
            self._sure_until = began + self._takeover
            work, beats = asyncio.create_task(self._work()), asyncio.create_task(self._beat())
            try:
                await asyncio.wait([work, beats], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                await _stop(work, beats)
                await self._give_up()
                raise
            try:
                await _stop(work, beats)
            except KeyGone:
                log.warning("%s waits, since its key may no longer send batch work", batch.id)
                await self._give_up()

    async def _work(self) -> None:
        registry, batch = self._place.registry, self._batch
        end = await self._patiently(lambda: registry.end_of(batch.tenant, batch.id))
        if end is None:
            ours = await self._reach_an_end()
            # After a pause, another may have results that this turn would call expired.
            await self._patiently(self._look)
            if self._is_lost:
                return
            if await self._patiently(lambda: registry.propose_end(batch, ours)):
                self._place.metrics.batches_ended.labels(ours.status).inc()
            end = await self._patiently(lambda: registry.end_of(batch.tenant, batch.id))
        # One that has left the queue is closed, and its files may have been deleted since.
        entry = await self._patiently(lambda: self._place.queue.entry(batch.id))
        if end and entry:
            self._is_closing = True
            await registry.close(batch, end)

    async def _reach_an_end(self) -> End:
        problems: list[Problem] = []
        try:
            status = await self._answer_all()
        except BadInput as bad:
            status, problems = "failed", bad.problems
        except ContentLost:
            status, problems = "failed", [Problem("input_lost", "The store has lost the input.")]
        if results := self._results:
            await self._patiently(results.save)
        self._note_progress()
        self._progress.held_by, files = None, dict(results.files()) if results else {}
        progress = deepcopy(self._progress)
        return End(status, int(now()), progress, files, problems, self.entry.cancelling_at)

    async def _answer_all(self) -> Ending:
        place, batch, progress = self._place, self._batch, self._progress
        # A limit that has been lowered since must not fail what is half done.
        longest = inf if progress.in_progress_at else place.host.limits.body_bytes
        async with place.planning:
            plan = await self._patiently(lambda: make_plan(place.files, batch, longest))
        self._results = results = await self._patiently(lambda: self._inherit(len(plan.order)))
        progress.model, progress.total = plan.model, len(plan.order)
        progress.in_progress_at = progress.in_progress_at or int(now())
        if not (results.stopped or self.entry.must_stop):
            self._sender = Sender(place.host, place.room, place.files, batch, plan, results)
            await self._send(self._sender, results)
        progress.finalizing_at = progress.finalizing_at or int(now())
        await self._patiently(self._look)
        status = results.stopped or (None if self.entry.cancelling_at is None else "cancelled")
        ending: Ending = status or ("expired" if results.missing else "completed")
        if results.missing:
            await self._patiently(lambda: self._mark_not_run(results, ending))
        return ending

    async def _inherit(self, total: int) -> Results:
        results = Results(self._place.files.objects, self._batch, self.entry.turn, total)
        await results.inherit()
        return results

    async def _send(self, sender: Sender, results: Results) -> None:
        def may_send() -> bool:
            is_ours = monotonic() < self._sure_until
            return is_ours and results.unsaved_bytes < _MOST_UNSAVED and self._place.host.is_open

        sending = asyncio.create_task(sender.run(may_send))
        saving = asyncio.create_task(self._keep_saving(results))
        try:
            while not (sending.done() or saving.done() or self.entry.must_stop):
                await asyncio.wait([sending], timeout=_TICK)
        finally:
            await _stop(sending, saving)

    async def _keep_saving(self, results: Results) -> None:
        began = monotonic()
        while True:
            pause = min(_SAVE_AFTER_SHARE * (monotonic() - began), _SAVE_AFTER_SECONDS)
            due = monotonic() + max(pause, self._takeover / BEATS / 2)
            while monotonic() < due and results.unsaved_bytes < PART_BYTES:
                await asyncio.sleep(_TICK)
            await self._patiently(results.save)

    async def _mark_not_run(self, results: Results, why: Ending) -> None:
        index = 0
        async for line in lines_of(self._place.files, self._batch, inf):
            if not results.has[index]:
                results.add_not_run(
                    index, read_request(line.data, self._batch.endpoint).custom_id, why
                )
            if results.unsaved_bytes >= PART_BYTES:
                await self._patiently(results.save)
            index += 1

    async def _beat(self) -> None:
        """Ends when another replica has taken the batch over."""
        while True:
            await asyncio.sleep(self._takeover / BEATS)
            if self._is_closing:
                continue
            began = monotonic()
            with suppress(StoreError):
                # First, so that a cancel is seen even on a full disk.
                await self._look()
                if self._is_lost and not self._is_closing:
                    return
                await self._report()
                self._sure_until = began + self._takeover

    async def _look(self) -> None:
        entry = await self._place.queue.entry(self._batch.id)
        self._is_lost = entry is None or entry.turn > self.entry.turn
        if entry:
            self.entry.cancelling_at = entry.cancelling_at

    async def _report(self) -> None:
        self._note_progress()
        if not (self._is_lost or self._is_closing):
            await self._place.queue.report(self._batch.id, self.entry.turn, self._progress)

    def _note_progress(self) -> None:
        progress = self._progress
        if results := self._results:
            progress.completed, progress.failed = results.counts["output"], results.counts["error"]
            progress.usage = results.usage
        progress.held_by = self._sender.held_by if self._sender else None

    async def _give_up(self) -> None:
        with suppress(StoreError):
            if self._results and not (self._is_lost or self._is_closing):
                await self._results.save()
            self._progress.given_up = True
            await self._report()

    async def _patiently(self, step: Callable[[], Awaitable[Result]]) -> Result:
        """Waits out a store that is full or away."""
        while True:
            with suppress(StoreError):
                return await step()
            await asyncio.sleep(self._takeover / BEATS)


async def _stop(*tasks: asyncio.Task[None]) -> None:
    """Raises what one of them has raised."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for error in [task.exception() for task in tasks if not task.cancelled()]:
        if error:
            raise error

"""The batches that have not ended, and whose turn it is to run each. One listing shows it all.

A replica takes a batch by creating the next turn's object, and rewrites that while it lives. This
only saves work: two that both run a batch still give it one set of results (see `results.py`).
"""

from dataclasses import dataclass, field
from itertools import groupby

import msgspec

from gateway.batches.objects import Objects
from gateway.batches.records import Batch, Progress, now


@dataclass(slots=True)
class Entry:
    batch: Batch
    turn: int = 0
    progress: Progress = field(default_factory=Progress)
    cancelling_at: int | None = None

    @property
    def must_stop(self) -> bool:
        return self.cancelling_at is not None or now() >= self.batch.expires_at

    @property
    def status(self) -> str:
        if self.cancelling_at is not None:
            return "cancelling"
        if self.progress.finalizing_at:
            return "finalizing"
        return "in_progress" if self.progress.in_progress_at else "validating"


class Queue:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    async def entries(self, folder: str = "queue") -> list[Entry]:
        objects, entries = self._objects, []
        for _, group in groupby(await objects.under(folder), lambda each: each.path.split("/")[1]):
            named = {each.name: each for each in group}
            if "batch" not in named or not (
                found := await objects.records([named["batch"]], Batch)
            ):
                continue
            entry = Entry(found[0], max((int(n) for n in named if n.isdecimal()), default=0))
            if entry.turn:
                reports = await objects.records([named[str(entry.turn)]], Progress)
                entry.progress = next(iter(reports), entry.progress)
            if "cancel" in named:
                entry.cancelling_at = min(await objects.records([named["cancel"]], int), default=0)
            entries.append(entry)
        return entries

    async def entry(self, batch_id: str) -> Entry | None:
        return next(iter(await self.entries(f"queue/{batch_id}")), None)

    async def add(self, batch: Batch) -> None:
        await self._objects.create(f"queue/{batch.id}/batch", batch)

    async def cancel(self, batch_id: str) -> None:
        await self._objects.create(f"queue/{batch_id}/cancel", int(now()))

    async def take(self, batch_id: str, turn: int, progress: Progress) -> bool:
        return await self._objects.create(f"queue/{batch_id}/{turn}", progress)

    async def report(self, batch_id: str, turn: int, progress: Progress) -> None:
        progress.beat += 1
        await self._objects.write(f"queue/{batch_id}/{turn}", msgspec.json.encode(progress))

    async def remove(self, batch_id: str) -> None:
        # First, or a crash could leave it looking as if it had had no turn.
        await self._objects.delete(f"queue/{batch_id}/batch")
        await self._objects.clear(f"queue/{batch_id}")

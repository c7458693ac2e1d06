"""Tenants' batches, as any replica can create, find and cancel them."""

import asyncio
from contextlib import suppress

from gateway.batches.files import Files, over_limit
from gateway.batches.objects import Objects, StoreError
from gateway.batches.queue import Entry, Queue
from gateway.batches.records import BATCH_ID, Batch, End, place
from gateway.errors import Refusal

MOST_UNFINISHED, MOST_BATCHES = 100, 10_000

# A batch, and how it ended once it has.
Standing = tuple[Entry, End | None]


class Registry:
    def __init__(self, objects: Objects, queue: Queue, files: Files) -> None:
        self._objects, self._queue, self._files = objects, queue, files

    async def add(self, batch: Batch) -> None:
        """It joins the queue before it has a record, so one that a client can see will be run."""
        tenant, record = batch.tenant, place(batch.tenant, "batches", batch.id)
        await self._files.require_room(tenant)
        if len(await self._ids(tenant)) >= MOST_BATCHES:
            raise over_limit(f"A tenant may have {MOST_BATCHES} batches, until the oldest expire.")
        try:
            await self._queue.add(batch)
            entries = await self._queue.entries()
            if sum(entry.batch.tenant == tenant for entry in entries) > MOST_UNFINISHED:
                raise over_limit(
                    f"A tenant may have {MOST_UNFINISHED} batches that have not ended."
                )
            await self._files.find(tenant, batch.input.id)
            await self._objects.create(record, batch)
        except Refusal:
            with suppress(StoreError):
                await self._objects.delete(record)
                await self._queue.remove(batch.id)
            raise

    async def is_accepted(self, batch: Batch) -> bool:
        return await self._objects.read(place(batch.tenant, "batches", batch.id)) is not None

    async def find(self, tenant: str, batch_id: str) -> Standing:
        if BATCH_ID.fullmatch(batch_id) and (found := await self._standing(tenant, batch_id)):
            return found
        raise Refusal(404, "No batch with that id is stored.", "not_found")

    async def page(self, tenant: str, after: str | None, most: int) -> tuple[list[Standing], bool]:
        """The newest first, and whether there are more."""
        ids = [each for each in reversed(await self._ids(tenant)) if not after or each < after]
        found = await asyncio.gather(*(self._standing(tenant, each) for each in ids[:most]))
        return [each for each in found if each], len(ids) > most

    async def cancel(self, tenant: str, batch_id: str) -> Standing:
        _, end = await self.find(tenant, batch_id)
        if not (end := end or await self.end_of(tenant, batch_id)):
            await self._queue.cancel(batch_id)
        elif end.status != "cancelled":
            raise Refusal(409, f"Cannot cancel a batch that is {end.status}.", "batch_has_ended")
        return await self.find(tenant, batch_id)

    async def end_of(self, tenant: str, batch_id: str) -> End | None:
        return await self._objects.record(place(tenant, "ends", batch_id), End)

    async def propose_end(self, batch: Batch, end: End) -> bool:
        return await self._objects.create(place(batch.tenant, "ends", batch.id), end)

    async def close(self, batch: Batch, end: End) -> None:
        """Whoever finds an end on a batch that is still in the queue does this."""
        for file in end.files.values():
            await self._files.publish(file)
        await self._queue.remove(batch.id)
        await self._files.drop_unused(place(batch.tenant), batch.input.id)

    async def _ids(self, tenant: str) -> list[str]:
        return [each.name for each in await self._objects.under(place(tenant, "batches"))]

    async def _standing(self, tenant: str, batch_id: str) -> Standing | None:
        """Its end is shown only once it has left the queue, by when its files can be read."""
        if not (batch := await self._objects.record(place(tenant, "batches", batch_id), Batch)):
            return None
        if entry := await self._queue.entry(batch_id):
            return entry, None
        end = await self.end_of(tenant, batch_id)
        return (Entry(batch, 0, end.progress, end.cancelling_at), end) if end else None

"""Tenants' files. A file exists once its record does, which is written after its content."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress

from gateway.batches.objects import Objects, StoreError
from gateway.batches.queue import Queue
from gateway.batches.records import FILE_ID, File, new_id, now, part_path, place
from gateway.config.batches import BatchSettings
from gateway.errors import Refusal

# Every part of an upload but its last has this size.
PART_BYTES = 2 * 2**20
MOST_FILES = 10_000
# Each holds a part in memory. A tenant's further uploads and downloads wait.
TRANSFERS_AT_ONCE = 8


class ContentLost(Exception):
    """A part of a file is no longer in the store."""


class Files:
    def __init__(self, objects: Objects, queue: Queue, settings: BatchSettings) -> None:
        self.objects, self._queue, self.settings = objects, queue, settings
        self.transfers: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(TRANSFERS_AT_ONCE)
        )

    async def find(self, tenant: str, file_id: str) -> File:
        file = await self._record(tenant, file_id) if FILE_ID.fullmatch(file_id) else None
        if file is None or file.expires_at <= now():
            raise Refusal(404, "No file with that id is stored.", "not_found")
        return file

    async def all_of(self, tenant: str) -> list[File]:
        """By id, which is the order in which uploads began and batches were created."""
        files = await self.objects.records(await self.objects.under(place(tenant, "files")), File)
        moment = now()
        return [file for file in files if file.expires_at > moment]

    async def require_room(self, tenant: str, size: int = 0, count: int = 0) -> int:
        """Returns the bytes that are left of its quota."""
        files = {file.id: file for file in await self.all_of(tenant)}
        # An input that has been deleted is kept until its batch ends.
        batches = [entry.batch for entry in await self._queue.entries()]
        files |= {batch.input.id: batch.input for batch in batches if batch.tenant == tenant}
        left = self.settings.quota_bytes - sum(file.bytes for file in files.values())
        if size > left:
            raise self.over_quota()
        if len(files) + count > MOST_FILES:
            raise over_limit(f"A tenant may store {MOST_FILES} files. Delete some.")
        return left

    def over_quota(self) -> Refusal:
        return over_limit(
            f"A tenant's files may take {self.settings.quota_bytes} bytes. Delete some."
        )

    async def content(self, file: File) -> AsyncGenerator[bytes, None]:
        for turn, count in sorted(file.parts.items()):
            for number in range(count):
                data = await self.objects.read(part_path(file.tenant, file.id, turn, number))
                if data is None:
                    raise ContentLost
                yield data if file.purpose == "batch" else data.partition(b"\n")[2]

    async def publish(self, file: File) -> None:
        await self.objects.create(place(file.tenant, "files", file.id), file)

    async def delete(self, tenant: str, file_id: str) -> None:
        """It writes nothing, so it works on a full disk."""
        await self.objects.delete(place(tenant, "files", file_id))
        await self.drop_unused(place(tenant), file_id)

    async def drop_unused(self, home: str, file_id: str) -> None:
        """Removes content that has no record, unless a batch still reads or writes it.

        A new batch joins the queue and then looks for its input's record, and one that ends writes
        its files' records and then leaves. So the record is looked for on both sides of the queue.
        """
        record = f"{home}/files/{file_id}"
        if (
            await self.objects.read(record) is None
            and not any(entry.batch.uses(file_id) for entry in await self._queue.entries())
            and await self.objects.read(record) is None
        ):
            await self.objects.clear(f"{home}/data/{file_id}")

    async def _record(self, tenant: str, file_id: str) -> File | None:
        return await self.objects.record(place(tenant, "files", file_id), File)


class Upload:
    """A file on its way in. Unless it is finished, it has to be abandoned."""

    def __init__(self, files: Files, tenant: str, room: int) -> None:
        self._files, self._tenant, self._room = files, tenant, room
        self._id, self._unwritten = new_id("file-"), bytearray()
        self._size = self._parts = 0

    async def add(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._files.settings.file_bytes:
            raise too_large(self._files.settings)
        if self._size > self._room:
            raise self._files.over_quota()
        self._unwritten += data
        while len(self._unwritten) >= PART_BYTES:
            await self._write_part()

    async def finish(self, filename: str, keep: int) -> File:
        if not self._size:
            raise Refusal(400, "The file is empty.", "invalid_request", "file")
        if self._unwritten:
            await self._write_part()
        times = (moment := int(now())), moment + keep
        file = File(self._id, self._tenant, filename, "batch", self._size, *times, {0: self._parts})
        await self._files.publish(file)
        # Others may have come meanwhile, on any replica.
        await self._files.require_room(self._tenant)
        return file

    async def abandon(self) -> None:
        with suppress(StoreError):  # A sweep will find it.
            await self._files.delete(self._tenant, self._id)

    async def _write_part(self) -> None:
        part, self._unwritten = self._unwritten, self._unwritten[PART_BYTES:]
        del part[PART_BYTES:]
        await self._files.objects.write(part_path(self._tenant, self._id, 0, self._parts), part)
        self._parts += 1


def too_large(settings: BatchSettings) -> Refusal:
    message = f"The file is over the limit of {settings.file_bytes} bytes."
    return Refusal(413, message, "request_too_large", "file")


def over_limit(message: str) -> Refusal:
    return Refusal(429, message, "insufficient_quota", headers={"x-should-retry": "false"})

"""Removes what has expired, and what crashes have left. Any replica may, at any time."""

from gateway.batches.files import Files
from gateway.batches.queue import Queue
from gateway.batches.records import End, File, now
from gateway.batches.registry import Registry

# What has no record yet, and has not been written to for this long, never will have.
GRACE = 3600.0


async def sweep(files: Files, queue: Queue, registry: Registry) -> None:
    objects, long_ago = files.objects, now() - GRACE
    await objects.drop_unfinished(long_ago)
    for entry in await queue.entries():
        if entry.batch.created_at < long_ago and not await registry.is_accepted(entry.batch):
            await queue.remove(entry.batch.id)
    for batch_id in await objects.folders("queue"):
        left = await objects.under(f"queue/{batch_id}")
        if left and all(each.name != "batch" and each.modified < long_ago for each in left):
            await objects.clear(f"queue/{batch_id}")
    for tenant in await objects.folders("tenants"):
        await _sweep_tenant(files, queue, f"tenants/{tenant}", long_ago)


async def _sweep_tenant(files: Files, queue: Queue, home: str, long_ago: float) -> None:
    objects, kept = files.objects, set()
    for file in await objects.records(await objects.under(f"{home}/files"), File):
        if file.expires_at <= now():
            await files.delete(file.tenant, file.id)
        else:
            kept.add(file.id)
    for file_id in set(await objects.folders(f"{home}/data")) - kept:
        parts = await objects.under(f"{home}/data/{file_id}")
        if parts and all(part.modified < long_ago for part in parts):
            await files.drop_unused(home, file_id)
    for each in await objects.under(f"{home}/ends"):
        for end in await objects.records([each], End):
            if end.at + files.settings.keep <= now() and not await queue.entry(each.name):
                await objects.delete(f"{home}/batches/{each.name}")
                await objects.delete(each.path)

"""A folder or an S3 bucket, as objects that are written whole or not at all.

Every call runs in a thread, so a slow disk holds up no stream.
"""

import asyncio
import logging
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from errno import EDQUOT, EFBIG, ENOSPC
from functools import cached_property
from math import inf
from pathlib import Path
from secrets import token_hex
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import msgspec
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from gateway.errors import Refusal

Result = TypeVar("Result")

# Everything is under this, so it is the format's version, and no one else's files are touched.
ROOT = "taichi-v1"
_THREADS = 16
_MOST_CACHED = 20_000
_BETWEEN_WARNINGS = 60.0

log = logging.getLogger(__name__)


class StoreError(Refusal):
    """It names no path and no host. The log has the cause."""


class Listed(NamedTuple):
    path: str
    # It changes when the object does.
    tag: str
    modified: float

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Objects:
    def __init__(self, url: str) -> None:
        self._url = url
        self._threads = ThreadPoolExecutor(_THREADS, "batches")
        self._cache: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self.failed_at = self._warned_at = -inf
        self._refuses_a_second = False

    @cached_property
    def _store(self) -> S3Store | LocalStore:
        return S3Store.from_url(
            f"{self._url}/{ROOT}",
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
        )

    async def read(self, path: str) -> bytes | None:
        return await self._call(lambda: bytes(self._store.get(path).bytes()), missing_is_none=True)

    async def read_ranges(self, path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes] | None:
        def read() -> list[bytes]:
            starts, ends = zip(*ranges, strict=True)
            return [*map(bytes, self._store.get_ranges(path, starts=starts, ends=ends, coalesce=1))]

        return await self._call(read, missing_is_none=True)

    async def read_start(self, path: str, most: int) -> bytes | None:
        return await self._call(
            lambda: bytes(self._store.get_range(path, start=0, end=most)), missing_is_none=True
        )

    async def record(self, path: str, kind: type[Result]) -> Result | None:
        """One that has been damaged counts as missing, so that it spoils no other."""
        data = await self.read(path)
        try:
            return None if data is None else msgspec.json.decode(data, type=kind)
        except ValueError:
            self._warn(f"{path} is damaged")
            return None

    async def records(self, listed: Sequence[Listed], kind: type[Result]) -> list[Result]:
        """Only those that have changed are read again."""
        cache, found = self._cache, []
        for start in range(0, len(listed), 4 * _THREADS):
            keys = [each[:2] for each in listed[start : start + 4 * _THREADS]]
            known = {key: cache.pop(key) for key in keys if key in cache}
            new = [key for key in keys if key not in known]
            read = await asyncio.gather(*(self.record(path, kind) for path, _ in new))
            known.update(zip(new, read, strict=True))
            found += [known[key] for key in keys if known[key] is not None]
            cache.update({key: record for key, record in known.items() if record is not None})
            while len(cache) > _MOST_CACHED:
                cache.popitem(last=False)
            await asyncio.sleep(0)
        return found

    async def under(self, folder: str) -> list[Listed]:
        """At any depth, and in the order of their paths."""

        def list_all() -> list[Listed]:
            return sorted(
                Listed(each["path"], each["e_tag"] or "", each["last_modified"].timestamp())
                for chunk in self._store.list(folder)
                for each in chunk
            )

        return await self._call(list_all) or []

    async def folders(self, folder: str) -> list[str]:
        found = await self._call(lambda: self._store.list_with_delimiter(folder)["common_prefixes"])
        return [path.rpartition("/")[2] for path in found or ()]

    async def write(self, path: str, data: bytes | bytearray) -> None:
        await self._call(lambda: self._put(path, data, may_replace=True))

    async def create(self, path: str, record: object) -> bool:
        """Of all that try one path, on any replica, at most one is told that it has succeeded."""
        if not self._refuses_a_second:
            await self._create("probe", b"")
            if await self._create("probe", b""):
                raise self._failure("its server ignores If-None-Match, so it cannot be shared")
            self._refuses_a_second = True
        return await self._create(path, msgspec.json.encode(record))

    async def delete(self, path: str) -> None:
        await self._call(lambda: self._store.delete(path), missing_is_none=True)

    async def clear(self, folder: str) -> None:
        if paths := [each.path for each in await self.under(folder)]:
            await self._call(lambda: self._store.delete(paths))

    async def drop_unfinished(self, before: float) -> None:
        """What a write that was killed has left. S3 keeps none."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _create(self, path: str, data: bytes) -> bool:
        def create() -> bool:
            with suppress(AlreadyExistsError, FileExistsError):
                self._put(path, data, may_replace=False)
                return True
            return False

        return bool(await self._call(create))

    def _put(self, path: str, data: bytes | bytearray, may_replace: bool) -> None:
        mode: Any = "overwrite" if may_replace else "create"
        self._store.put(path, data, mode=mode, use_multipart=False)

    async def _call(
        self, work: Callable[[], Result], missing_is_none: bool = False
    ) -> Result | None:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except (OSError, BaseError) as error:
            if missing_is_none and isinstance(error, FileNotFoundError):
                return None
            is_full = isinstance(error, OSError) and error.errno in (ENOSPC, EDQUOT, EFBIG)
            raise self._failure(str(error).partition("\n")[0], is_full) from None

    def _failure(self, cause: str, is_full: bool = False) -> StoreError:
        self.failed_at = monotonic()
        self._warn(cause)
        if is_full:
            return StoreError(507, "The gateway's batch store is full.", "batch_store_full")
        message = "The gateway's batch store cannot be used now."
        return StoreError(503, message, "batch_store_failed", retry_after=2)

    def _warn(self, cause: str) -> None:
        if monotonic() - self._warned_at > _BETWEEN_WARNINGS:
            self._warned_at = monotonic()
            log.error("The batch store has failed: %.500s", cause)


class Folder(Objects):
    """It writes by itself, since obstore does not wait for the disk, and a power cut could then
    leave an empty object.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.root = Path(folder, ROOT)

    def prepare(self) -> None:
        self.root.mkdir(0o700, parents=True, exist_ok=True)

    @cached_property
    def _store(self) -> LocalStore:
        self.prepare()
        return LocalStore(self.root)

    async def clear(self, folder: str) -> None:
        await self._call(lambda: shutil.rmtree(self.root / folder), missing_is_none=True)

    async def drop_unfinished(self, before: float) -> None:
        for each in await self.under("unfinished"):
            if each.modified < before:
                await self.delete(each.path)

    def _put(self, path: str, data: bytes | bytearray, may_replace: bool) -> None:
        draft, target = self.root / "unfinished" / token_hex(16), self.root / path
        self._make(draft.parent)
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            self._make(target.parent)
            (os.replace if may_replace else os.link)(draft, target)
            _sync(target.parent)
        finally:
            draft.unlink(missing_ok=True)

    def _make(self, folder: Path) -> None:
        if folder == self.root:
            self.prepare()
        elif not folder.is_dir():
            self._make(folder.parent)
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_objects(store: str) -> Objects:
    """It makes no call to the store."""
    return Objects(store) if store.startswith("s3://") else Folder(store)

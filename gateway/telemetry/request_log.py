"""One JSON line for each request, written by a thread so that a slow disk slows no stream."""

import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec

from gateway.errors import UsageError
from gateway.telemetry.record import AdminRecord, RequestRecord

MAX_WAITING_LINES = 50_000


class RequestLog:
    def __init__(self, path: Path | None, on_dropped: Callable[[], None]) -> None:
        self._on_dropped = on_dropped
        # A record is written to the last file that came before it. `None` closes that file.
        self._items: queue.SimpleQueue[RequestRecord | AdminRecord | BinaryIO | None] = (
            queue.SimpleQueue()
        )
        self._thread: threading.Thread | None = None
        self.reopen(path)

    def reopen(self, path: Path | None) -> None:
        """Also after the file has been rotated."""
        file, self._path = open_log(path) if path else None, path
        if file and not self._thread:
            self._thread = threading.Thread(target=self._write_all, args=(file,), daemon=True)
            self._thread.start()
        elif file:
            self._items.put(file)

    def add(self, record: RequestRecord | AdminRecord) -> None:
        if self._path and self._items.qsize() < MAX_WAITING_LINES:
            self._items.put(record)
        elif self._path:
            self._on_dropped()

    def close(self) -> None:
        if self._thread:
            self._items.put(None)
            self._thread.join(timeout=2)

    def _write_all(self, file: BinaryIO) -> None:
        while (item := self._items.get()) is not None:
            if isinstance(item, RequestRecord | AdminRecord):
                try:
                    # One write, so that workers' lines cannot mix.
                    file.write(msgspec.json.encode(item) + b"\n")
                except OSError:
                    self._on_dropped()
            else:
                file.close()
                file = item
        file.close()


def open_log(path: Path) -> BinaryIO:
    try:
        # A pipe with no reader must be an error here, not a hang.
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o640)
    except OSError as error:
        raise UsageError(f"request_log: cannot write {path}: {error.strerror}") from None
    os.set_blocking(descriptor, True)
    return os.fdopen(descriptor, "ab", buffering=0)

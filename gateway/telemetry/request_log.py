"""One JSON line for each request, written by a thread so that a slow disk slows no stream."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from gateway.errors import UsageError
from gateway.telemetry.record import RequestRecord

MAX_WAITING_LINES = 50_000


class RequestLog:
    def __init__(self, path: Path, on_dropped: Callable[[], None]) -> None:
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise UsageError(f"request_log: cannot write {path}: {error.strerror}") from None
        self._on_dropped = on_dropped
        self._records: queue.SimpleQueue[RequestRecord | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()

    def add(self, record: RequestRecord) -> None:
        if self._records.qsize() < MAX_WAITING_LINES:
            self._records.put(record)
        else:
            self._on_dropped()

    def close(self) -> None:
        self._records.put(None)
        self._thread.join(timeout=2)

    def _write_all(self) -> None:
        with self._file:
            while (record := self._records.get()) is not None:
                try:
                    self._file.write(msgspec.json.encode(record) + b"\n")
                except OSError:
                    self._on_dropped()

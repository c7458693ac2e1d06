"""The process's own log, written by a thread so that a full pipe stops no stream."""

import atexit
import logging
import queue
import threading

_MOST_WAITING = 10_000
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), 127)}


class _Background(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, daemon=True)
        self._thread.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MOST_WAITING:
            # A backend's words, such as a model's name, must not be able to start a new line.
            record.msg, record.args = record.getMessage().translate(_ESCAPES), None
            self._lines.put(self.format(record))

    def _write_all(self) -> None:
        # Not through sys.stderr, whose lock a blocked write would hold past the process's end.
        with open(2, "wb", buffering=0, closefd=False) as stream:
            while (line := self._lines.get()) is not None:
                try:
                    stream.write(line.encode(errors="replace") + b"\n")
                except OSError:
                    return

    def _finish(self) -> None:
        self._lines.put(None)
        self._thread.join(timeout=1)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_Background()])
    logging.getLogger("gateway").setLevel(logging.INFO)

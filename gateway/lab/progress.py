"""A line on standard error that says how a long run is going."""

import sys
from time import monotonic


class ProgressLine:
    """A terminal's line is redrawn; a log gets a new line now and then."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._interval = 0.2 if self._terminal else 10.0
        self._next = monotonic() + min(self._interval, 2.0)

    @property
    def due(self) -> bool:
        return monotonic() >= self._next

    def show(self, text: str) -> None:
        if self.due:
            self._next = monotonic() + self._interval
            sys.stderr.write(f"\r\x1b[K{text}" if self._terminal else f"{text}\n")
            sys.stderr.flush()

    def clear(self) -> None:
        if self._terminal:
            sys.stderr.write("\r\x1b[K")

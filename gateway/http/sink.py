"""Where an answer goes: a client's socket, or anything else that has these methods."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.types import Send

from gateway.http.wire import Wire


class Reader(Protocol):
    """What a sink tells of whoever reads from it."""

    def client_left(self, was_too_slow: bool) -> None: ...
    def client_lags(self, lagging: bool) -> None: ...


class Sink(Protocol):
    # Each write sets this, and whoever watches for a silence clears it.
    was_written: bool

    def is_gone(self) -> bool: ...
    def begin(self, status: int, headers: dict[str, str], streamed: bool) -> None: ...
    def write(self, data: bytes) -> None: ...
    def write_token(self, data: bytes) -> None:
        """As `write`, for a token in mid-answer. It may be empty."""

    def end(self, data: bytes) -> None: ...
    async def deliver(self, reader: Reader) -> None:
        """Returns once its reader has all of the answer, or has gone."""


class SocketSink:
    """It writes each event as soon as it is whole, unless its client is behind."""

    def __init__(self, wire: Wire, send: Send, most_behind: int) -> None:
        self._wire, self._send, self._most_behind = wire, send, most_behind
        self.is_gone, self.was_written = wire.is_closing, False
        self._on_lag: Callable[[bool], None] | None = None
        # Its status and headers, until they have been sent.
        self._head: tuple[int, dict[str, str]] | None = None
        self._backlog = bytearray()
        # Done when `deliver` has something to send. An `Event` would cost several times as much.
        self._wake: asyncio.Future[None] = wire.loop.create_future()
        # Everything so far has gone to the socket, so the next event may go straight there.
        self._caught_up = self._lagging = self._ended = False

    def begin(self, status: int, headers: dict[str, str], streamed: bool) -> None:
        self._caught_up = streamed and self._wire.begin_stream(self._send, headers)
        self._head = None if self._caught_up else (status, headers)

    def write_token(self, data: bytes) -> None:
        if data and self._caught_up and self._wire.write_lone_chunk(data):
            self.was_written = True
        elif data:  # An empty chunk would end the response.
            self.write(data)

    def write(self, data: bytes) -> None:
        self.was_written = True
        if self._caught_up and self._wire.write_chunk(data):
            return
        self._add(data)
        if len(self._backlog) > self._most_behind and not self._lagging:
            self._set_lagging(True)

    def end(self, data: bytes) -> None:
        self._ended, self._on_lag = True, None
        self._add(data)

    async def deliver(self, reader: Reader) -> None:
        wire, self._on_lag = self._wire, None if self._ended else reader.client_lags
        wire.on_hang_up = lambda: reader.client_left(wire.flow.gave_up)
        try:
            if wire.is_closing():
                reader.client_left(False)
            await self._wake
            if self._head:
                status, named = self._head
                headers = [(name.encode(), value.encode()) for name, value in named.items()]
                await self._send(
                    {"type": "http.response.start", "status": status, "headers": headers}
                )
            while True:
                self._wake = wire.loop.create_future()
                body, more = bytes(self._backlog), not self._ended
                self._backlog.clear()
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
                if not more:
                    return
                if self._lagging:
                    self._set_lagging(False)
                self._caught_up = not self._wake.done()
                await self._wake
        finally:
            wire.on_hang_up = self._on_lag = None

    def _add(self, data: bytes) -> None:
        self._backlog += data
        self._caught_up = False
        if not self._wake.done():
            self._wake.set_result(None)

    def _set_lagging(self, lagging: bool) -> None:
        self._lagging = lagging
        if self._on_lag:
            self._on_lag(lagging)

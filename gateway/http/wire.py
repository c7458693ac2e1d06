"""A client's connection as one request sees it: short cuts past ASGI for the commonest steps."""

import asyncio
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from gateway.http.flow import Flow

# The scope's key for a `Wire`.
WIRE = "taichi.wire"
# More than this goes to the transport at once, which is what notices a slow client.
_MOST_UNSENT = 64 * 1024

_ENDED: Any = SimpleNamespace(
    more_body=False, chunked_encoding=False, response_started=True, send=None
)


class LoopTurn:
    """The wires that were written to in this turn of the loop. They are sent at its end.

    That makes one system call of a response's head and first event, or of its last few. Nothing
    waits for a later event, or for a timer.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._wires: list[Wire] = []

    def add(self, wire: "Wire") -> None:
        if not self._wires:
            self.loop.call_soon(self.end)
        self._wires.append(wire)

    def end(self) -> None:
        wires, self._wires = self._wires, []
        for wire in wires:
            wire.flush()


class Wire:
    """It stands in for the transport of uvicorn's request cycle, so writes keep their order."""

    __slots__ = ("_cycle", "_transport", "_turn", "_unsent", "flow", "loop", "on_hang_up")

    def __init__(self, cycle: Any, turn: LoopTurn) -> None:
        self.on_hang_up: Callable[[], None] | None = None
        self.flow: Flow = cycle.flow
        self._cycle, self._transport = cycle, cycle.transport
        self._turn, self.loop = turn, turn.loop
        self._unsent = b""

    @property
    def has_whole_body(self) -> bool:
        return not self._cycle.more_body

    @property
    def has_answered(self) -> bool:
        return bool(self._cycle.response_started)

    def is_closing(self) -> bool:
        return bool(self._transport.is_closing())

    def begin_stream(self, send: object, headers: Mapping[str, str]) -> bool:
        """Writes the head of a 200, unless `send` is some middleware's or the case is unusual."""
        cycle = self._cycle
        if send != cycle.send or not cycle.keep_alive or cycle.waiting_for_100_continue:
            return False
        cycle.response_started = cycle.chunked_encoding = True
        lines = "\r\n".join(map(": ".join, headers.items())).encode()
        usual = b"".join(map(b"%b: %b\r\n".__mod__, cycle.default_headers))
        self.write(
            b"HTTP/1.1 200 OK\r\n%b%b\r\ntransfer-encoding: chunked\r\n\r\n" % (usual, lines)
        )
        return True

    def write_lone_chunk(self, data: bytes) -> bool:
        """As `write_chunk`, for one that nothing will follow in this turn. It costs less."""
        if self._unsent or self.flow.write_paused or not self._cycle.chunked_encoding:
            return False
        if not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def write_chunk(self, data: bytes) -> bool:
        """Writes a part of the body, or returns False if that must wait. Waking a task for every
        event would cost about half as much again as relaying it.
        """
        if self.flow.write_paused or not self._cycle.chunked_encoding:
            return False
        self.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._turn.add(self)
        self._unsent += data
        if len(self._unsent) > _MOST_UNSENT:
            self.flush()

    def flush(self) -> None:
        data, self._unsent = self._unsent, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self.flow.close()

    def release(self) -> None:
        """So that the request is freed without the garbage collector."""
        self._cycle.transport = self._transport
        self._cycle = _ENDED

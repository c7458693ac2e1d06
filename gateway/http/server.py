"""Runs an ASGI app on uvicorn, with a short cut from a backend's socket to a client's."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from math import inf
from typing import Any, cast

import httptools
import msgspec
import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.errors import Refusal, UsageError
from gateway.http.descriptors import most_connections
from gateway.http.flow import Flow
from gateway.http.patience import Countdown
from gateway.http.wire import WIRE, LoopTurn, Wire

MAX_HEAD_BYTES = 64 * 1024
_HEAD_TOO_LARGE = Refusal(431, f"The headers are over {MAX_HEAD_BYTES} bytes.", "headers_too_large")
_BACKLOG = 4096
# What a request's Upgrade header is renamed to. We switch to no other protocol.
DECLINED_UPGRADE = b"declined-upgrade"
# With no room for a connection: when to try again, and how long one may idle before it gives way.
_ACCEPT_AGAIN, _IDLE_WHEN_FULL = 0.1, 0.5
_BETWEEN_WARNINGS = 60.0

log = logging.getLogger(__name__)


class _Protocol(HttpToolsProtocol):
    """Adds limits on a request's head, and gives each request a `Wire`."""

    # The bytes of a request's head so far, or `None` once the head is whole.
    _head_bytes: int | None = 0
    _head_timer: Countdown | None = None
    # Several only when a client pipelines its requests.
    _wires: Sequence[Wire] = ()
    _active_at = 0.0
    flow: Flow
    head_seconds: float
    turn: LoopTurn

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self._active_at = Flow(transport), self.loop.time()
        self._head_timer = Countdown(self.head_seconds, self._time_out)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)
        self.flow.stop_watching()
        for wire in self._wires:
            if wire.on_hang_up:
                wire.on_hang_up()
            wire.release()
        self._wires = ()

    def data_received(self, data: bytes) -> None:
        """httptools would buffer a header of any size."""
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._active_at = self.loop.time()
        self._parse(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            self._refuse(_HEAD_TOO_LARGE)
        elif not self._head_timer and self._awaits_rest():
            self._head_timer = Countdown(self.head_seconds, self._time_out)

    def _parse(self, data: bytes) -> None:
        """An offer to upgrade stops the parser before the body, so the request is read again."""
        while data:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as stopped:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse(Refusal(405, "The gateway opens no tunnel.", "bad_route"))
                data = self._head_without_upgrade() + data[stopped.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                return self._refuse(
                    Refusal(400, "The request is not valid HTTP.", "invalid_request")
                )

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        for name, value in self.headers:
            lines.append(b"%b: %b" % (DECLINED_UPGRADE if name == b"upgrade" else name, value))
        return b"\r\n".join([*lines, b"", b""])

    def close_if_idle(self, since: float) -> None:
        if not self._wires and self._active_at < since:
            self.flow.close()

    def timeout_keep_alive_handler(self) -> None:
        self.flow.close()

    def _awaits_rest(self) -> bool:
        """Of a head, or of the body of a request that has been refused already."""
        if self._head_bytes is None:
            return bool(self.cycle and self.cycle.response_complete)
        return self._head_bytes > 0

    def _time_out(self) -> None:
        if self._head_bytes:
            self._refuse(Refusal(408, "The request's headers came too slowly.", "request_timeout"))
        self.flow.close()

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _refuse(self, refusal: Refusal) -> None:
        self.turn.end()
        if not self.transport.is_closing():
            body, status = msgspec.json.encode(refusal.body()), HTTPStatus(refusal.status)
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            self.transport.write(head.encode() + body)
            self.flow.close()

    def on_response_complete(self) -> None:
        if self._wires:
            done, *self._wires = self._wires
            done.release()
        self._active_at = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        self.turn.end()
        super().shutdown()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        self._stop_head_timer()
        super().on_message_complete()
        if self.cycle.response_complete:
            # It was refused before its end, whose coming has cancelled uvicorn's own timer.
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        elif not self.pipeline:
            # A large last piece has paused reading, and only a read shows a hang-up.
            self.flow.resume_reading()

    def on_headers_complete(self) -> None:
        # The read that ended the head may have held some of the body too.
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
            if size > MAX_HEAD_BYTES:
                self._refuse(_HEAD_TOO_LARGE)
                raise ValueError("the head is too large")  # It stops the parser.
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        super().on_headers_complete()
        self.cycle.transport = wire = Wire(self.cycle, self.turn)  # type: ignore[assignment]
        cast(dict[str, Any], self.scope)[WIRE] = wire
        self._wires = [*self._wires, wire]


def run(main: Coroutine[Any, Any, None]) -> None:
    uvloop.run(main)


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, reuse_port=shared
        )
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot listen on {host}:{port}: {reason}") from None
    # Accepted sockets inherit this. Without it, a small event can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        app: ASGIApp,
        idle_seconds: float,
        head_seconds: float = 30.0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._listeners: list[socket.socket] = []
        self._opening, self._warned_at = 0, -inf
        self.reconfigure(idle_seconds, head_seconds, tls)

    def reconfigure(
        self, idle_seconds: float, head_seconds: float, tls: ssl.SSLContext | None
    ) -> None:
        """For the connections that are accepted from now on."""
        self.config.timeout_keep_alive = cast(int, idle_seconds)
        self._head_seconds, self._tls = head_seconds, tls

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvloop accepts one connection in each turn of the loop, so under load new clients would
        wait where our clock cannot see them. This accepts all that are waiting.
        """
        await super().startup([])
        self._turn = LoopTurn()
        self._listeners = sockets or []
        for listener in self._listeners:
            listener.setblocking(False)
            self._watch(listener)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.stop_listening()
        await super().shutdown()

    def stop_listening(self) -> None:
        while self._listeners:
            asyncio.get_running_loop().remove_reader(self._listeners[-1].fileno())
            self._listeners.pop().close()

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        room = most_connections() - len(self.server_state.connections) - self._opening
        if room <= 0:
            return self._make_room(listener, "the limit on open files allows no more")
        for _ in range(min(room, _BACKLOG)):
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                return self._make_room(listener, str(error.strerror))
            self._opening += 1
            task: asyncio.Task[Any] = loop.create_task(self._open(connection))
            self.server_state.tasks.add(task)
            task.add_done_callback(self._opened)

    def _make_room(self, listener: socket.socket, why: str) -> None:
        """Newcomers wait in the listener's backlog meanwhile. Trying again at once would spin."""
        loop = asyncio.get_running_loop()
        loop.remove_reader(listener.fileno())
        loop.call_later(_ACCEPT_AGAIN, self._watch, listener)
        now = loop.time()
        for connection in list(self.server_state.connections):
            cast(_Protocol, connection).close_if_idle(now - _IDLE_WHEN_FULL)
        if now - self._warned_at > _BETWEEN_WARNINGS:
            self._warned_at = now
            log.warning("New connections wait, and idle ones are closed: %s (see ulimit -n)", why)

    def _opened(self, task: asyncio.Task[Any]) -> None:
        self._opening -= 1
        self.server_state.tasks.discard(task)

    async def _open(self, connection: socket.socket) -> None:
        protocol = _Protocol(self.config, self.server_state, {})
        protocol.head_seconds, protocol.turn = self._head_seconds, self._turn
        patience = self._head_seconds if self._tls else None
        with suppress(OSError):  # A client that fails the TLS handshake.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol, connection, ssl=self._tls, ssl_handshake_timeout=patience
            )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve_until_signal` decides what a signal means.

    async def serve_until_signal(
        self, listener: socket.socket, finish: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """The first SIGTERM or SIGINT waits for `finish`, still listening. A second does not."""
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
        async with self.serving(listener) as serving:
            await _first_of(asyncio.shield(serving), signalled.wait())
            signalled.clear()
            if finish:
                await _first_of(finish(), signalled.wait())

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[asyncio.Task[None]]:
        # A full collection would otherwise pause every stream for a good part of a second.
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)
        task = asyncio.create_task(self.serve([listener]))
        try:
            yield task
        finally:
            self.should_exit = True
            await task


async def _first_of(*waits: Awaitable[Any]) -> None:
    futures = [asyncio.ensure_future(wait) for wait in waits]
    _, pending = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    for future in pending:
        future.cancel()
    await asyncio.gather(*pending, return_exceptions=True)

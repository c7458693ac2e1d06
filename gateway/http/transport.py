"""A small HTTP/1.1 client that hands bytes to a callback the moment that they arrive.

httpx's own transport costs about three times as much for each event, and its pool scans every
connection on each request. Legs call this directly; other calls reach it through httpx.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import StrEnum
from time import monotonic, time
from typing import Any, Protocol, cast
from urllib.parse import urlsplit

import httptools

from gateway.config.settings import Tls
from gateway.config.tls import client_context
from gateway.http.patience import patience
from gateway.http.resources import is_own_lack

# vLLM closes a connection that has been idle for 5 s.
IDLE_LIMIT = 4.0
MAX_HEAD_BYTES = 64 * 1024
MAX_RETRY_AFTER = 3600.0
_JSON = "content-type: application/json\r\n"


class Break(StrEnum):
    UNREACHABLE = "unreachable"  # the request cannot have reached the server
    NO_RESOURCES = "no_resources"  # we could not connect, for a lack of our own
    LOST = "lost"
    BAD_DATA = "bad_data"


class Receiver(Protocol):
    def head_came(self, status: int, content_type: bytes) -> None: ...
    def body_came(self, data: bytes) -> None: ...
    def ended(self) -> None: ...
    def broke(self, how: Break) -> None: ...

    def lone_chunk_came(self, data: bytes) -> None:
        """A part of the body that was all of its read, so that nothing follows it at once."""
        self.body_came(data)


class Pool:
    """Connections to one server. Taking and returning one costs the same however many there are."""

    def __init__(
        self,
        url: str,
        key: str | None = None,
        connect_timeout: float = 5.0,
        headers: Mapping[str, str] | None = None,
        tls: Tls | None = None,
        tls_name: str | None = None,
    ) -> None:
        # Why the last connection that failed did so, and whether for a lack of our own.
        self.last_error, self.lacks_resources = "", False
        # What its last connection reached.
        self.address: tuple[str, int] | None = None
        parts = urlsplit(url)
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if parts.scheme == "https" else 80)
        self._tls = client_context(tls or Tls()) if parts.scheme == "https" else None
        self._tls_name = (tls_name or self._host) if self._tls else None
        self._root = parts.path
        self._headers = f"host: {parts.netloc}\r\n"
        self._headers += f"authorization: Bearer {key}\r\n" if key else ""
        self._headers += _lines(headers)
        self._connect_timeout = connect_timeout
        self._idle: deque[_Connection] = deque()
        self._closed = False

    def request(
        self,
        method: str,
        path: str,
        body: bytes,
        receiver: Receiver,
        headers: Mapping[str, str] | None = None,
        resend: bool = True,
    ) -> "Exchange":
        """With `resend`, a kept connection that closes without a word is replaced, once.

        The body is JSON unless `headers`, whose names are in lower case, give a `content-type`.
        """
        default = "" if headers and "content-type" in headers else _JSON
        head = (
            f"{method} {self._root}{path} HTTP/1.1\r\n{self._headers}{default}{_lines(headers)}"
            f"content-length: {len(body)}\r\n\r\n"
        )
        exchange = Exchange(self, head.encode("ascii") + body, receiver)
        self._close_expired()
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                exchange.send_on(connection, resend)
                return exchange
        exchange.connect(Break.UNREACHABLE)
        return exchange

    async def open(self) -> "_Connection":
        async with patience(self._connect_timeout):
            _, connection = await asyncio.get_running_loop().create_connection(
                _Connection, self._host, self._port, ssl=self._tls, server_hostname=self._tls_name
            )
        if peer := connection.transport.get_extra_info("peername"):
            self.address = peer[0], peer[1]
        return connection

    def keep(self, connection: "_Connection") -> None:
        if self._closed:
            connection.close()
        else:
            connection.idle_since = monotonic()
            self._idle.append(connection)

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()

    def _close_expired(self) -> None:
        oldest = monotonic() - IDLE_LIMIT
        while self._idle and self._idle[0].idle_since < oldest:
            self._idle.popleft().close()


def _lines(headers: Mapping[str, str] | None) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]) if headers else ""


def _reason(error: Exception) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS: {getattr(error, 'verify_message', None) or error.reason}"
    return getattr(error, "strerror", None) or str(error) or "no answer in time"


def _seconds_until(retry_after: bytes) -> float | None:
    """The header is a number of seconds, or a date."""
    text = retry_after.decode("latin-1").strip()
    try:
        is_number = text[:1].isdecimal()
        seconds = float(text) if is_number else parsedate_to_datetime(text).timestamp() - time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0.0), MAX_RETRY_AFTER)


class Exchange:
    """One request and its response. The receiver hears nothing after `close` or `let_go`."""

    def __init__(self, pool: Pool, message: bytes, receiver: Receiver) -> None:
        self.receiver: Receiver | None = receiver
        # The response's Retry-After in seconds, once its head has come.
        self.retry_after: float | None = None
        # The header in which vLLM says how to read embeddings that come as bytes.
        self.metadata = b""
        self._pool, self._message = pool, message
        self._connection: _Connection | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._letting_go: asyncio.TimerHandle | None = None

    def close(self) -> None:
        """Closing the connection is what makes vLLM abort the request."""
        self.receiver = None
        if self._connecting:
            self._connecting.cancel()
        if connection := self._detach():
            connection.close()

    def let_go(self) -> None:
        """The response is all but over: keeps the connection if its last bytes come soon."""
        self.receiver = None
        if self._connection:
            self.pause(False)
            self._letting_go = asyncio.get_running_loop().call_later(1.0, self.close)

    def pause(self, paused: bool) -> None:
        if self._connection and self._connection.is_open:
            transport = self._connection.transport
            transport.pause_reading() if paused else transport.resume_reading()

    def connect(self, on_failure: Break) -> None:
        self._connecting = asyncio.create_task(self._connect(on_failure))

    async def _connect(self, on_failure: Break) -> None:
        try:
            connection = await self._pool.open()
        except (OSError, TimeoutError, UnicodeError) as error:
            self._connecting, self._pool.last_error = None, _reason(error)
            self._pool.lacks_resources = is_own_lack(error)
            self.broke(Break.NO_RESOURCES if self._pool.lacks_resources else on_failure)
        else:
            self._connecting = None
            self.send_on(connection, resend=False)

    def send_on(self, connection: "_Connection", resend: bool) -> None:
        if not connection.is_open:
            return self.broke(Break.LOST)
        self._connection = connection
        connection.begin(self, self._message)
        if not resend:
            self._message = b""

    def answered(self) -> None:
        self._message = b""

    def ended(self, reusable: bool) -> None:
        self.pause(False)
        if connection := self._detach():
            self._pool.keep(connection) if reusable else connection.close()
        receiver, self.receiver = self.receiver, None
        if receiver:
            receiver.ended()

    def broke(self, how: Break) -> None:
        if connection := self._detach():
            connection.close()
        if self.receiver and how is Break.LOST and connection and self._message:
            # The server may have died of this request, so a failure to reconnect is still LOST.
            return self.connect(Break.LOST)
        receiver, self.receiver = self.receiver, None
        if receiver:
            receiver.broke(how)

    def _detach(self) -> "_Connection | None":
        connection, self._connection = self._connection, None
        if connection:
            connection.exchange = None
        if self._letting_go:
            self._letting_go.cancel()
        return connection


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.exchange: Exchange | None = None
        self.idle_since = 0.0
        self.is_open = False
        self._parser: Any = httptools.HttpResponseParser(cast(Any, self))
        self._content_type = b""
        self._in_body = self._framed = self._between_chunks = False
        self._head_bytes = 0

    def begin(self, exchange: Exchange, message: bytes) -> None:
        self.exchange = exchange
        self._content_type, self._head_bytes = b"", 0
        self._in_body = self._framed = self._between_chunks = False
        self.transport.write(message)

    def close(self) -> None:
        self.is_open = False
        self.transport.abort()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True

    def data_received(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:
            return self.close()
        if self._between_chunks and (receiver := exchange.receiver):
            # One whole chunk leaves the parser as it found it, so the parser need not see it.
            size, _, rest = data.partition(b"\r\n")
            if (chunk := rest[:-2]) and size == b"%x" % len(chunk) and rest[-2:] == b"\r\n":
                return receiver.lone_chunk_came(chunk)
        self._ends_a_chunk = False
        if not self._in_body:
            exchange.answered()
            if self._head_bytes > MAX_HEAD_BYTES:
                return exchange.broke(Break.BAD_DATA)
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.close()
            exchange.broke(Break.BAD_DATA)
            if isinstance(error, httptools.HttpParserCallbackError):
                raise  # Our own bug, which the loop should log.
        self._between_chunks = self._ends_a_chunk and data.endswith(b"\r\n")

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open, self._parser = False, None
        if self.exchange and self._in_body and not self._framed and exc is None:
            self.exchange.ended(reusable=False)
        elif self.exchange:
            self.exchange.broke(Break.LOST)

    # httptools' callbacks

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._content_type = value.lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == b"retry-after" and self.exchange:
            self.exchange.retry_after = _seconds_until(value)
        elif name == b"metadata" and self.exchange:
            self.exchange.metadata = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        self._in_body = status >= 200
        if self._in_body and self.exchange and self.exchange.receiver:
            self.exchange.receiver.head_came(status, self._content_type)

    def on_chunk_header(self) -> None:
        self._ends_a_chunk = False

    def on_chunk_complete(self) -> None:
        self._ends_a_chunk = True

    def on_body(self, data: bytes) -> None:
        if self.exchange and self.exchange.receiver:
            self.exchange.receiver.body_came(data)

    def on_message_complete(self) -> None:
        if self.exchange and self._in_body:
            self.exchange.ended(self._parser.should_keep_alive())

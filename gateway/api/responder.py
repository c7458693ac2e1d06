"""Carries one answer to its client, each event as soon as it is whole."""

import asyncio
from collections.abc import Callable
from time import monotonic

import msgspec
from starlette.types import Scope, Send

from gateway.api.outages import Outages
from gateway.api.replies import refusal_headers, with_wait_in_body
from gateway.config import Settings
from gateway.errors import Refusal
from gateway.http.wire import WIRE, Wire
from gateway.prompts.body import Route
from gateway.relay.forms import form_of

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Responder:
    """The status line waits for the first token, so that an early failure has its true status."""

    def __init__(
        self, scope: Scope, send: Send, settings: Settings, outages: Outages, request_id: str
    ) -> None:
        self.streamed = False
        self.model = ""
        self.error_code = self.error_message = ""
        # Its client has at some time been too slow for its answer.
        self.has_lagged = False
        # Those of an answer that is sent in one piece.
        self.whole_status, self.whole_type = 200, "application/json"
        self.form = form_of(scope["path"])
        self.extra_headers: dict[str, str] = {}
        self._is_anthropics = scope["path"].startswith(Route.MESSAGES)
        self.server_timing: Callable[[], str] | None = None
        self.on_lag: Callable[[bool], None] | None = None
        self._send, self._outages, self._request_id = send, outages, request_id
        self._wire: Wire = scope[WIRE]
        self._keep_alive, self._limit = (
            settings.timeouts.keep_alive,
            settings.limits.reader_buffer_bytes,
        )
        self._status, self._headers = 0, dict[str, str]()
        self._backlog = bytearray()
        # Done when `run` has something to send. An `Event` would cost several times as much.
        self._wake: asyncio.Future[None] = self._wire.loop.create_future()
        # Everything so far has gone to the socket, so the next event may go straight there.
        self._caught_up = False
        self._lagging = self._ended = self._wrote = self._has_sent_head = False
        self._quiet_since = monotonic()

    def write_token(self, event: bytes) -> None:
        """As `write`, for a token in mid-answer."""
        if event and self._caught_up and self._wire.write_lone_chunk(event):
            self._wrote = True
        else:
            self.write(event)

    def write(self, events: bytes) -> None:
        if not events:
            return  # An empty chunk would end the response.
        self._wrote = True
        if not self._status:
            self._begin(200, _STREAM_HEADERS)
            self._caught_up = self._has_sent_head = self._wire.begin_stream(
                self._send, self._headers
            )
        if self._caught_up and self._wire.write_chunk(events):
            return
        self._caught_up = False
        self._backlog += events
        self._wake_up()
        if len(self._backlog) > self._limit and not self._lagging:
            self._set_lagging(True)

    def keep_alive(self, now: float) -> None:
        if self._wrote:
            self._wrote, self._quiet_since = False, now
        elif self.streamed and now - self._quiet_since >= self._keep_alive:
            self.write(self.form.keep_alive())

    def end(self, body: bytes | None, refusal: Refusal | None) -> None:
        headers = {"content-type": "application/json" if refusal else self.whole_type}
        if refusal:
            self.error_code, self.error_message = str(refusal.code or ""), refusal.message
            refusal = self._outages.with_wait(refusal, self.model, monotonic())
            body = msgspec.json.encode(self.form.error_body(refusal))
            headers |= refusal_headers(refusal)
            if self.streamed and not self._status and self.form.refuses_in_stream(refusal):
                self._begin(200, _STREAM_HEADERS)
        if self._status:
            self._backlog += self.form.error_event(with_wait_in_body(refusal)) if refusal else b""
        else:
            self._backlog += body or b""
            headers["content-length"] = str(len(self._backlog))
            self._begin(refusal.status if refusal else self.whole_status, headers)
        self._ended, self._caught_up = True, False
        self.on_lag = self.server_timing = None
        self._wake_up()

    async def run(self) -> None:
        await self._wake
        if not self._has_sent_head:
            headers = [(name.encode(), value.encode()) for name, value in self._headers.items()]
            await self._send(
                {"type": "http.response.start", "status": self._status, "headers": headers}
            )
        while True:
            self._wake = self._wire.loop.create_future()
            body, more = bytes(self._backlog), not self._ended
            self._backlog.clear()
            await self._send({"type": "http.response.body", "body": body, "more_body": more})
            if not more:
                return
            if self._lagging:
                self._set_lagging(False)
            self._caught_up = not self._wake.done()
            await self._wake

    def _wake_up(self) -> None:
        if not self._wake.done():
            self._wake.set_result(None)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._status = status
        self._headers = self.extra_headers | headers | {"x-request-id": self._request_id}
        if self._is_anthropics:
            self._headers["request-id"] = self._request_id
        if self.server_timing:
            self._headers["server-timing"] = self.server_timing()

    def _set_lagging(self, lagging: bool) -> None:
        self._lagging, self.has_lagged = lagging, True
        if self.on_lag:
            self.on_lag(lagging)

"""Gives one answer its status, its headers and its API's errors, on the way to its sink."""

from collections.abc import Callable
from time import monotonic

import msgspec

from gateway.api.outages import Outages
from gateway.api.replies import refusal_headers, with_wait_in_body
from gateway.apis.form import Form
from gateway.errors import Refusal
from gateway.http.sink import Sink

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Responder:
    """The status line waits for the first token, so that an early failure has its true status."""

    def __init__(
        self, sink: Sink, form: Form, keep_alive: float, outages: Outages, request_id: str
    ) -> None:
        self.form, self.streamed = form, False
        self.model = self.error_code = self.error_message = ""
        # Those of an answer that is sent in one piece.
        self.whole_status, self.whole_type = 200, "application/json"
        self.headers = dict.fromkeys(form.id_headers, request_id)
        self.server_timing: Callable[[], str] | None = None
        self.write_token: Callable[[bytes], None] = sink.write_token
        self._sink, self._keep_alive, self._outages = sink, keep_alive, outages
        self._has_begun, self._quiet_since = False, monotonic()

    def write(self, events: bytes) -> None:
        if events:
            if not self._has_begun:
                self._begin(200, _STREAM_HEADERS)
            self._sink.write(events)

    def keep_alive(self, now: float) -> None:
        if self._sink.was_written:
            self._sink.was_written, self._quiet_since = False, now
        elif self.streamed and now - self._quiet_since >= self._keep_alive:
            self.write(self.form.keep_alive())

    def end(self, body: bytes | None, refusal: Refusal | None) -> None:
        status, headers = self.whole_status, {"content-type": self.whole_type}
        if refusal:
            self.error_code, self.error_message = str(refusal.code or ""), refusal.message
            refusal = self._outages.with_wait(refusal, self.model, monotonic())
            status, body = refusal.status, msgspec.json.encode(self.form.error_body(refusal))
            headers = {"content-type": "application/json"} | refusal_headers(refusal)
            if self.streamed and not self._has_begun and self.form.refuses_in_stream(refusal):
                self._begin(200, _STREAM_HEADERS)
        if self._has_begun:
            body = self.form.error_event(with_wait_in_body(refusal)) if refusal else b""
        else:
            self._begin(status, headers | {"content-length": str(len(body or b""))})
        self._sink.end(body or b"")

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self._has_begun, timing, self.server_timing = True, self.server_timing, None
        if timing:
            self.headers["server-timing"] = timing()
        self._sink.begin(status, self.headers | headers, headers is _STREAM_HEADERS)

"""Turns one leg's bytes into the life cycle's events."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from gateway.apis.fields import read_json
from gateway.backends.faults import MALFORMED, Fault, judge_error
from gateway.errors import Refusal
from gateway.http.sse import DONE, SseParser
from gateway.http.transport import Break
from gateway.relay.answer import Shortcut
from gateway.relay.events import ChunkCame, Event, LegEnded, LegFailed, WholeCame

# Inside a string its quotes would be escaped.
_PROMPT_IDS, _LONG_EVENT = b'"prompt_token_ids":[', 2048
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")

_decode = msgspec.json.Decoder(dict[str, Any]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class LegReader:
    # Where a token goes that takes the shortcut: to the ledger with its time, and to the client,
    # either at once or together with the others of its read.
    count_token: Callable[[float], None]
    write_token: Callable[[bytes], None]
    write: Callable[[bytes], None]

    def __init__(self, feed: Callable[[Event], None], streamed: bool, limit: int) -> None:
        self.closed, self.status, self.content_type = False, 0, b""
        self.shortcut: Shortcut | None = None
        self._feed, self._streamed, self._limit = feed, streamed, limit
        self._events: SseParser | None = None
        self._whole = bytearray()

    def head_came(self, status: int, content_type: bytes) -> None:
        self.status, self.content_type = status, content_type
        if status == 200 and self._streamed and not content_type.startswith(b"application/json"):
            self._events = SseParser(self._limit)

    def offer(self, shortcut: Shortcut | None) -> None:
        self.shortcut = shortcut if self._events and self._events.between_events else None

    def lone_chunk_came(self, data: bytes) -> None:
        if (take := self.shortcut) is None or (token := take(data)) is None:
            return self._parse(data)
        self.count_token(monotonic())
        self.write_token(token)

    def body_came(self, data: bytes) -> None:
        if (take := self.shortcut) is None or (token := take(data)) is None:
            return self._parse(data)
        self.count_token(monotonic())
        self.write(token)

    def _parse(self, data: bytes) -> None:
        if (events := self._events) is None:
            return self._collect(data)
        self.shortcut = None
        try:
            parsed = events.feed(data)
        except MALFORMED:
            return self._fail(Fault.BAD_DATA)
        for event in parsed:
            if not self.closed:
                self._feed(_read_event(event))

    def ended(self) -> None:
        if self._events is not None:
            return self._fail(Fault.LOST)
        try:
            error = self.status != 200 or _decode_fields(self._whole).get("error")
        except MALFORMED:
            return self._fail(Fault.BAD_DATA)
        if error is True or (error and bytes(error) != b"null"):
            self._fail_as_told()
        elif self._streamed:
            self._fail(Fault.BAD_DATA)
        elif not self.closed:
            self._feed(WholeCame(bytes(self._whole)))

    def broke(self, how: Break) -> None:
        self._fail(Fault(how))

    def _collect(self, data: bytes) -> None:
        self._whole += data
        if len(self._whole) > self._limit:
            self._fail(Fault.BAD_DATA)

    def _fail_as_told(self) -> None:
        status = None if self.status == 200 else self.status
        try:
            self._fail(judge_error(status, read_json(bytes(self._whole))))
        except MALFORMED:
            self._fail(judge_error(status, {}))

    def _fail(self, cause: Fault | Refusal) -> None:
        if not self.closed:
            self._feed(LegFailed(cause))


def _read_event(event: bytes) -> Event:
    if event == DONE:
        return LegEnded()
    try:
        if (chunk := _decode_chunk(event)).get("error"):
            return LegFailed(judge_error(None, chunk))
    except MALFORMED:
        return LegFailed(Fault.BAD_DATA)
    return ChunkCame(chunk, event)


def _decode_chunk(event: bytes) -> dict[str, Any]:
    """A long prompt's token ids stay as the JSON that came."""
    start = event.find(_PROMPT_IDS, 0, _LONG_EVENT) if len(event) > _LONG_EVENT else -1
    if start < 0:
        return _decode(event)
    start += len(_PROMPT_IDS) - 1
    end = event.index(b"]", start) + 1
    chunk = _decode(event[:start] + b"true" + event[end:])
    holder = chunk if chunk.get("prompt_token_ids") is True else chunk["choices"][0]
    holder["prompt_token_ids"] = msgspec.Raw(memoryview(event)[start:end])
    return chunk


class RawReader(LegReader):
    """For a route that passes through. It cuts a stream only at the ends of events, so that an
    error event can still follow.
    """

    def _parse(self, data: bytes) -> None:
        self._collect(data)
        if self.status == 200 and self.content_type.startswith(b"text/event-stream"):
            found = [(self._whole.rfind(end, -len(data) - 3), len(end)) for end in _EVENT_ENDS]
            size = max([at + length for at, length in found if at >= 0], default=0)
            if size and not self.closed:
                self._feed(ChunkCame({}, bytes(self._whole[:size])))
                del self._whole[:size]

    def ended(self) -> None:
        if not 200 <= self.status < 300:
            self._fail_as_told()
        elif not self.closed:
            self._feed(WholeCame(bytes(self._whole)))

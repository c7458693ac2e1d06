"""Turns one leg's bytes into its trip's events."""

from collections.abc import Callable
from typing import Any

import msgspec

from gateway.backends.sse import DONE, SseParser
from gateway.backends.transport import Break
from gateway.errors import Refusal
from gateway.relay.faults import MALFORMED, Fault, judge_error
from gateway.relay.trip import Trip

_decode = msgspec.json.Decoder(dict[str, Any]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class LegReader:
    def __init__(self, trip: Trip, streamed: bool, limit: int) -> None:
        self.closed = False
        self._trip, self._streamed, self._limit = trip, streamed, limit
        self._status = 0
        self._events: SseParser | None = None
        self._whole = bytearray()

    def head_came(self, status: int, content_type: bytes) -> None:
        self._status = status
        if status == 200 and self._streamed and not content_type.startswith(b"application/json"):
            self._events = SseParser(self._limit)

    def lane(self) -> Callable[[bytes], bool] | None:
        ready = self._events and self._events.between_events and not self.closed
        return self._trip.lane() if ready else None

    def body_came(self, data: bytes) -> None:
        if self._events is None:
            self._whole += data
            if len(self._whole) > self._limit:
                self._fail(Fault.BAD_DATA)
            return
        if (lane := self.lane()) and lane(data):
            return
        try:
            for event in self._events.feed(data):
                if self.closed:
                    return
                if event == DONE:
                    self._trip.leg_ended()
                elif (chunk := _decode(event)).get("error"):
                    self._trip.leg_failed(judge_error(None, chunk))
                else:
                    self._trip.chunk_came(chunk, event)
        except MALFORMED:
            self._fail(Fault.BAD_DATA)

    def ended(self) -> None:
        if self.closed or self._events is not None:
            return self._fail(Fault.LOST)
        data = bytes(self._whole)
        try:
            error = _decode_fields(data).get("error")
            if self._status != 200 or (error and bytes(error) != b"null"):
                status = None if self._status == 200 else self._status
                self._trip.leg_failed(judge_error(status, _decode(data)))
            elif self._streamed:
                self._fail(Fault.BAD_DATA)
            else:
                self._trip.whole_answer_came(data)
        except MALFORMED:
            self._fail(Fault.BAD_DATA if self._status == 200 else judge_error(self._status, {}))

    def broke(self, how: Break) -> None:
        self._fail(Fault(how))

    def _fail(self, fault: Fault | Refusal) -> None:
        if not self.closed:
            self._trip.leg_failed(fault)

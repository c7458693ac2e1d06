"""Turns one leg's bytes into the journey's events."""

from typing import Any

import msgspec

from gateway.backends.sse import DONE, SseParser
from gateway.backends.transport import Break
from gateway.relay.faults import MALFORMED, Fault, judge_error
from gateway.relay.journey import Journey

_decode = msgspec.json.Decoder(dict[str, Any]).decode


class LegReader:
    def __init__(self, journey: Journey, streamed: bool, limit: int) -> None:
        self.closed = False
        self._journey, self._streamed, self._limit = journey, streamed, limit
        self._status = 0
        self._events: SseParser | None = None
        self._whole = bytearray()

    def head_came(self, status: int, content_type: bytes) -> None:
        self._status = status
        if status == 200 and self._streamed and not content_type.startswith(b"application/json"):
            self._events = SseParser(self._limit)

    def body_came(self, data: bytes) -> None:
        if self._events is None:
            self._whole += data
            if len(self._whole) > self._limit:
                self._fail(Fault.BAD_DATA)
            return
        if self._events.between_events and not self.closed and self._journey.took_plain_event(data):
            return
        try:
            for event in self._events.feed(data):
                if self.closed:
                    return
                if event == DONE:
                    self._journey.leg_ended()
                elif (chunk := _decode(event)).get("error"):
                    self._journey.leg_failed(judge_error(None, chunk))
                else:
                    self._journey.chunk_came(chunk)
        except MALFORMED:
            self._fail(Fault.BAD_DATA)

    def ended(self) -> None:
        if self.closed or self._events is not None:
            return self._fail(Fault.LOST)
        try:
            body = _decode(self._whole)
        except MALFORMED:
            body = {}
        if self._status != 200 or body.get("error"):
            self._journey.leg_failed(
                judge_error(None if self._status == 200 else self._status, body)
            )
        elif self._streamed or not isinstance(body.get("choices"), list):
            self._fail(Fault.BAD_DATA)
        else:
            try:
                self._journey.whole_answer_came(body)
            except MALFORMED:
                self._fail(Fault.BAD_DATA)

    def broke(self, how: Break) -> None:
        self._fail(Fault(how))

    def _fail(self, fault: Fault) -> None:
        if not self.closed:
            self._journey.leg_failed(fault)

"""A stored response, read again: without the token ids that we asked for, and with its true end."""

import msgspec

from gateway.apis.responses import endings
from gateway.backends.legs import Asking, Json, Leg
from gateway.relay.forwarded.raw import RawAnswer
from gateway.state.responses import Stored

_LAST_EVENTS = (b"event: response.completed\n", b"event: response.incomplete\n")
_CUT_SHORT = {"code": "server_error", "message": "The backend aborted this response."}


class StoredAnswer(RawAnswer):
    def __init__(self, leg: Leg, stored: Stored, end_tokens: set[int]) -> None:
        super().__init__(leg)
        self._stored, self._end_tokens = stored, end_tokens

    def take(self, chunk: Json, data: bytes) -> Asking[None] | None:
        """`data` is some whole events."""
        starts = [data.find(name) for name in _LAST_EVENTS]
        return self._take_last(data, max(starts)) if max(starts) >= 0 else super().take(chunk, data)

    def take_whole(self, data: bytes) -> Asking[None] | None:
        if self.commit.is_sent or b'"output_messages"' not in data:
            return super().take_whole(data)
        return self._take_response(msgspec.json.decode(data))

    def _take_last(self, data: bytes, start: int) -> Asking[None]:
        event = msgspec.json.decode(data[start:].partition(b"data:")[2])
        yield from self._correct(event["response"])
        event["type"] = "response.failed" if event["response"].get("error") else event["type"]
        last = b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
        super().take({}, data[:start] + last)

    def _take_response(self, response: Json) -> Asking[None]:
        yield from self._correct(response)
        super().take_whole(msgspec.json.encode(response))

    def _correct(self, response: Json) -> Asking[None]:
        stored, aborted, end_tokens = self._stored, self._stored.aborted, self._end_tokens
        # Any other was judged as it ended.
        if stored.background and (check := endings.check(response, end_tokens, lambda _: None)):
            aborted = not (yield from check)
        if aborted:
            response |= {"status": "failed", "error": _CUT_SHORT}
        if stored.hides_ids:
            endings.hide_ids(response)

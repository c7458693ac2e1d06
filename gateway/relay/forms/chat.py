"""Chat, completions and embeddings, whose form the others refine."""

import re
from typing import Any, NamedTuple

import msgspec

from gateway.errors import Refusal
from gateway.relay.faults import FAILED_FINISHES, Fault, judge_error
from gateway.relay.stitched.chunks import CHAT_TEXT

Json = dict[str, Any]

_EVENT_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)

_encode = msgspec.json.Encoder().encode


class Reading(NamedTuple):
    is_token: bool = False
    # Nothing more will be generated; and nothing more will be sent.
    finishes: bool = False
    is_last: bool = False
    failed: bool = False


class Form:
    """There is one for each request."""

    # Its events are not the backend's.
    translates = False
    # For a classic hand-off: the field that limits an answer, how an answer says that it was
    # reached, and the parts of its usage that only the prefiller can know.
    limit_field = "max_tokens"
    at_limit = "stop_reason", "max_tokens"
    prompt_usage: tuple[str, ...] = ()

    def read(self, event: Json) -> Reading:
        choices, finishes = event.get("choices") or (), self.finish_reasons(event)
        deltas = [choice.get("delta") or choice for choice in choices]
        is_token = any(d.get(kind) for d in deltas for kind in ("text", "tool_calls", *CHAT_TEXT))
        return Reading(is_token, bool(finishes), False, any(f in FAILED_FINISHES for f in finishes))

    def finish_reasons(self, event: Json) -> list[str]:
        return [c["finish_reason"] for c in event.get("choices") or () if c.get("finish_reason")]

    def shown_id(self, backends_id: str | None) -> str | None:
        return backends_id

    def cause(self, event: Json) -> Fault | Refusal:
        """Of an event that `read` says has failed."""
        holder = self.holder(event)
        told = holder.get("error") or event.get("type") == "error"
        return judge_error(None, holder) if told else Fault.ABORTED

    def holder(self, event: Json) -> Json:
        """The part of an event that has the answer's id and usage."""
        return event

    def counts(self, usage: Json) -> tuple[int | None, int | None, int | None]:
        """Input, output and cached tokens."""
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return usage.get("prompt_tokens"), usage.get("completion_tokens"), cached

    def frame(self, event: Json, data: bytes) -> bytes:
        return b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ")

    def write(self, chunk: Json) -> bytes:
        return b"data: %b\n\n" % _encode(chunk)

    def plain_token(self, kind: str) -> tuple[bytes, bytes] | None:
        """What goes before and after the text of the next token in that field: nothing if the
        backend's own event will do, and `None` if one event will not.
        """
        return b"", b""

    def closing(self) -> bytes:
        return b"data: [DONE]\n\n"

    def whole(self, body: Json) -> Json:
        return body

    def keep_alive(self) -> bytes:
        # One line and no blank one after it: OpenAI's own clients fail on other forms of it.
        return b": keep-alive\n"

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        """Whether a client that asked for a stream acts on this only if it comes as an event."""
        return False

    def error_body(self, refusal: Refusal) -> Json:
        return refusal.body()

    def error_event(self, refusal: Refusal) -> bytes:
        event = self.error_body(refusal)
        return self.frame(event, _encode(event))


class NamedEvents(Form):
    def closing(self) -> bytes:
        return b""

    def frame(self, event: Json, data: bytes) -> bytes:
        if not _EVENT_NAME.fullmatch(event["type"]):
            raise ValueError("not an event's name")
        return b"event: %b\n%b" % (event["type"].encode(), super().frame(event, data))

"""What the events of an API's answers mean, and how they and its errors are written."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from gateway.backends.faults import FAILED_FINISHES, Fault, judge_error, token_count
from gateway.backends.legs import Asking, Json
from gateway.errors import Refusal

if TYPE_CHECKING:
    from gateway.apis.body import Body

CHAT_TEXT = ("reasoning_content", "reasoning", "content")
_EVENT_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)

_encode = msgspec.json.Encoder().encode


class Reading(NamedTuple):
    is_token: bool = False
    # Nothing more will be generated; and nothing more will be sent.
    finishes: bool = False
    is_last: bool = False
    failed: bool = False
    # Only the next event shows whether what it says is true.
    is_in_doubt: bool = False


class PlainToken(NamedTuple):
    """How the next token's text, as JSON, becomes an event. Empty if the backend's own will do."""

    before: bytes = b""
    after: bytes = b""
    # In place of those, for a form that numbers its events or keeps their text.
    write: Callable[[bytes], bytes] | None = None


class Form:
    """There is one for each request. This is chat's, which the others refine."""

    # Its events are not the backend's.
    translates = False
    # Its first event has the prompt's usage.
    opens_with_usage = False
    # The response headers that have the request's id.
    id_headers: tuple[str, ...] = ("x-request-id",)
    # The parts of its usage that only the prefiller can know, and the one that has cached tokens.
    prompt_usage: tuple[str, ...] = ()
    prompt_details = "prompt_tokens_details"
    # Its backend may keep the answer; and it may go on with it after the call has ended.
    is_stored = is_background = False

    def take_request(self, body: "Body", model: str, is_vllm: bool) -> None:
        """It may refuse it."""

    def leg_fields(self) -> Json:
        """What a forwarded leg asks for beyond what its client did."""
        return {}

    def check_ending(self, event: Json, end_tokens: set[int]) -> Asking[bool] | None:
        """Takes a last event or a whole answer. If that may be an abort, finds out that it is not.

        `end_tokens` are those that are known to end its backend's answers.
        """
        return None

    def read(self, event: Json) -> Reading:
        choices, finishes = event.get("choices") or (), self.finish_reasons(event)
        deltas = [choice.get("delta") or choice for choice in choices]
        is_token = any(d.get(kind) for d in deltas for kind in ("text", "tool_calls", *CHAT_TEXT))
        return Reading(is_token, bool(finishes), False, any(f in FAILED_FINISHES for f in finishes))

    def is_running(self, answer: Json) -> bool:
        """Of one that was begun in the background."""
        return False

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

    def counts(self, usage: Json) -> list[int | None]:
        """Input, output and cached tokens. It raises if one is not a count."""
        return [None if count is None else token_count(count) for count in self._counts(usage)]

    def _counts(self, usage: Json) -> tuple[object, object, object]:
        cached = (usage.get(self.prompt_details) or {}).get("cached_tokens")
        return usage.get("prompt_tokens"), usage.get("completion_tokens"), cached

    def limit_cached(self, usage: Json, most: int | None) -> bool:
        """What our own slices or pull computed was no cache hit. Returns whether it was changed."""
        details = most is not None and usage.get(self.prompt_details)
        if not details or (ours := details["cached_tokens"] - most) <= 0:
            return False
        details["cached_tokens"] = most
        if details.get("created_cache_tokens") is not None:
            details["created_cache_tokens"] += ours
        return True

    def write(self, event: Json, data: bytes = b"") -> bytes:
        """`data` is the event as it came, if it has not been changed."""
        return b"data: %b\n\n" % (data.replace(b"\n", b"\ndata: ") if data else _encode(event))

    def plain_token(self, kind: str) -> PlainToken | None:
        """For a token in that field. `None` if one event will not do."""
        return PlainToken()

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
        return self.write(self.error_body(refusal))


class NamedEvents(Form):
    def closing(self) -> bytes:
        return b""

    def write(self, event: Json, data: bytes = b"") -> bytes:
        if not _EVENT_NAME.fullmatch(event["type"]):
            raise ValueError("not an event's name")
        return b"event: %b\n%b" % (event["type"].encode(), super().write(event, data))

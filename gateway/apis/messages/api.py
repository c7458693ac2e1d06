"""Its fields and errors, and the events of a message that is forwarded."""

from gateway.apis.base import Api
from gateway.apis.body import Body
from gateway.apis.form import NamedEvents, Reading
from gateway.backends.legs import Json
from gateway.errors import Refusal

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class MessageForm(NamedEvents):
    id_headers = ("x-request-id", "request-id")
    prompt_usage = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")

    def __init__(self) -> None:
        self._stopped = False

    def read(self, event: Json) -> Reading:
        kind = event.get("type")
        if kind in ("message_delta", "message"):
            self._stopped = bool((event.get("delta") or event).get("stop_reason"))
        ends = kind in ("message_stop", "message")
        # An engine's abort has no stop reason of Anthropic's to become.
        failed = kind == "error" or ((ends or kind == "message_delta") and not self._stopped)
        return Reading(kind == "content_block_delta", ends, ends, failed)

    def finish_reasons(self, event: Json) -> list[str]:
        reason = (event.get("delta") or event).get("stop_reason")
        return [{"max_tokens": "length"}.get(reason, reason)] if reason else []

    def holder(self, event: Json) -> Json:
        return event.get("message") or event

    def _counts(self, usage: Json) -> tuple[object, object, object]:
        parts = [usage.get(name) or 0 for name in self.prompt_usage]
        return sum(parts) or None, usage.get("output_tokens"), usage.get("cache_read_input_tokens")

    def error_body(self, refusal: Refusal) -> Json:
        fallback = "invalid_request_error" if refusal.status < 500 else "api_error"
        kind = _ANTHROPIC_ERRORS.get(refusal.status, fallback)
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}


class MessagesApi(Api):
    has_turns = True
    form = MessageForm

    def check(self, body: Body) -> None:
        body.require_messages()


MESSAGES = MessagesApi("/v1/messages")
COUNT_TOKENS = f"{MESSAGES.path}/count_tokens"

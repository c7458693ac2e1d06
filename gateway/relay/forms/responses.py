"""OpenAI's /v1/responses."""

from time import time
from uuid import uuid4

import msgspec

from gateway.errors import CONTEXT_OVERFLOW, Refusal
from gateway.relay.forms.chat import Json, NamedEvents, Reading

_FINISH_REASONS = {"completed": "stop", "incomplete": "length"}


class Responses(NamedEvents):
    limit_field = "max_output_tokens"
    at_limit = "status", "incomplete"
    prompt_usage = ("input_tokens_details",)

    def __init__(self) -> None:
        # Set if the response is not stored, so that its id may be one of ours: its model's name.
        self.may_begin: str | None = None
        # The events that the client has had, and the last state of the response among them.
        self._events = 0
        self._response: Json = {}
        self._has_our_id = False

    def read(self, event: Json) -> Reading:
        kind, status = event.get("type", ""), self.holder(event).get("status")
        ends = kind in ("response.completed", "response.incomplete")
        # On gpt-oss vLLM reports an engine's abort as cancelled. For other models, see `endings`.
        failed = kind in ("error", "response.failed") or (
            status == "cancelled" and (ends or not kind)
        )
        return Reading(kind.endswith(".delta"), ends, ends, failed)

    def frame(self, event: Json, data: bytes) -> bytes:
        """Events are numbered here, since some are ours."""
        if self._has_our_id and event["type"] == "response.created":
            return b""
        if response := event.get("response"):
            if self._has_our_id:
                response["id"], data = self._response["id"], b""
            self._response = response
        if not data or event.get("sequence_number") != self._events:
            data = msgspec.json.encode(event | {"sequence_number": self._events})
        self._events += 1
        return super().frame(event, data)

    def write(self, chunk: Json) -> bytes:
        return self.frame(chunk, b"")

    def keep_alive(self) -> bytes:
        """A comment starts Codex's idle timer, and only an event resets it."""
        if self.may_begin is None:
            return super().keep_alive()
        if self._response:
            return self.write({"type": "response.in_progress", "response": self._response})
        response = _new_response() | {"model": self.may_begin, "status": "in_progress"}
        created = self.write({"type": "response.created", "response": response})
        self._has_our_id = True
        return created

    def finish_reasons(self, event: Json) -> list[str]:
        reason = _FINISH_REASONS.get(str(self.holder(event).get("status")))
        return [reason] if reason else []

    def shown_id(self, backends_id: str | None) -> str | None:
        return self._response["id"] if self._has_our_id else backends_id

    def holder(self, event: Json) -> Json:
        return event.get("response") or event

    def counts(self, usage: Json) -> tuple[int | None, int | None, int | None]:
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        return usage.get("input_tokens"), usage.get("output_tokens"), cached

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        # Codex exits on a 400, but compacts its context on this event.
        return refusal.code == CONTEXT_OVERFLOW

    def error_event(self, refusal: Refusal) -> bytes:
        """Codex reads only the first of these two, and OpenAI's packages raise only on the last."""
        response = _new_response() | self._response | {"status": "failed"}
        response["error"] = {"code": refusal.code or "server_error", "message": refusal.message}
        error = refusal.body()["error"] | {"type": "error"} | refusal.body()
        return self.write({"type": "response.failed", "response": response}) + self.write(error)


def _new_response() -> Json:
    head = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": int(time())}
    return head | {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}

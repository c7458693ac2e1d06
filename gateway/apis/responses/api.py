"""Its fields and errors, and the events of a response that is forwarded."""

from time import time
from typing import ClassVar
from uuid import uuid4

from gateway.apis.base import Api
from gateway.apis.body import Body
from gateway.apis.form import NamedEvents, Reading
from gateway.apis.responses import endings
from gateway.backends.legs import Asking, Json
from gateway.errors import CONTEXT_OVERFLOW, Refusal, bad_request

_FINISH_REASONS = {"completed": "stop", "incomplete": "length"}
# The only tools that vLLM runs itself, and then only if it has a tool server.
_SERVERS_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")


class ResponseForm(NamedEvents):
    prompt_usage = ("input_tokens_details",)
    prompt_details = "input_tokens_details"
    # Its backend calls an aborted response completed, but shows its token ids if it is asked.
    _checks_ending = hides_ids = False
    # Set if the response is not stored, so that its id may be one of ours: its model's name.
    _may_begin: str | None = None

    def __init__(self) -> None:
        # The events that the client has had, and the last state of the response among them.
        self._events = 0
        self._response: Json = {}
        self._has_our_id = False

    def take_request(self, body: Body, model: str, is_vllm: bool) -> None:
        self.is_stored = body.get("store") is not False
        self.is_background = bool(body.get("background"))
        self._may_begin = None if self.is_stored else model
        self._checks_ending, self._given = is_vllm, body.get
        self.hides_ids = is_vllm and not body.get(endings.ASKS_FOR_IDS)
        if is_vllm and self.is_background and (name := body.first_set(endings.OTHER_ENDINGS)):
            why = "such a response could not be told from one that its backend has aborted"
            raise bad_request(f"{name} cannot be used with background: {why}.", name)

    def leg_fields(self) -> Json:
        return {endings.ASKS_FOR_IDS: True} if self._checks_ending else {}

    def check_ending(self, event: Json, end_tokens: set[int]) -> Asking[bool] | None:
        if not self._checks_ending:
            return None
        check = endings.check(response := self.holder(event), end_tokens, self._given)
        if self.hides_ids:
            endings.hide_ids(response)
        return check

    def read(self, event: Json) -> Reading:
        kind, status = event.get("type", ""), self.holder(event).get("status")
        ends = kind in ("response.completed", "response.incomplete")
        # On gpt-oss vLLM reports an engine's abort as cancelled. For other models, see `endings`.
        failed = kind in ("error", "response.failed") or (
            status == "cancelled" and (ends or not kind)
        )
        is_in_doubt = self._checks_ending and kind.endswith(".done")
        return Reading(kind.endswith(".delta"), ends, ends, failed, is_in_doubt)

    def write(self, event: Json, data: bytes = b"") -> bytes:
        """Events are numbered here, since some are ours."""
        if self._has_our_id and event["type"] == "response.created":
            return b""
        if response := event.get("response"):
            if self._has_our_id:
                response["id"], data = self._response["id"], b""
            self._response = response
        if event.get("sequence_number") != self._events:
            event, data = event | {"sequence_number": self._events}, b""
        self._events += 1
        return super().write(event, data)

    def keep_alive(self) -> bytes:
        """A comment starts Codex's idle timer, and only an event resets it."""
        if self._may_begin is None:
            return super().keep_alive()
        if self._response:
            return self.write({"type": "response.in_progress", "response": self._response})
        response = new_response() | {"model": self._may_begin, "status": "in_progress"}
        created = self.write({"type": "response.created", "response": response})
        self._has_our_id = True
        return created

    def is_running(self, answer: Json) -> bool:
        return answer.get("status") in ("queued", "in_progress")

    def finish_reasons(self, event: Json) -> list[str]:
        reason = _FINISH_REASONS.get(str(self.holder(event).get("status")))
        return [reason] if reason else []

    def shown_id(self, backends_id: str | None) -> str | None:
        return self._response["id"] if self._has_our_id else backends_id

    def holder(self, event: Json) -> Json:
        return event.get("response") or event

    def _counts(self, usage: Json) -> tuple[object, object, object]:
        cached = (usage.get(self.prompt_details) or {}).get("cached_tokens")
        return usage.get("input_tokens"), usage.get("output_tokens"), cached

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        # Codex exits on a 400, but compacts its context on this event.
        return refusal.code == CONTEXT_OVERFLOW

    def error_event(self, refusal: Refusal) -> bytes:
        failed, error = failure_events(new_response() | self._response, refusal)
        return self.write(failed) + self.write(error)


def failure_events(response: Json, refusal: Refusal) -> tuple[Json, Json]:
    """Codex reads only the first of these two, and OpenAI's packages raise only on the last."""
    cause = {"code": refusal.code or "server_error", "message": refusal.message}
    failed = response | {"status": "failed", "error": cause}
    error = refusal.body()["error"] | {"type": "error"} | refusal.body()
    return {"type": "response.failed", "response": failed}, error


def new_response() -> Json:
    head = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": int(time())}
    return head | {"output": [], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


class ResponsesApi(Api):
    prompt_field, system_field = "input", "instructions"
    has_turns = True
    limit_fields = ("max_output_tokens",)
    # Codex's. On chat, programs give one key to all the conversations that share a system prompt.
    session_fields = ("prompt_cache_key",)
    previous_field = "previous_response_id"
    id_field, id_prefix = "request_id", "resp_"
    asks_for_prompt_ids: ClassVar[Json] = {endings.ASKS_FOR_IDS: True}
    form = ResponseForm

    def why_pinned(self, body: Body) -> str | None:
        tools = body.get("tools")
        # A tool that the server runs makes several engine requests, with the same parameters.
        if any(
            not isinstance(tool, dict) or str(tool.get("type")).startswith(_SERVERS_TOOLS)
            for tool in (tools if isinstance(tools, list) else ())
        ):
            return "built-in tools"
        bound = body.first_set((self.previous_field, "background", "conversation"))
        return super().why_pinned(body) or bound

    def for_one_token(self, body: Body) -> Json:
        return super().for_one_token(body) | {"store": False, "stream_options": None}

    def prompt_ids_in(self, whole: Json) -> list[int]:
        return list(whole["input_messages"][0]["tokens"])


RESPONSES = ResponsesApi("/v1/responses")

"""A chat's answer in Anthropic's form, as vLLM's own /v1/messages would show it."""

from uuid import uuid4

import msgspec

from gateway.apis.form import PlainToken
from gateway.apis.from_chat import CALL, FromChat, calls_in, texts_in
from gateway.apis.messages.api import MessageForm
from gateway.apis.tool_calls import ToolCall
from gateway.backends.legs import Json
from gateway.errors import Refusal

_encode = msgspec.json.encode
# For each kind of part: its delta's type, and the field that has the text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    CALL: ("input_json_delta", "partial_json"),
}


class MessagesFromChat(FromChat):
    opens_with_usage = True
    _index = -1

    def plain_token(self, kind: str) -> PlainToken | None:
        if self._open != kind:
            return None
        self._add_delta("")
        before, _, after = self._taken().rpartition(b'""')
        return PlainToken(before, after)

    def whole(self, body: Json) -> Json:
        choice = body["choices"][0]
        said = choice["message"]
        calls = [ToolCall.of(call) for call in calls_in(said)]
        stop = _stop(choice, bool(calls), all(call.is_whole for call in calls) and bool(calls))
        was_cut = stop["stop_reason"] != "tool_use"
        blocks = [
            _text_block(kind, text) | ({"signature": uuid4().hex} if kind == "reasoning" else {})
            for kind, text in texts_in(said)
        ]
        blocks += [_tool_use(call, _input(call, was_cut)) for call in calls]
        message = _message(body, blocks or [_text_block("content", "")], _usage(body.get("usage")))
        return message | {name: value for name, value in stop.items() if value}

    def error_body(self, refusal: Refusal) -> Json:
        return MessageForm().error_body(refusal)

    def error_event(self, refusal: Refusal) -> bytes:
        return MessageForm().error_event(refusal)

    def _begin(self, chunk: Json) -> None:
        message = _message(chunk, [], _usage(self._usage) | {"output_tokens": 0})
        self._add("message_start", message=message | {"stop_reason": None, "stop_sequence": None})

    def _open_part(self, call: ToolCall | None) -> None:
        self._index += 1
        block = _tool_use(call, {}) if call else _text_block(self._open, "")
        self._add("content_block_start", content_block=block, index=self._index)

    def _add_delta(self, text: str) -> None:
        kind, field = _DELTAS[self._open]
        self._add("content_block_delta", delta={"type": kind, field: text}, index=self._index)

    def _close_part(self, is_last: bool) -> None:
        if self._open == "reasoning":
            signature = {"type": "signature_delta", "signature": uuid4().hex}
            self._add("content_block_delta", delta=signature, index=self._index)
        self._add("content_block_stop", index=self._index)

    def _end(self) -> None:
        calls = self._calls.all
        delta = _stop(self._ending, bool(calls), bool(calls) and calls[-1].is_whole)
        self._add("message_delta", delta=delta, usage=_usage(self._usage))
        self._add("message_stop")

    def _add(self, kind: str, **fields: object) -> None:
        data = _encode({"type": kind, **fields})
        self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))


def _text_block(kind: str, text: str) -> Json:
    field = _DELTAS[kind][1]
    return {"type": field, field: text}


def _message(chat: Json, blocks: list[Json], usage: Json) -> Json:
    head = {"id": chat.get("id") or f"msg_{uuid4().hex}", "type": "message", "role": "assistant"}
    return head | {"content": blocks, "model": chat.get("model"), "usage": usage}


def _tool_use(call: ToolCall, given: object) -> Json:
    identity = {"id": call.id or f"toolu_{uuid4().hex}", "name": call.name}
    return {"type": "tool_use", **identity, "input": given}


def _input(call: ToolCall, was_cut: bool) -> object:
    """A call that was cut short has none, and the answer's stop reason says so."""
    if call.is_whole or was_cut:
        return call.parsed() or {}
    message = "The model wrote a tool call whose arguments are not a JSON object."
    raise Refusal(502, message, "bad_tool_call")


def _usage(chat: Json | None) -> Json:
    chat = chat or {}
    details = chat.get("prompt_tokens_details") or {}
    given = {
        "cache_creation_input_tokens": details.get("created_cache_tokens"),
        "cache_read_input_tokens": details.get("cached_tokens"),
    }
    cache = {name: count for name, count in given.items() if count is not None}
    fresh = max(chat.get("prompt_tokens", 0) - sum(cache.values()), 0)
    return {"input_tokens": fresh, "output_tokens": chat.get("completion_tokens", 0), **cache}


def _stop(choice: Json, has_call: bool, is_whole_call: bool) -> Json:
    # The second is SGLang's name for it.
    finish, matched = (
        choice.get("finish_reason"),
        choice.get("stop_reason") or choice.get("matched_stop"),
    )
    if finish != "length" and isinstance(matched, str) and not is_whole_call:
        return {"stop_reason": "stop_sequence", "stop_sequence": matched}
    if finish == "stop_sequence" and not is_whole_call:  # TGI, which does not say which.
        return {"stop_reason": "stop_sequence", "stop_sequence": None}
    if finish == "content_filter":
        return {"stop_reason": "refusal", "stop_sequence": None}
    reason = "tool_use" if has_call or finish == "tool_calls" else "end_turn"
    return {"stop_reason": "max_tokens" if finish == "length" else reason, "stop_sequence": None}

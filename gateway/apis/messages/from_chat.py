"""A chat's answer in Anthropic's form, as vLLM's own /v1/messages would show it."""

from typing import Any
from uuid import uuid4

import msgspec

from gateway.apis.form import Form
from gateway.apis.messages.api import MessageForm
from gateway.apis.messages.tool_calls import ToolCall, ToolCalls
from gateway.backends.legs import Json
from gateway.errors import Refusal

_encode = msgspec.json.encode
# For each kind of block: its delta's type, and the field that has the text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessagesFromChat(Form):
    """It reads a chat's chunks, and writes a message's events."""

    translates = opens_with_usage = True

    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._has_begun, self._index, self._block = False, -1, ""
        self._ending: Json = {}
        self._usage: Json = {}
        # The calls, how many of them have a block, and text that waits for the open one's end.
        self._calls, self._shown, self._late_text = ToolCalls(), 0, ""

    def write(self, chunk: Json, data: bytes = b"") -> bytes:
        self._usage = chunk.get("usage") or self._usage
        if not self._has_begun:
            self._has_begun = True
            message = _message(chunk, [], _usage(self._usage) | {"output_tokens": 0})
            self._add(
                "message_start", message=message | {"stop_reason": None, "stop_sequence": None}
            )
        for choice in chunk.get("choices") or ():
            self._take_delta(choice.get("delta") or {})
            self._ending = choice if choice.get("finish_reason") else self._ending
        return self._taken()

    def plain_token(self, kind: str) -> tuple[bytes, bytes] | None:
        if self._block != {"content": "text", "reasoning": "thinking"}[kind]:
            return None
        self._add_delta("")
        before, _, after = self._taken().rpartition(b'""')
        return before, after

    def closing(self) -> bytes:
        self._show_calls(at_end=True)
        self._close_block()
        calls = self._calls.all
        delta = _stop(self._ending, bool(calls), bool(calls) and calls[-1].is_whole)
        self._add("message_delta", delta=delta, usage=_usage(self._usage))
        self._add("message_stop")
        return self._taken()

    def whole(self, body: Json) -> Json:
        choice = body["choices"][0]
        said = choice["message"]
        calls = [ToolCall.of(call) for call in _listed(said.get("tool_calls"))]
        stop = _stop(choice, bool(calls), all(call.is_whole for call in calls) and bool(calls))
        was_cut = stop["stop_reason"] != "tool_use"
        blocks: list[Json] = []
        if thinking := said.get("reasoning") or said.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": uuid4().hex})
        blocks += [{"type": "text", "text": text}] if (text := _text(said.get("content"))) else []
        blocks += [_tool_use(call, _input(call, was_cut)) for call in calls]
        message = _message(
            body, blocks or [{"type": "text", "text": ""}], _usage(body.get("usage"))
        )
        return message | {name: value for name, value in stop.items() if value}

    def error_body(self, refusal: Refusal) -> Json:
        return MessageForm().error_body(refusal)

    def error_event(self, refusal: Refusal) -> bytes:
        return MessageForm().error_event(refusal)

    def _take_delta(self, delta: Json) -> None:
        if thinking := delta.get("reasoning") or delta.get("reasoning_content"):
            self._add_text("thinking", thinking)
        if (text := _text(delta.get("content"))) and self._block == "tool_use":
            self._late_text += text
        elif text:
            self._add_text("text", text)
        for part in _listed(delta.get("tool_calls")):
            self._calls.add(part)
            self._show_calls()

    def _show_calls(self, at_end: bool = False) -> None:
        """Blocks come one after another, so a call waits until the one before it is whole."""
        calls = self._calls.all
        while True:
            is_open = self._block == "tool_use"
            if is_open and (news := calls[self._shown - 1].take_news()):
                self._add_delta(news)
            if self._shown == len(calls) or not (calls[self._shown].name or at_end):
                return
            if is_open and not (at_end or calls[self._shown - 1].has_whole_arguments):
                return
            self._open_block(_tool_use(calls[self._shown], {}))
            self._shown += 1

    def _add_text(self, kind: str, text: str) -> None:
        if self._block != kind:
            self._open_block({"type": kind, kind: ""})
        self._add_delta(text)

    def _add_delta(self, text: str) -> None:
        kind, field = _DELTAS[self._block]
        self._add("content_block_delta", delta={"type": kind, field: text}, index=self._index)

    def _open_block(self, block: Json) -> None:
        self._close_block()
        self._index, self._block = self._index + 1, block["type"]
        self._add("content_block_start", content_block=block, index=self._index)

    def _close_block(self) -> None:
        if self._block == "thinking":
            signature = {"type": "signature_delta", "signature": uuid4().hex}
            self._add("content_block_delta", delta=signature, index=self._index)
        if self._block:
            self._add("content_block_stop", index=self._index)
        text, self._block, self._late_text = self._late_text, "", ""
        if text:
            self._add_text("text", text)
            self._close_block()

    def _add(self, kind: str, **fields: object) -> None:
        data = _encode({"type": kind, **fields})
        self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))

    def _taken(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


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


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join([part.get("text") or "" for part in parts])


def _listed(calls: Any) -> list[Json]:
    return [calls] if isinstance(calls, dict) else calls or []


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

"""A chat's answer as a response, as vLLM's own /v1/responses would show it."""

from dataclasses import replace

import msgspec

from gateway.apis.body import Body
from gateway.apis.form import PlainToken
from gateway.apis.from_chat import FromChat, calls_in, texts_in
from gateway.apis.responses.api import ResponseForm, failure_events, new_response
from gateway.apis.responses.output import Event, Output, output_for_call, output_for_text
from gateway.apis.responses.tools import Callee
from gateway.apis.tool_calls import ToolCall
from gateway.backends.legs import Json
from gateway.errors import Refusal

_encode = msgspec.json.Encoder().encode
_NULL = msgspec.Raw(b"null")
# A response repeats these fields of its request, and has these values where that has none.
_REPEATED: Json = {
    **dict.fromkeys(
        """
        instructions metadata max_output_tokens max_tool_calls previous_response_id reasoning text
        prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier user
        temperature top_p presence_penalty frequency_penalty
        """.split()
    ),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "background": False},
    **{"service_tier": "auto", "truncation": "disabled"},
}
# OpenAI's specification allows no null for these.
_ONLY_IF_SET = ("text", "user", "prompt_cache_options")
_CUT_SHORT = {"length": "max_output_tokens", "content_filter": "content_filter"}
# An error names the field that its client wrote.
_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}


class ResponseFromChat(FromChat):
    _output: Output

    def __init__(self, body: Body, callees: dict[str, Callee], defaults: Json) -> None:
        super().__init__()
        # Copied, or they would keep the whole body in memory beside its chat.
        given = {k: v.copy() for k, v in body.fields.items() if k in _REPEATED and v != _NULL}
        fields = _REPEATED | defaults | ({} if callees else {"tool_choice": "none"}) | given
        shown = {k: v for k, v in fields.items() if v is not None or k not in _ONLY_IF_SET}
        self._response = new_response() | shown | {"error": None, "incomplete_details": None}
        self._callees, self._items, self._number = callees, list[Json](), 0
        # The open item's texts, each as JSON; and the event of a plain token in it.
        self._texts: list[bytes] = []
        self._plain_event = b""

    def take_request(self, body: Body, model: str, is_vllm: bool) -> None:
        self._response["model"] = model

    def shown_id(self, backends_id: str | None) -> str | None:
        return str(self._response["id"])

    def plain_token(self, kind: str) -> PlainToken | None:
        return PlainToken(write=self._write_plain) if self._open == kind else None

    def whole(self, body: Json) -> Json:
        choice = body["choices"][0]
        said, finish = choice["message"], choice.get("finish_reason")
        calls = map(ToolCall.of, calls_in(said))
        outputs = [(output_for_text(kind), text) for kind, text in texts_in(said)]
        outputs += [(output_for_call(call, self._callees), call.arguments) for call in calls]
        items = [output.item(text, "completed") for output, text in outputs[:-1]]
        items += [output.item(text, _status(finish)) for output, text in outputs[-1:]]
        return self._ended(items, finish, body.get("usage") or {})

    def keep_alive(self) -> bytes:
        """A comment starts Codex's idle timer, and only an event resets it."""
        self._show_progress()
        return self._taken()

    def refuses_in_stream(self, refusal: Refusal) -> bool:
        return ResponseForm().refuses_in_stream(refusal)

    def error_body(self, refusal: Refusal) -> Json:
        return _in_our_words(refusal).body()

    def error_event(self, refusal: Refusal) -> bytes:
        response = self._response | {"output": self._items}
        for event in failure_events(response, _in_our_words(refusal)):
            self._add(event["type"], event)
        return self._taken()

    def _begin(self, chunk: Json) -> None:
        if not self._number:
            self._show_progress()
        self._show_progress()

    def _show_progress(self) -> None:
        response = self._response | {"status": "in_progress"}
        kind = "response.in_progress" if self._number else "response.created"
        self._add(kind, {"response": response})

    def _open_part(self, call: ToolCall | None) -> None:
        self._output = output_for_call(call, self._callees) if call else output_for_text(self._open)
        self._show_item("added", self._output.item("", "in_progress"))
        self._show(self._output.opening())
        if not call:
            ((kind, fields),) = self._output.delta("")
            event = _framed(f"response.{kind}", self._place() | fields, 0)
            self._plain_event = event.replace(b'"","sequence_number":0', b'%b,"sequence_number":%d')

    def _add_delta(self, text: str) -> None:
        self._texts.append(_encode(text))
        self._show(self._output.delta(text))

    def _write_plain(self, quoted: bytes) -> bytes:
        self._texts.append(quoted)
        self._number = (number := self._number) + 1
        return self._plain_event % (quoted, number)

    def _close_part(self, is_last: bool) -> None:
        texts, self._texts = self._texts, []
        text = "".join(msgspec.json.decode(b"[%b]" % b",".join(texts)))
        item = self._output.item(text, _status(is_last and self._ending.get("finish_reason")))
        self._show(self._output.ending(text))
        self._show_item("done", item)
        self._items.append(item)

    def _end(self) -> None:
        response = self._ended(self._items, self._ending.get("finish_reason"), self._usage)
        self._add(f"response.{response['status']}", {"response": response})

    def _ended(self, items: list[Json], finish: str | None, usage: Json) -> Json:
        details = {"reason": _CUT_SHORT[finish]} if finish in _CUT_SHORT else None
        ending = {"status": _status(finish), "incomplete_details": details, "usage": _usage(usage)}
        return self._response | {"output": items} | ending

    def _show_item(self, step: str, item: Json) -> None:
        self._add(f"response.output_item.{step}", {"output_index": len(self._items), "item": item})

    def _show(self, events: list[Event]) -> None:
        for kind, fields in events:
            self._add(f"response.{kind}", self._place() | fields)

    def _place(self) -> Json:
        return {"item_id": self._output.id, "output_index": len(self._items)}

    def _add(self, kind: str, fields: Json) -> None:
        self._events.append(_framed(kind, fields, self._number))
        self._number += 1


def _framed(kind: str, fields: Json, number: int) -> bytes:
    # The fields that are repeated keep their client's layout, and a line must not end in them.
    data = _encode({"type": kind, **fields, "sequence_number": number}).translate(None, b"\r\n")
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)


def _status(finish: object) -> str:
    return "incomplete" if finish in _CUT_SHORT else "completed"


def _usage(chat: Json) -> Json:
    prompt, output = chat.get("prompt_tokens") or 0, chat.get("completion_tokens") or 0
    cache = chat.get("prompt_tokens_details") or {}
    reasoning = (chat.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return {
        "input_tokens": prompt,
        "input_tokens_details": {
            "cached_tokens": cache.get("cached_tokens") or 0,
            "cache_write_tokens": cache.get("created_cache_tokens") or 0,
        },
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning or 0},
        "total_tokens": prompt + output,
    }


def _in_our_words(refusal: Refusal) -> Refusal:
    return replace(refusal, param=_PARAMS.get(refusal.param or "", refusal.param))

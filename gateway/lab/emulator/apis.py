"""/v1/messages and /v1/responses, which vLLM serves by way of a chat, and so does this."""

import re
from abc import ABC, abstractmethod
from typing import Any
from uuid import uuid4

import msgspec

from gateway.apis import MESSAGES
from gateway.apis.body import Body
from gateway.apis.messages.from_chat import MessagesFromChat
from gateway.apis.messages.to_chat import TRANSLATED, Habits, Untranslatable, as_chat
from gateway.backends.legs import Json
from gateway.errors import Refusal
from gateway.lab.emulator.choice import Choice
from gateway.lab.emulator.params import Params, Rejected, parse
from gateway.lab.emulator.vocabulary import decode

_STOP_REASON = re.compile(rb'(?<="stop_reason":)"\w+"')
_SAME_IN_CHAT = "model stream temperature cache_salt kv_transfer_params ignore_eos stop".split()


class Translation(ABC):
    """Turns a request into a chat, and the chat's answer back."""

    def __init__(self, data: bytes) -> None:
        try:
            self.body: Json = msgspec.json.decode(data, type=Json)
            chat = {name: self.body[name] for name in _SAME_IN_CHAT if name in self.body}
            self.chat = chat | self._as_chat()
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            Refusal,
            Untranslatable,
        ):
            raise Rejected(400, "1 validation error in body", "body") from None

    def params(self) -> Params:
        options = {"include_usage": True, "continuous_usage_stats": True}
        streamed = {"stream_options": options} if self.chat.get("stream") else {}
        self._params = parse(msgspec.json.encode(self.chat | streamed))
        return self._params

    def events(self, chat_event: bytes) -> bytes:
        if chat_event.startswith(b"data: [DONE]"):
            return b""
        chunk = msgspec.json.decode(chat_event[6:])
        if "error" in chunk:
            return self._frame({"type": "error", "error": chunk["error"]})
        return self._events(chunk)

    def whole(self, chat: Json) -> Json:
        return self._whole(chat) | {"kv_transfer_params": chat["kv_transfer_params"]}

    def _frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    @abstractmethod
    def _as_chat(self) -> Json: ...

    @abstractmethod
    def _events(self, chunk: Json) -> bytes: ...

    @abstractmethod
    def _whole(self, chat: Json) -> Json: ...


def _plain(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [
        part.get("text", part.get("content", "")) if isinstance(part, dict) else part
        for part in parts
    ]
    return "\n".join(map(str, texts))


def _as_tools(tools: Any, must_call: bool) -> Json:
    listed = [
        {"type": "function", "function": {"name": tool.get("name", "")}} for tool in tools or ()
    ]
    return {"tools": listed, "tool_choice": "required" if must_call else "auto"} if listed else {}


class Messages(Translation):
    """It translates as the gateway does, which the tests on real vLLM hold to be right."""

    def __init__(self, data: bytes) -> None:
        self._form, self._aborted = MessagesFromChat(), False
        super().__init__(data)

    def _as_chat(self) -> Json:
        known = {name: value for name, value in self.body.items() if name in TRANSLATED}
        body = Body(MESSAGES, msgspec.json.encode({"model": "-", "max_tokens": 2**20} | known))
        chat: Json = msgspec.json.decode(as_chat(body, Habits(False, "none", True, True)).encoded())
        return chat | {name: self.body.get(name) for name in ("model", "max_tokens")}

    def _events(self, chunk: Json) -> bytes:
        self._aborted |= any(choice["finish_reason"] == "abort" for choice in chunk["choices"])
        if chunk["choices"]:
            return self._form.write(chunk)
        closing = self._form.write(chunk) + self._form.closing()
        # Anthropic has no stop reason for an abort.
        return _STOP_REASON.sub(b"null", closing) if self._aborted else closing

    def _whole(self, chat: Json) -> Json:
        aborted = chat["choices"][0]["finish_reason"] == "abort"
        return self._form.whole(chat) | ({"stop_reason": None} if aborted else {})


class Responses(Translation):
    def __init__(self, data: bytes, stored: dict[str, tuple[Json, list[Json]]]) -> None:
        """`stored` has each kept response with its conversation, and this one is added to it."""
        self._stored, self._count = stored, 0
        self._finish = ""
        # Set once it has been accepted.
        self.choice: Choice | None = None
        self._items: list[Json] = []
        super().__init__(data)
        self.id = str(self.body.get("request_id") or f"resp_{uuid4().hex[:16]}")

    def _as_chat(self) -> Json:
        body, given = self.body, self.body["input"]
        if (previous := body.get("previous_response_id")) and previous not in self._stored:
            raise Rejected(404, f"Response with id '{previous}' not found.", "response_id")
        turns = list(self._stored[previous][1]) if previous else []
        if body.get("instructions"):
            turns.insert(0, {"role": "system", "content": body["instructions"]})
        for item in [{"content": given}] if isinstance(given, str) else given:
            content = item.get("content") or item.get("output") or item.get("arguments") or ""
            turns.append({"role": item.get("role", "user"), "content": _plain(content)})
        tools = _as_tools(body.get("tools"), body.get("tool_choice") not in (None, "auto", "none"))
        goes_on = isinstance(given, list) and given[-1].get("status") == "incomplete"
        limit = body.get("max_output_tokens")
        return {"messages": turns, "max_tokens": limit, "continue_final_message": goes_on} | tools

    def _events(self, chunk: Json) -> bytes:
        if not chunk["choices"]:
            events = self._closing(chunk)
        elif "role" in chunk["choices"][0]["delta"]:
            events = self._opening(chunk)
        else:
            events = self._take(chunk["choices"][0])
        return b"".join([self._frame(event) for event in events])

    def _whole(self, chat: Json) -> Json:
        self._take(chat["choices"][0])
        return self._answer(chat)

    def keep_as_queued(self, chat: Json) -> Json:
        queued = self._answer(chat) | {"status": "queued", "output": []}
        self._stored[self.id] = queued, []
        return queued

    def _ids(self) -> Json:
        if not (self._finish and self.choice and self.body.get("enable_response_messages")):
            return {"input_messages": None, "output_messages": None}
        prompt, output, kind = self.choice.prompt, self.choice.output, "raw_message_tokens"
        said = {"message": self.choice.detokenizer.text, "tokens": output, "type": kind}
        return {
            "input_messages": [{"message": decode(prompt), "tokens": prompt, "type": kind}],
            "output_messages": [said] if output else [],
        }

    def _take(self, choice: Json) -> list[Json]:
        said, events = choice.get("delta") or choice.get("message") or {}, list[Json]()
        self._finish = choice.get("finish_reason") or ""
        for field, kind, part in (
            ("reasoning", "reasoning", "reasoning_text"),
            ("content", "message", "output_text"),
        ):
            if text := said.get(field):
                if not self._items or self._items[-1]["type"] != kind:
                    events += self._add_item(_text_item(kind, part, self.id))
                self._items[-1]["content"][0]["text"] += text
                events.append(self._delta(part, text) | {"content_index": 0, "logprobs": []})
        for call in said.get("tool_calls") or ():
            events += self._add_item(_function_call(call)) if "id" in call else []
            self._items[-1]["arguments"] += call["function"]["arguments"]
            events.append(self._delta("function_call_arguments", call["function"]["arguments"]))
        return events

    def _add_item(self, item: Json) -> list[Json]:
        events, place = self._end_item(), {"output_index": len(self._items)}
        self._items.append(item)
        begun: Json = (
            item | {"status": "in_progress"} | ({"content": []} if "content" in item else {})
        )
        events.append({"type": "response.output_item.added", "item": begun, **place})
        if item["type"] == "message":
            place |= {"item_id": item["id"], "content_index": 0}
            part = dict(item["content"][0])
            events.append({"type": "response.content_part.added", "part": part, **place})
        return events

    def _end_item(self) -> list[Json]:
        """Codex keeps an item from this event on, even if the response then fails."""
        done = {"type": "response.output_item.done", "output_index": len(self._items) - 1}
        return [done | {"item": item} for item in self._items[-1:]]

    def _delta(self, kind: str, text: str) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return {"type": f"response.{kind}.delta", "delta": text, **place}

    def _frame(self, event: Json) -> bytes:
        self._count += 1
        return super()._frame(event | {"sequence_number": self._count - 1})

    def _opening(self, chunk: Json) -> list[Json]:
        return [
            {"type": f"response.{kind}", "response": self._answer(chunk)}
            for kind in ("created", "in_progress")
        ]

    def _closing(self, chunk: Json) -> list[Json]:
        answer = self._answer(chunk)
        kind = "incomplete" if answer["status"] == "incomplete" else "completed"
        return [*self._end_item(), {"type": f"response.{kind}", "response": answer}]

    def _answer(self, chunk: Json) -> Json:
        # Except on gpt-oss, vLLM calls an aborted response completed.
        statuses = {"": "in_progress", "length": "incomplete"}
        status, usage = statuses.get(self._finish, "completed"), chunk["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        }
        answer = {
            **{"id": self.id, "object": "response", "created_at": chunk["created"]},
            **{
                "model": chunk["model"],
                "status": status,
                "usage": counts if self._finish else None,
            },
            **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
            "max_output_tokens": self._params.max_tokens_in_force,
            "presence_penalty": self._params.presence_penalty,
            "frequency_penalty": self._params.frequency_penalty,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._items,
            **self._ids(),
        }
        if self._finish and self.body.get("store") is not False:
            said = [item["content"][0]["text"] for item in self._items if item["type"] == "message"]
            turn = {"role": "assistant", "content": "".join(said)}
            self._stored[self.id] = answer, [*self.chat["messages"], turn]
        return answer


def _text_item(kind: str, part: str, response_id: str) -> Json:
    item = {"id": f"{kind[:3]}_{response_id}", "type": kind, "status": "completed"}
    if kind == "reasoning":
        return item | {"summary": [], "content": [{"type": part, "text": ""}]}
    content = {"type": part, "text": "", "annotations": [], "logprobs": []}
    return item | {"role": "assistant", "content": [content]}


def _function_call(call: Json) -> Json:
    identity = {"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"]}
    return identity | {"status": "completed", "name": call["function"]["name"], "arguments": ""}

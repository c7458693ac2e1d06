"""A response's output items. Each gives its own events, as a type and its fields."""

import re
from abc import ABC, abstractmethod
from random import getrandbits
from typing import ClassVar

from gateway.apis.fields import read_json
from gateway.apis.responses.tools import SEARCH, Callee
from gateway.apis.tool_calls import ToolCall
from gateway.backends.legs import Json

Event = tuple[str, Json]

_INPUT_BEGINS = re.compile(r'\s*\{\s*"input"\s*:\s*"').match
# A JSON string's text, up to its end or to an escape that has not come whole.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+'
).match


class Output(ABC):
    kind: str
    prefix: str

    def __init__(self, fields: Json) -> None:
        self.id = f"{self.prefix}_{getrandbits(64):016x}"
        self._head = {"id": self.id, "type": self.kind} | fields

    @abstractmethod
    def item(self, text: str, status: str) -> Json:
        """`text` is all that the model has written in it."""

    def opening(self) -> list[Event]:
        return []

    def delta(self, text: str) -> list[Event]:
        return []

    def ending(self, text: str) -> list[Event]:
        return []


class Function(Output):
    kind, prefix = "function_call", "fc"

    def item(self, text: str, status: str) -> Json:
        return self._head | {"arguments": text, "status": status}

    def delta(self, text: str) -> list[Event]:
        return [("function_call_arguments.delta", {"delta": text})]

    def ending(self, text: str) -> list[Event]:
        return [("function_call_arguments.done", {"arguments": text, "name": self._head["name"]})]


class Search(Output):
    kind, prefix = "tool_search_call", "tsc"

    def item(self, text: str, status: str) -> Json:
        arguments = _parsed(text, text) if text else {}
        return self._head | {"arguments": arguments, "execution": "client", "status": status}


class Custom(Output):
    """The model calls a function of one string, and its client gets only that string."""

    kind, prefix = "custom_tool_call", "ctc"

    def __init__(self, named: Json) -> None:
        super().__init__(named)
        self._unread, self._is_in_input, self._sent = "", False, list[str]()

    def item(self, text: str, status: str) -> Json:
        return self._head | {"input": _input(text)}

    def delta(self, text: str) -> list[Event]:
        self._unread += text
        if not self._is_in_input and (start := _INPUT_BEGINS(self._unread)):
            self._unread, self._is_in_input = self._unread[start.end() :], True
        if not (self._is_in_input and (whole := _WHOLE_CHARACTERS(self._unread))):
            return []
        self._unread = self._unread[whole.end() :]
        return self._send(str(_parsed(f'"{whole[0]}"', whole[0])))

    def ending(self, text: str) -> list[Event]:
        given, sent = _input(text), "".join(self._sent)
        rest = self._send(given.removeprefix(sent)) if given.startswith(sent) else []
        return [*rest, ("custom_tool_call_input.done", {"input": given})]

    def _send(self, text: str) -> list[Event]:
        self._sent.append(text)
        return [("custom_tool_call_input.delta", {"delta": text})] if text else []


class _Text(Output):
    part_kind: str
    # What its part has beside its text, and what its text's events have.
    of_a_part: ClassVar[Json] = {}
    of_an_event: ClassVar[Json] = {"content_index": 0}

    def item(self, text: str, status: str) -> Json:
        return self._head | {"content": [self._part(text)] if text else [], "status": status}

    def opening(self) -> list[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._part("")})]

    def delta(self, text: str) -> list[Event]:
        return [(f"{self.part_kind}.delta", self.of_an_event | {"delta": text})]

    def ending(self, text: str) -> list[Event]:
        return [
            (f"{self.part_kind}.done", self.of_an_event | {"text": text}),
            ("content_part.done", {"content_index": 0, "part": self._part(text)}),
        ]

    def _part(self, text: str) -> Json:
        return {"type": self.part_kind, "text": text} | self.of_a_part


class Reasoning(_Text):
    kind, prefix, part_kind = "reasoning", "rs", "reasoning_text"


class Message(_Text):
    kind, prefix, part_kind = "message", "msg", "output_text"
    of_a_part: ClassVar[Json] = {"annotations": [], "logprobs": []}
    of_an_event: ClassVar[Json] = {"content_index": 0, "logprobs": []}


def output_for_text(kind: str) -> Output:
    return Reasoning({"summary": []}) if kind == "reasoning" else Message({"role": "assistant"})


def output_for_call(call: ToolCall, callees: dict[str, Callee]) -> Output:
    kind, name, namespace = callees.get(call.name) or Callee("function", call.name)
    named = {"call_id": call.id or f"call_{getrandbits(64):016x}"}
    if kind == SEARCH:
        return Search(named)
    named |= {"name": name} | ({"namespace": namespace} if namespace else {})
    return Custom(named) if kind == "custom" else Function(named)


def _parsed(text: str, otherwise: object) -> object:
    try:
        return read_json(text.encode())
    except (ValueError, RecursionError):
        return otherwise


def _input(arguments: str) -> str:
    given = parsed.get("input") if isinstance(parsed := _parsed(arguments, None), dict) else None
    return given if isinstance(given, str) else arguments

"""Gathers a chat's tool calls from its deltas, in any of the ways that engines stream them.

Some give every call the index 0, or none. Some repeat a call's id and name in each delta, give its
arguments as an object, or stream several calls side by side.
"""

from dataclasses import dataclass
from typing import Self

import msgspec

from gateway.apis.fields import read_json
from gateway.backends.legs import Json


@dataclass(slots=True)
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""
    _taken: int = 0

    @classmethod
    def of(cls, part: Json) -> Self:
        function = part.get("function") or {}
        given = function.get("arguments")
        text = given if isinstance(given, str | None) else msgspec.json.encode(given).decode()
        return cls(part.get("id") or "", function.get("name") or "", text or "")

    def take_news(self) -> str:
        news, self._taken = self.arguments[self._taken :], len(self.arguments)
        return news

    def parsed(self) -> Json | None:
        try:
            value = read_json(self.arguments.encode())
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None

    @property
    def has_whole_arguments(self) -> bool:
        return self.arguments.rstrip().endswith("}") and self.parsed() is not None

    @property
    def is_whole(self) -> bool:
        """At the answer's end. A tool with no parameters is often given no arguments."""
        return self.arguments.strip() in ("", "null") or self.has_whole_arguments


class ToolCalls:
    def __init__(self) -> None:
        self.all: list[ToolCall] = []
        self._by_index: dict[object, ToolCall] = {}

    def add(self, part: Json) -> None:
        news, index = ToolCall.of(part), part.get("index") or 0
        call = self._by_index.get(index)
        if call is None or _is_another(call, news):
            news.name = news.name or (call.name if call else "")
            self.all.append(news)
            self._by_index[index] = news
        else:
            call.id, call.name = call.id or news.id, call.name or news.name
            call.arguments += news.arguments


def _is_another(call: ToolCall, news: ToolCall) -> bool:
    has_other_id = bool(news.id and call.id and news.id != call.id)
    if news.name and call.name and (has_other_id or news.name != call.name):
        return True
    return news.arguments.startswith("{") and call.has_whole_arguments

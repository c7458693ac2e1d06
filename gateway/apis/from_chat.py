"""Reads a chat's chunks as parts that come one after another: reasoning, content and calls."""

from abc import ABC, abstractmethod
from typing import Any

from gateway.apis.form import Form
from gateway.apis.tool_calls import ToolCall, ToolCalls
from gateway.backends.legs import Json

CALL = "call"


class FromChat(Form, ABC):
    """A subclass writes each part's events, and adds them to `_events`."""

    translates = True

    def __init__(self) -> None:
        self._events: list[bytes] = []
        # The kind of part that is open: reasoning, content, call, or none.
        self._has_begun, self._open = False, ""
        # The choice that had the finish reason.
        self._ending: Json = {}
        self._usage: Json = {}
        # The calls, how many of them have been opened, and text that waits for the open one's end.
        self._calls, self._shown = ToolCalls(), 0
        self._late: list[tuple[str, str]] = []

    def write(self, chunk: Json, data: bytes = b"") -> bytes:
        self._usage = chunk.get("usage") or self._usage
        if not self._has_begun:
            self._has_begun = True
            self._begin(chunk)
        for choice in chunk.get("choices") or ():
            self._take_delta(choice.get("delta") or {})
            self._ending = choice if choice.get("finish_reason") else self._ending
        return self._taken()

    def closing(self) -> bytes:
        self._show_calls(at_end=True)
        self._close(is_last=True)
        self._end()
        return self._taken()

    @abstractmethod
    def _begin(self, chunk: Json) -> None: ...

    @abstractmethod
    def _open_part(self, call: ToolCall | None) -> None:
        """Its kind is `_open`, as in the next two."""

    @abstractmethod
    def _add_delta(self, text: str) -> None: ...

    @abstractmethod
    def _close_part(self, is_last: bool) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    def _take_delta(self, delta: Json) -> None:
        for kind, text in texts_in(delta):
            if self._open == CALL:
                self._late.append((kind, text))
            else:
                self._add_text(kind, text)
        for part in calls_in(delta):
            self._calls.add(part)
            self._show_calls()

    def _show_calls(self, at_end: bool = False) -> None:
        """A call waits until the one before it is whole."""
        calls = self._calls.all
        while True:
            is_open = self._open == CALL
            if is_open and (news := calls[self._shown - 1].take_news()):
                self._add_delta(news)
            if self._shown == len(calls) or not (calls[self._shown].name or at_end):
                return
            if is_open and not (at_end or calls[self._shown - 1].has_whole_arguments):
                return
            self._turn_to(CALL, calls[self._shown])
            self._shown += 1

    def _add_text(self, kind: str, text: str) -> None:
        if self._open != kind:
            self._turn_to(kind, None)
        self._add_delta(text)

    def _turn_to(self, kind: str, call: ToolCall | None) -> None:
        self._close(is_last=False)
        self._open = kind
        self._open_part(call)

    def _close(self, is_last: bool) -> None:
        late, self._late = self._late, []
        for kind, text in late:
            self._add_text(kind, text)
        if self._open:
            self._close_part(is_last)
        self._open = ""

    def _taken(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def texts_in(said: Json) -> list[tuple[str, str]]:
    """Of a delta or a message: each kind that has some text, with that text."""
    content = said.get("content")
    if isinstance(content, list):
        content = "".join([part.get("text") or "" for part in content])
    reasoning = said.get("reasoning") or said.get("reasoning_content")
    return [(k, text) for k, text in (("reasoning", reasoning), ("content", content)) if text]


def calls_in(said: Json) -> list[Json]:
    calls: Any = said.get("tool_calls")
    return [calls] if isinstance(calls, dict) else calls or []

"""From token ids to deltas, with vLLM's habits: text lags behind ids, and parsers hold it back."""

import re
from typing import Any
from uuid import uuid4

from gateway.lab.emulator.setup import Habit, Setup
from gateway.lab.emulator.vocabulary import EOS, PIECES, decode

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_CALL = re.compile(r'\{"name": "([^"]*)", "arguments": (.*)', re.DOTALL)


class Detokenizer:
    def __init__(self, prompt: list[int], stops: list[str], keep_stop: bool) -> None:
        self.stop: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._lag = 0 if keep_stop or not stops else max(map(len, stops)) - 1
        self.text = ""
        self._taken = 0
        # Given ids that end inside a character, vLLM's first text is the whole prompt.
        self.leaks_prompt = decode(prompt[-4:]).endswith("\ufffd")
        self._ids = list(prompt) if self.leaks_prompt else []

    def add(self, token: int, may_stop: bool) -> None:
        if token == EOS:
            return
        piece = PIECES[token]
        if not self._ids and piece.isascii():
            text = piece.decode()
        else:
            self._ids.append(token)
            if (text := decode(self._ids)).endswith("\ufffd"):
                return
            self._ids = []
        old = len(self.text)
        self.text += text
        if self._stops and may_stop:
            found = [(self.text.find(s, max(old - len(s) + 1, 0)), s) for s in self._stops]
            if hits := [(start + len(stop), start, stop) for start, stop in found if start >= 0]:
                end, start, self.stop = min(hits, key=lambda hit: hit[0])
                self.text = self.text[: end if self._keep_stop else start]

    def take(self, finished: bool) -> str:
        end = len(self.text) if finished else max(len(self.text) - self._lag, self._taken)
        text, self._taken = self.text[self._taken : end], end
        return text


class ChatParser:
    """It sees only this leg's text, so a tool call begun before a seam comes out as content."""

    def __init__(self, thinking: bool, in_mid_answer: bool, setup: Setup, tools: bool) -> None:
        self.called = False
        self._habit, self._tools = setup.habit, tools
        self._thinking = thinking and self._habit is not Habit.FORGETS_REASONING
        self._thinking |= in_mid_answer and self._habit is Habit.REOPENS_REASONING
        holds_calls = tools or self._habit is Habit.HOLDS_TAGS
        self._tags = ["<think>", "</think>"] * setup.reasons + [_OPEN] * holds_calls
        self._held = self._blanks = self._arguments = ""
        self._call: str | None = None
        self._begun = self._has_content = self._swallows = False

    def feed(self, text: str, finished: bool) -> dict[str, Any]:
        if text and not self._begun:
            self._begun = True
            self._swallows = self._habit is Habit.SWALLOWS_LISTS and self._tools and text[0] == "["
            text = "<think>" * (self._habit is Habit.ADDS_TAG) + text
        delta = {} if self._swallows else self._parse(text, finished)
        if self._habit is Habit.DROPS_BLANKS and not self._has_content:
            self._blanks += delta.pop("content", None) or ""
            self._has_content = bool(self._blanks.strip())
            if self._blanks and (self._has_content or (finished and not self.called)):
                delta["content"] = self._blanks
        return delta

    def _parse(self, text: str, finished: bool) -> dict[str, Any]:
        if not self._tags:
            return {"content": text} if text else {}
        delta: dict[str, Any] = {}
        for character in text:
            if self._call is not None:
                self._call += character
                continue
            self._held += character
            if self._held == _OPEN:
                self._call, self._held = "", ""
            elif self._held in self._tags:
                self._thinking, self._held = self._held == "<think>", ""
            while self._held and not any(tag.startswith(self._held) for tag in self._tags):
                self._let_out(delta, 1)
        if call := self._more_of_call():
            delta = {"content": None} | delta | {"tool_calls": [call]}
        if finished:
            self._let_out(delta, len(self._held))
        return delta

    def _more_of_call(self) -> dict[str, Any] | None:
        """As the hermes parser does, it gives the name, and then the arguments as they come."""
        match = _CALL.match(self._call or "")
        if match is None:
            return None
        name, rest = match.groups()
        if rest.endswith(_CLOSE):
            self._call, rest = None, rest.removesuffix(_CLOSE)
        # The last brace closes the call, so the arguments lag by one.
        arguments = rest.rpartition("}")[0] if "}" in rest else rest
        new, self._arguments = arguments[len(self._arguments) :], arguments
        if not self.called:
            self.called, function = True, {"name": name, "arguments": new}
            identity = {"id": f"chatcmpl-tool-{uuid4().hex[:16]}", "type": "function", "index": 0}
            return identity | {"function": function}
        return {"index": 0, "function": {"arguments": new}} if new else None

    def _let_out(self, delta: dict[str, Any], count: int) -> None:
        if count:
            kind = "reasoning" if self._thinking else "content"
            delta[kind] = delta.get(kind, "") + self._held[:count]
            self._held = self._held[count:]

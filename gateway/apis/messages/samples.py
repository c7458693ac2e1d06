"""Finds out how a message has to be written as a chat for one backend, by trying samples on it."""

from dataclasses import replace

import msgspec

from gateway.apis.body import Body
from gateway.apis.messages.api import COUNT_TOKENS, MESSAGES
from gateway.apis.messages.from_chat import MessagesFromChat
from gateway.apis.messages.to_chat import Habits, as_chat
from gateway.apis.translating import HELLO, REMINDER, Samples, Translator
from gateway.backends.legs import Json

_OF_ANY_ENGINE = Habits(loads_tools=True, ignores_no_tools=True, is_vllm=False)
_INLINE = {"system": "One", "messages": [*HELLO, *REMINDER, *HELLO]}
_ASKED = {"role": "user", "content": [{"type": "text", "text": text} for text in "AB"]}
_SAID = [
    {"type": "thinking", "thinking": "I had better look.", "signature": "s"},
    {"type": "text", "text": "Looking."},
]
_PLAIN = {
    "system": [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: a", "One", "Two")
    ],
    "messages": [_ASKED, {"role": "assistant", "content": _SAID}, *HELLO],
}
_LOOK = {"type": "tool_use", "id": "abcdefghi", "name": "look", "input": {"at": "é"}}
_WITH_TOOLS = _PLAIN | {
    "tools": [{"name": "look", "description": "Looks.", "input_schema": {"properties": {}}}],
    "messages": [
        _ASKED,
        {"role": "assistant", "content": [*_SAID, _LOOK]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "abcdefghi", "content": "Rain."},
                {"type": "text", "text": "Go on."},
            ],
        },
    ],
}
_LOAD = {"type": "tool_use", "id": "abcdefghi", "name": "load", "input": {}}
_REFERENCE = {"type": "tool_reference", "tool_name": "look"}
_ADDED = {"type": "tool_definition", "definition": {"name": "hear", "input_schema": {}}}
_LOADED = {
    "tools": [
        {"name": "load", "input_schema": {}},
        {"name": "look", "input_schema": {}, "defer_loading": True},
    ],
    "messages": [
        *HELLO,
        {"role": "assistant", "content": [_LOAD]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "abcdefghi", "content": [_REFERENCE]}
            ],
        },
        {"role": "system", "content": [{"type": "tool_addition", "tool": _ADDED}]},
    ],
}


class _Samples(Samples[Habits]):
    routes = MESSAGES.path, COUNT_TOKENS

    async def habits_of_another_engine(self) -> Habits:
        keeps = await self._keeps_system_in_place()
        takes_none = (await self._chat(HELLO, reasoning_effort="none")).is_success
        return replace(_OF_ANY_ENGINE, merges_system=not keeps, disabled_effort="none" * takes_none)

    async def _habits_of_vllm(self) -> Habits | None:
        takes_tools = await self._match(_WITH_TOOLS, [Habits()]) is not None
        if not (takes_tools or await self._match(_PLAIN, [Habits()])):
            return None
        merges = await self._match(_INLINE, [Habits(True), Habits(False)])
        efforts = [Habits(disabled_effort=effort) for effort in ("low", "none")]
        effort = await self._match({"messages": HELLO, "thinking": {"type": "disabled"}}, efforts)
        loads = await self._match(_LOADED, [Habits(merges_system=True, loads_tools=True)])
        empty = await self._match({"messages": HELLO, "tools": []}, [Habits(ignores_no_tools=True)])
        return Habits(
            merges_system=merges.merges_system if merges else None,
            disabled_effort=effort.disabled_effort if effort else None,
            loads_tools=loads is not None,
            ignores_no_tools=empty is not None,
            takes_tools=takes_tools,
        )

    async def _match(self, sample: Json, candidates: list[Habits]) -> Habits | None:
        """The first whose prompt is as long as the route's own, unless another prompt is too."""
        count = (await self._ask(COUNT_TOKENS, sample | self._common)).get("input_tokens")
        body = Body(MESSAGES, msgspec.json.encode(sample | self._common | {"max_tokens": 1}))
        prompts: dict[tuple[int, ...], Habits] = {}
        for habits in candidates:
            ids = (await self._ask("/tokenize", as_chat(body, habits).fields)).get("tokens")
            if isinstance(ids, list) and len(ids) == count:
                prompts.setdefault(tuple(ids), habits)
        return next(iter(prompts.values())) if len(prompts) == 1 else None


AS_CHAT = Translator(
    "message", _Samples, _OF_ANY_ENGINE, lambda body, how: (as_chat(body, how), MessagesFromChat())
)

"""Finds out which responses a backend would answer from the very prompt that our chat has.

Each sample is sent both ways for one token, and the two prompts' token ids are compared.
"""

import asyncio
from dataclasses import replace

import msgspec

from gateway.apis.body import Body
from gateway.apis.chat import CHAT
from gateway.apis.form import Form
from gateway.apis.responses import endings
from gateway.apis.responses.api import RESPONSES
from gateway.apis.responses.from_chat import ResponseFromChat
from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.to_chat import as_chat
from gateway.apis.translating import HELLO, Samples, Translator
from gateway.backends.faults import MALFORMED
from gateway.backends.legs import Json

_OF_ANY_ENGINE = Habits(
    frozenset(Feature) - {Feature.UNFINISHED}, reads_min_tokens=True, is_vllm=False
)
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def _parts(kind: str, *texts: str) -> list[Json]:
    return [{"type": f"{kind}_text", "text": text} for text in texts]


def _exchange(kind: str, **call: object) -> list[Json]:
    """Mistral's templates need an id of nine letters."""
    output = {"type": f"{kind}_output", "call_id": "abcdefghi", "output": "Rain."}
    return [*HELLO, {"type": kind, "call_id": "abcdefghi", "name": "look", **call}, output]


_LOOK = {"type": "function", "name": "look", "description": "Looks.", "parameters": {}}
_CUSTOM = {"type": "custom", "name": "look", "description": "Looks."}
_GRAMMAR = {"format": {"type": "grammar", "syntax": "regex", "definition": "."}}
_SPACE = {"type": "namespace", "name": "eye", "description": "Sees."}
_SEARCH = {"type": "tool_search_call", "call_id": "abcdefghi", "arguments": {"query": "é"}}
_THOUGHT = {"type": "reasoning", "summary": [], "content": _parts("reasoning", "Hm.", "So.")}
_SAID = {"role": "assistant", "content": _parts("output", "C", "D")}
_PLAIN = {
    "instructions": "One",
    "input": [{"role": "user", "content": _parts("input", "A", "B")}, _SAID, *HELLO],
}
_WITH: dict[Feature, Json] = {
    Feature.DEVELOPER: {
        "instructions": "One",
        "input": [{"role": "developer", "content": _parts("input", "Two")}, *HELLO],
    },
    Feature.REASONING: {
        "reasoning": {"effort": "high"},
        "input": [*HELLO, _THOUGHT, _SAID, *HELLO],
    },
    Feature.TOOLS: {
        "tools": [_LOOK | {"strict": False}, {"type": "web_search"}],
        "input": _exchange("function_call", arguments='{"at": "é"}'),
    },
    Feature.NAMESPACES: {
        "tools": [_SPACE | {"tools": [_LOOK]}],
        "input": _exchange("function_call", arguments="{}", namespace="eye"),
    },
    Feature.ADDED_TOOLS: {
        "input": [{"type": "additional_tools", "role": "developer", "tools": [_LOOK]}, *HELLO]
    },
    Feature.CUSTOM_TOOLS: {"tools": [_CUSTOM], "input": _exchange("custom_tool_call", input="é")},
    Feature.GRAMMARS: {
        "tools": [_CUSTOM | _GRAMMAR, _SPACE | {"tools": [_CUSTOM]}],
        "input": _exchange("custom_tool_call", input="é", namespace="eye"),
    },
    Feature.AGENT_MESSAGES: {
        "input": [{"type": "agent_message", "content": _parts("input", "A", "B")}]
    },
    Feature.TOOL_SEARCH: {
        "tools": [{"type": "tool_search", "execution": "client"}],
        "input": [*HELLO, _SEARCH, _SEARCH | {"type": "tool_search_output", "tools": []}],
    },
    Feature.UNFINISHED: {"input": [*HELLO, _SAID | {"status": "incomplete"}]},
}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}


class _Samples(Samples[Habits]):
    routes = (RESPONSES.path,)

    async def habits_of_another_engine(self) -> Habits:
        return replace(_OF_ANY_ENGINE, merges_system=not await self._keeps_system_in_place())

    async def _habits_of_vllm(self) -> Habits | None:
        if not (response := await self._match(_PLAIN, Feature.TOOLS)):
            return None
        # A step has room for them all, and one after another they would each wait for a step.
        matches = await asyncio.gather(*(self._match(_WITH[f], f) for f in _WITH))
        features = {feature for feature, match in zip(_WITH, matches, strict=True) if match}
        features |= {Feature.FORMATS} if await self._leaves_formats_out() else set()
        refusal = await self._refusal(background=True, previous_response_id="resp_none")
        return Habits(
            frozenset(features),
            stores=refusal.get("param") != "background",
            reads_min_tokens=bool(await self._refusal(store=False, min_tokens=2)),
            defaults={name: response.get(name) for name in _SAMPLING},
        )

    async def _match(self, sample: Json, feature: Feature) -> Json | None:
        """The route's own response, if its prompt is the chat's."""
        sample = sample | self._common | {"max_output_tokens": 1, "store": False}
        response = await self._ask(RESPONSES.path, sample | {endings.ASKS_FOR_IDS: True})
        try:
            ids = RESPONSES.prompt_ids_in(response)
        except MALFORMED:
            # It was refused, or the model is gpt-oss, whose prompts are made otherwise.
            return None
        habits = Habits(frozenset((Feature.TOOLS, Feature.NAMESPACES, feature)))
        chat, _ = as_chat(Body(RESPONSES, msgspec.json.encode(sample)), habits)
        ours = await self._ask(CHAT.path, chat.fields | {"return_token_ids": True})
        return response if ours.get("prompt_token_ids") == ids else None

    async def _leaves_formats_out(self) -> bool:
        """Some renderers write a chat's schema into its prompt, and none does a response's."""
        chat = self._common | {"messages": HELLO}
        plain = (await self._ask("/tokenize", chat)).get("tokens")
        with_schema = await self._ask("/tokenize", chat | {"response_format": _SCHEMA})
        return bool(plain) and with_schema.get("tokens") == plain

    async def _refusal(self, **fields: object) -> Json:
        """Empty if it was served."""
        body = self._common | {"input": "Hello", "max_output_tokens": 1} | fields
        answer = await self._clear_answer(RESPONSES.path, body)
        try:
            return {} if answer.is_success else dict(answer.json()["error"])
        except MALFORMED:
            return {}


def _translate(body: Body, habits: Habits) -> tuple[Body, Form]:
    chat, callees = as_chat(body, habits)
    return chat, ResponseFromChat(body, callees, habits.defaults)


AS_CHAT = Translator("response", _Samples, _OF_ANY_ENGINE, _translate)

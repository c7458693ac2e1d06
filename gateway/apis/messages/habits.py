"""Finds out how a message has to be written as a chat for one backend, by trying samples on it."""

from dataclasses import dataclass, replace
from typing import Any

import httpx
import msgspec

from gateway.apis.body import Body
from gateway.apis.chat import CHAT
from gateway.apis.messages.api import COUNT_TOKENS, MESSAGES
from gateway.apis.messages.to_chat import Habits, as_chat
from gateway.backends.legs import Json
from gateway.http.client import is_unclear, json_of

# What holds for any engine but vLLM, before its template has been tried.
OF_ANY_ENGINE = Habits(loads_tools=True, ignores_no_tools=True, is_vllm=False)
_TIMEOUT = 60.0
_HELLO = [{"role": "user", "content": "Hello"}]
_REMINDER = [{"role": "system", "content": "Two"}]
_INLINE = {"system": "One", "messages": [*_HELLO, *_REMINDER, *_HELLO]}
_EVERYTHING = {
    "system": [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: a", "One", "Two")
    ],
    "tools": [{"name": "look", "description": "Looks.", "input_schema": {"properties": {}}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": text} for text in "AB"]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I had better look.", "signature": "s"},
                {"type": "text", "text": "Looking."},
                {"type": "tool_use", "id": "abcdefghi", "name": "look", "input": {"at": "é"}},
            ],
        },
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
        *_HELLO,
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
_REPLY = [{"role": "assistant", "content": "Hi"}]


@dataclass(frozen=True, slots=True)
class RouteSupport:
    has_route: bool
    counts_tokens: bool
    # `None` if its own route's prompts are not known to be ours.
    habits: Habits | None = None
    # False if a sample failed, so that they are tried again.
    is_final: bool = True


class Samples:
    """Its methods raise `httpx.HTTPError` if there was no clear answer."""

    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client, self._common = client, {"model": model}

    async def examine(self, is_one_vllm: bool) -> RouteSupport:
        try:
            if is_one_vllm and (habits := await self._habits_of_vllm()):
                return RouteSupport(True, True, habits)
            is_final = True
        except httpx.HTTPStatusError:
            is_final = False
        routes = [await self._post(route, {}) for route in (MESSAGES.path, COUNT_TOKENS)]
        has_route, counts = (answer.status_code not in (404, 405, 501) for answer in routes)
        # Some engines answer an empty body with 500, so only these say that it is not there.
        if any(answer.status_code in (408, 429, 502, 503, 504) for answer in routes):
            raise httpx.HTTPError("no clear answer")
        return RouteSupport(has_route, counts, None, is_final)

    async def habits_of_another_engine(self) -> Habits:
        """It cannot be asked for a prompt, so each sample is a chat of one token."""
        plain = await self._chat(_HELLO + _REPLY + _HELLO)
        if is_unclear(plain.status_code):
            raise httpx.HTTPError("no clear answer")
        # A template that refuses it gives any error. One that drops it gives no longer a prompt.
        inline = await self._chat(_HELLO + _REPLY + _REMINDER + _HELLO)
        sizes = [(json_of(a).get("usage") or {}).get("prompt_tokens") for a in (plain, inline)]
        keeps = inline.is_success and (sizes[0] is None or sizes[0] != sizes[1])
        takes_none = (await self._chat(_HELLO, reasoning_effort="none")).is_success
        return replace(OF_ANY_ENGINE, merges_system=not keeps, disabled_effort="none" * takes_none)

    async def _habits_of_vllm(self) -> Habits | None:
        if not await self._match(_EVERYTHING, [Habits()]):
            return None
        merges = await self._match(_INLINE, [Habits(True), Habits(False)])
        efforts = [Habits(disabled_effort=effort) for effort in ("low", "none")]
        effort = await self._match({"messages": _HELLO, "thinking": {"type": "disabled"}}, efforts)
        loads = await self._match(_LOADED, [Habits(merges_system=True, loads_tools=True)])
        empty = await self._match(
            {"messages": _HELLO, "tools": []}, [Habits(ignores_no_tools=True)]
        )
        return Habits(
            merges.merges_system if merges else None,
            effort.disabled_effort if effort else None,
            loads is not None,
            empty is not None,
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

    async def _chat(self, messages: list[Any], **more: str) -> httpx.Response:
        body = self._common | {"messages": messages, "max_tokens": 1} | more
        return await self._post(CHAT.path, body)

    async def _ask(self, path: str, body: Json) -> Json:
        answer = await self._post(path, body)
        return json_of(answer.raise_for_status() if is_unclear(answer.status_code) else answer)

    async def _post(self, path: str, body: Json) -> httpx.Response:
        return await self._client.post(path, content=msgspec.json.encode(body), timeout=_TIMEOUT)

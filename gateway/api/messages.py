"""Decides whether a /v1/messages request is served as a chat, or forwarded as it came.

As a chat it can move and fail over. But its prompt must be the very one that the backend's own
route would make, so samples are first counted both ways on that backend.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from gateway.backends.server import Server
from gateway.errors import bad_request
from gateway.http.client import is_unclear, json_of
from gateway.live.catalog import ServedModel
from gateway.prompts.body import Body, Route
from gateway.prompts.threads import off_the_loop
from gateway.prompts.translation import Habits, Untranslatable, as_chat

Json = dict[str, Any]

# A request waits this long for the samples, and is otherwise forwarded.
_PATIENCE, _TIMEOUT = 3.0, 60.0
_HELLO = [{"role": "user", "content": "Hello"}]
_INLINE = {"system": "One", "messages": [*_HELLO, {"role": "system", "content": "Two"}, *_HELLO]}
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


@dataclass(frozen=True, slots=True)
class Finding:
    has_route: bool
    # `None` if its prompts are not known to be ours.
    habits: Habits | None


# With no route of its own there is no other prompt to match.
_NO_ROUTE = Finding(False, Habits(merges_system=True, disabled_effort=""))
_FORWARD = Finding(True, None)


class MessagesRoute:
    def __init__(self, servers: dict[str, Server]) -> None:
        self._servers = servers
        # By fleet and model. A model is described anew whenever one of its backends changes.
        self._found: dict[tuple[str, str], tuple[ServedModel, asyncio.Task[Finding | None]]] = {}

    async def chat_for(self, body: Body, model: ServedModel) -> Body | None:
        finding = await self._finding(model)
        if (habits := finding.habits) is None or (finding.has_route and body.get("tools") == []):
            return None
        try:
            return await off_the_loop(lambda: as_chat(body, habits), body.size)
        except Untranslatable as error:
            if finding.has_route:
                return None
            raise bad_request(f"This engine has no /v1/messages, and {error}.") from None

    async def _finding(self, model: ServedModel) -> Finding:
        key = model.fleet.name, model.name
        known, task = self._found.get(key, (None, None))
        if task is None or known is not model or (task.done() and task.result() is None):
            servers = [self._servers[name] for name in model.fleet.eligible(model.name)]
            task = asyncio.create_task(_examine([each for each in servers if each.up], model))
            self._found[key] = model, task
        if not task.done():
            await asyncio.wait([task], timeout=_PATIENCE)
        return (task.done() and task.result()) or _FORWARD


async def _examine(servers: list[Server], model: ServedModel) -> Finding | None:
    """`None` if there was no clear answer."""
    if not servers:
        return None
    samples = _Samples(servers[0].client, model.name)
    try:
        is_one_vllm = model.dialect.has_seams and len({s.facts.version for s in servers}) == 1
        if not (is_one_vllm and await samples.matches(_EVERYTHING, [Habits()])):
            lacks_route = (await samples.post(Route.MESSAGES, {})).status_code in (404, 405)
            return _NO_ROUTE if lacks_route else _FORWARD
        merges = await samples.matches(_INLINE, [Habits(True), Habits(False)])
        efforts = [Habits(disabled_effort=effort) for effort in ("low", "none")]
        effort = await samples.matches(
            {"messages": _HELLO, "thinking": {"type": "disabled"}}, efforts
        )
        loads = await samples.matches(_LOADED, [Habits(merges_system=True, loads_tools=True)])
    except httpx.HTTPError:
        return None
    return Finding(
        True,
        Habits(
            merges.merges_system if merges else None,
            effort.disabled_effort if effort else None,
            loads is not None,
        ),
    )


class _Samples:
    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client, self._common = client, {"model": model}

    async def matches(self, sample: Json, candidates: list[Habits]) -> Habits | None:
        """The first whose prompt is as long as the route's own, unless another prompt is too."""
        route = f"{Route.MESSAGES}/count_tokens"
        count = json_of(await self.post(route, sample | self._common)).get("input_tokens")
        body = Body(Route.MESSAGES, msgspec.json.encode(sample | self._common | {"max_tokens": 1}))
        prompts: dict[tuple[int, ...], Habits] = {}
        for habits in candidates:
            ids = json_of(await self.post("/tokenize", as_chat(body, habits).fields)).get("tokens")
            if isinstance(ids, list) and len(ids) == count:
                prompts.setdefault(tuple(ids), habits)
        return next(iter(prompts.values())) if len(prompts) == 1 else None

    async def post(self, path: str, body: Json) -> httpx.Response:
        response = await self._client.post(
            path, content=msgspec.json.encode(body), timeout=_TIMEOUT
        )
        if is_unclear(response.status_code):
            raise httpx.HTTPError("no clear answer")
        return response

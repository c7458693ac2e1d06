"""Decides whether a /v1/messages request is served as a chat, or forwarded as it came.

As a chat it can move and fail over. But its prompt must be the very one that the backend's own
route would make, so samples are first counted both ways on that backend.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Generic, TypeVar

import httpx

from gateway.apis import MESSAGES
from gateway.apis.body import Body
from gateway.apis.messages.habits import OF_ANY_ENGINE, RouteSupport, Samples
from gateway.apis.messages.to_chat import Habits, Untranslatable, as_chat
from gateway.backends.calling import call_each
from gateway.errors import bad_request, no_backend
from gateway.live.catalog import ServedModel
from gateway.live.cluster import Cluster
from gateway.prompts.text import prompt_text
from gateway.prompts.threads import off_the_loop

Found = TypeVar("Found")

# A request waits this long for the samples, and then gets 503. If they have been answered before,
# it waits only briefly, and goes by those answers.
LONGEST_WAIT, _BRIEF_WAIT = 30.0, 3.0
_ASK_AGAIN = 0.25


class MessagesRoute:
    def __init__(self, cluster: Cluster) -> None:
        self._servers = cluster.servers
        self._findings, self._habits = _Asked[RouteSupport](cluster), _Asked[Habits](cluster)

    async def chat_for(self, body: Body, model: ServedModel, may_forward: bool) -> Body | None:
        """`None` if it is to be forwarded."""
        finding = await self._finding(model)
        if habits := finding.habits:
            with suppress(Untranslatable):
                return await off_the_loop(lambda: as_chat(body, habits), body.size)
        if finding.has_route and may_forward:
            return None
        return await self._for_another_engine(body, model)

    async def count(self, body: Body, model: ServedModel, cache: str) -> int | None:
        """`None` if the model's backends can count a message themselves."""
        if model.dialect.has_seams and not model.hides_engines:
            return None
        if (await self._finding(model)).counts_tokens:
            return None
        message = Body(MESSAGES, body.fields)
        message.set("max_tokens", 2**30)
        chat = await self._for_another_engine(message, model)
        text = await off_the_loop(lambda: prompt_text(chat), chat.size)
        # To render media, the backend would fetch it.
        can_ask = model.dialect.replays and not text.media_parts
        for name in model.fleet.least_loaded(model.name)[:1] if can_ask else ():
            asking = model.dialect.prompt_ids(model.name, chat.get)
            if ids := await call_each(self._servers[name].client, asking):
                return len(ids)
        return (await model.counter.count(chat, text, cache)).tokens

    async def _for_another_engine(self, body: Body, model: ServedModel) -> Body:
        # Its samples make the engine generate, and few requests depend on them.
        with suppress(Untranslatable):
            return await off_the_loop(lambda: as_chat(body, OF_ANY_ENGINE), body.size)
        habits = await self._habits.answer(model, Samples.habits_of_another_engine)
        try:
            return await off_the_loop(lambda: as_chat(body, habits), body.size)
        except Untranslatable as error:
            raise bad_request(f"This engine is sent a message as a chat, and {error}.") from None

    async def _finding(self, model: ServedModel) -> RouteSupport:
        def examine(samples: Samples) -> Awaitable[RouteSupport]:
            servers = [self._servers[name] for name in model.fleet.eligible(model.name)]
            versions = {server.facts.version for server in servers if server.up}
            return samples.examine(model.dialect.has_seams and len(versions) == 1)

        finding = await self._findings.answer(model, examine)
        if not finding.is_final:
            self._findings.ask_again(model)
        return finding


class _Asked(Generic[Found]):
    """What each model's backends answer to one question. Requests that come together share it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By fleet and model. A model is described anew whenever one of its backends changes.
        self._asking: dict[tuple[str, str], tuple[ServedModel, asyncio.Task[Found | None]]] = {}
        self._last: dict[tuple[str, str], Found] = {}

    def ask_again(self, model: ServedModel) -> None:
        self._asking.pop((model.fleet.name, model.name), None)

    async def answer(
        self, model: ServedModel, question: Callable[[Samples], Awaitable[Found]]
    ) -> Found:
        key = model.fleet.name, model.name
        known, task = self._asking.get(key, (None, None))
        if task is None or known is not model or (task.done() and task.result() is None):
            task = asyncio.create_task(self._keep_asking(model, question))
            self._asking[key] = model, task
        if not task.done():
            await asyncio.wait([task], timeout=_BRIEF_WAIT if key in self._last else LONGEST_WAIT)
        if task.done() and (found := task.result()) is not None:
            self._last[key] = found
        if key not in self._last:
            raise no_backend()
        return self._last[key]

    async def _keep_asking(
        self, model: ServedModel, question: Callable[[Samples], Awaitable[Found]]
    ) -> Found | None:
        began = monotonic()
        while monotonic() < began + LONGEST_WAIT:
            servers = [self._cluster.servers[name] for name in model.fleet.eligible(model.name)]
            for server in [server for server in servers if server.up]:
                with suppress(httpx.HTTPError):
                    return await question(Samples(server.client, model.name))
            if not (any(s.up for s in servers) or self._cluster.may_come_back(model.name)):
                break
            await asyncio.sleep(_ASK_AGAIN)
        return None

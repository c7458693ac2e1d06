"""Decides whether a message or a response is served as a chat, or forwarded as it came.

As a chat it can move and fail over. But its prompt must be the very one that the backend's own
route would make, so samples are first tried both ways on a backend.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Generic, TypeVar

import httpx

from gateway.apis.body import Body
from gateway.apis.form import Form
from gateway.apis.translating import Habits, RouteSupport, Translator, Untranslatable
from gateway.backends.dialects.base import Facts
from gateway.backends.server import Server
from gateway.errors import Refusal, bad_request, no_backend
from gateway.live.catalog import ServedModel
from gateway.live.cluster import Cluster
from gateway.prompts.threads import off_the_loop

Found = TypeVar("Found")

# A request waits this long for the samples. If they have been answered before, it waits only
# briefly, and goes by those answers.
LONGEST_WAIT, _BRIEF_WAIT = 30.0, 3.0
_ASK_AGAIN = 0.25


class AsChats(Generic[Habits]):
    def __init__(self, cluster: Cluster, translator: Translator[Habits]) -> None:
        self._cluster, self._translator = cluster, translator
        self._findings = _Asked[RouteSupport[Habits]](cluster)
        self._habits = _Asked[Habits](cluster)

    async def chat_for(
        self, body: Body, model: ServedModel, may_forward: bool
    ) -> tuple[Body, Form] | None:
        """`None` if it is to be forwarded."""
        if (finding := await self._finding(model)) is None:
            if model.dialect.has_seams and may_forward:
                return None
            raise no_backend()
        if finding.habits:
            with suppress(Untranslatable):
                return await self._translate(body, finding.habits)
        if body.api.path not in finding.routes or not may_forward:
            return await self._for_another_engine(body, model)
        if body.api.path in model.dialect.hides_aborts_on:
            with suppress(Refusal):
                return await self._for_another_engine(body, model)
        return None

    async def _for_another_engine(self, body: Body, model: ServedModel) -> tuple[Body, Form]:
        def ask(server: Server) -> Awaitable[Habits]:
            return translator.samples(server.client, model.name).habits_of_another_engine()

        translator = self._translator
        # Its samples make the engine generate, and few requests depend on them.
        with suppress(Untranslatable):
            return await self._translate(body, translator.of_any_engine)
        if (habits := await self._habits.answer(model, ask)) is None:
            raise no_backend()
        try:
            return await self._translate(body, habits)
        except Untranslatable as error:
            message = f"This engine is sent a {translator.noun} as a chat, and {error}."
            raise bad_request(message) from None

    def _translate(self, body: Body, habits: Habits) -> Awaitable[tuple[Body, Form]]:
        return off_the_loop(lambda: self._translator.translate(body, habits), body.size)

    async def _finding(self, model: ServedModel) -> RouteSupport[Habits] | None:
        def examine(server: Server) -> Awaitable[RouteSupport[Habits]]:
            versions = _versions(_up(self._cluster, model))
            samples = self._translator.samples(server.client, model.name)
            return samples.examine(model.dialect.has_seams and len(versions) == 1)

        finding = await self._findings.answer(model, examine)
        if finding and not finding.is_final:
            self._findings.ask_again(model)
        return finding


@dataclass(slots=True)
class _Asking(Generic[Found]):
    task: asyncio.Task[Found | None]
    # A model is described anew whenever any backend changes, and a backend when it comes back.
    model: ServedModel
    facts: dict[str, Facts]
    versions: set[str | None]

    @property
    def has_failed(self) -> bool:
        return self.task.done() and bool(self.task.exception() or self.task.result() is None)


class _Asked(Generic[Found]):
    """What each model's backends answer to one question. Requests that come together share it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By fleet and model.
        self._asking: dict[tuple[str, str], _Asking[Found]] = {}
        self._last: dict[tuple[str, str], Found] = {}

    def ask_again(self, model: ServedModel) -> None:
        key = model.fleet.name, model.name
        if key in self._asking and self._asking[key].task.done():
            del self._asking[key]

    async def answer(
        self, model: ServedModel, question: Callable[[Server], Awaitable[Found]]
    ) -> Found | None:
        key = model.fleet.name, model.name
        asking = self._asking.get(key)
        has_failed = asking is None or asking.has_failed
        if asking is None or has_failed or asking.model is not model:
            servers, known = _up(self._cluster, model), asking.facts if asking else {}
            new = {server.name for server in servers if known.get(server.name) is not server.facts}
            # The loss of a backend changes nothing, and is no time to send the others samples.
            if asking is None or has_failed or new or _versions(servers) != asking.versions:
                task = asyncio.create_task(self._keep_asking(model, question, new))
                facts = {server.name: server.facts for server in servers}
                asking = self._asking[key] = _Asking(task, model, facts, _versions(servers))
            asking.model = model
        if not (task := asking.task).done():
            await asyncio.wait([task], timeout=_BRIEF_WAIT if key in self._last else LONGEST_WAIT)
        if task.done() and (found := task.result()) is not None:
            self._last[key] = found
        return self._last.get(key)

    async def _keep_asking(
        self, model: ServedModel, question: Callable[[Server], Awaitable[Found]], new: set[str]
    ) -> Found | None:
        """A new backend is asked first, since the others are likely to become like it."""
        began = monotonic()
        while monotonic() < began + LONGEST_WAIT:
            servers = _up(self._cluster, model)
            for server in sorted(servers, key=lambda server: server.name not in new):
                with suppress(httpx.HTTPError):
                    return await question(server)
            if not (servers or self._cluster.may_come_back(model.name)):
                break
            await asyncio.sleep(_ASK_AGAIN)
        return None


def _up(cluster: Cluster, model: ServedModel) -> list[Server]:
    servers = [cluster.servers[name] for name in sorted(model.fleet.eligible(model.name))]
    return [server for server in servers if server.up]


def _versions(servers: list[Server]) -> set[str | None]:
    return {server.facts.version for server in servers}

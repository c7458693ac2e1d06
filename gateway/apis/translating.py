"""What the APIs that are served as a chat have in common, on a request's way in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import httpx
import msgspec

from gateway.apis.body import Body
from gateway.apis.chat import CHAT
from gateway.apis.fields import require_few_parts
from gateway.apis.form import Form
from gateway.backends.legs import Json
from gateway.http.client import is_unclear, json_of

# The steps of an API's translation that depend on a server's chat template or version.
Habits = TypeVar("Habits")

# Claude Code sends a line that begins so, with a new value each time. vLLM takes it out of a chat.
BILLING = "x-anthropic-billing-header"
HELLO = [{"role": "user", "content": "Hello"}]
REMINDER = [{"role": "system", "content": "Two"}]
_REPLY = [{"role": "assistant", "content": "Hi"}]
_TIMEOUT = 60.0


class Untranslatable(Exception):
    """It is wrong, or has a part that we cannot be sure of. The message names that part."""


def typed_field(body: Body, name: str, kind: Any) -> Any:
    """`None` if it is absent."""
    require_few_parts(raw := body.fields.get(name, b"null"))
    try:
        return msgspec.json.decode(raw, type=kind | None)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Untranslatable(f"{name}: {error!s:.200}") from None


def chat_of(body: Body, same: frozenset[str], fields: Json) -> Body:
    """It has the body's own bytes for the fields that mean the `same` in a chat."""
    fields = fields | ({"stream_options": {"include_usage": True}} if body.streamed else {})
    kept = {name: raw for name, raw in body.fields.items() if name in same}
    return Body(CHAT, kept | {k: msgspec.Raw(msgspec.json.encode(v)) for k, v in fields.items()})


@dataclass(frozen=True, slots=True)
class RouteSupport(Generic[Habits]):
    # Those of the API's routes that the engine has.
    routes: tuple[str, ...]
    # `None` if its own route's prompts are not known to be ours.
    habits: Habits | None = None
    # False if a sample failed, so that they are tried again.
    is_final: bool = True


class Samples(ABC, Generic[Habits]):
    """Finds out how one backend needs a request written as a chat, by trying samples on it.

    Its methods raise `httpx.HTTPError` if there was no clear answer.
    """

    routes: tuple[str, ...]

    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self._client, self._common = client, {"model": model}

    async def examine(self, is_one_vllm: bool) -> RouteSupport[Habits]:
        try:
            if is_one_vllm and (habits := await self._habits_of_vllm()):
                return RouteSupport(self.routes, habits)
            is_final = True
        except httpx.HTTPStatusError:
            is_final = False
        statuses = {route: (await self._post(route, {})).status_code for route in self.routes}
        # Some engines answer an empty body with 500, so only these say that it is not there.
        if any(status in (408, 429, 502, 503, 504) for status in statuses.values()):
            raise httpx.HTTPError("no clear answer")
        found = [route for route, status in statuses.items() if status not in (404, 405, 501)]
        return RouteSupport(tuple(found), None, is_final)

    @abstractmethod
    async def habits_of_another_engine(self) -> Habits:
        """It cannot be asked for a prompt, so each sample is a chat of one token."""

    @abstractmethod
    async def _habits_of_vllm(self) -> Habits | None: ...

    async def _keeps_system_in_place(self) -> bool:
        plain = await self._chat(HELLO + _REPLY + HELLO)
        if is_unclear(plain.status_code):
            raise httpx.HTTPError("no clear answer")
        # A template that refuses it gives any error. One that drops it gives no longer a prompt.
        inline = await self._chat(HELLO + _REPLY + REMINDER + HELLO)
        sizes = [(json_of(a).get("usage") or {}).get("prompt_tokens") for a in (plain, inline)]
        return inline.is_success and (sizes[0] is None or sizes[0] != sizes[1])

    async def _chat(self, messages: list[Any], **more: str) -> httpx.Response:
        body = self._common | {"messages": messages, "max_tokens": 1} | more
        return await self._post(CHAT.path, body)

    async def _ask(self, path: str, body: Json) -> Json:
        return json_of(await self._clear_answer(path, body))

    async def _clear_answer(self, path: str, body: Json) -> httpx.Response:
        answer = await self._post(path, body)
        return answer.raise_for_status() if is_unclear(answer.status_code) else answer

    async def _post(self, path: str, body: Json) -> httpx.Response:
        return await self._client.post(path, content=msgspec.json.encode(body), timeout=_TIMEOUT)


@dataclass(frozen=True, slots=True)
class Translator(Generic[Habits]):
    # What one of its requests is called.
    noun: str
    samples: type[Samples[Habits]]
    # What holds for any engine but vLLM, before its template has been tried.
    of_any_engine: Habits
    # Gives the chat, and what writes that chat's answer. It may raise `Untranslatable`.
    translate: Callable[[Body, Habits], tuple[Body, Form]]

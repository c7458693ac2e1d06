"""Engines that differ from the plain dialect in only a line or two."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import httpx

from gateway.backends.dialects.base import Dialect, Facts, short_text, whole
from gateway.backends.dialects.llama_cpp import LlamaCpp
from gateway.backends.faults import Fault
from gateway.backends.legs import Json
from gateway.errors import Refusal, bad_request
from gateway.http.client import get_json

# MLX's name for the model that it was started with.
_MLX_DEFAULT = "default_model"
_WOULD_EVICT = (
    "MLX would load it in place of the model that it runs. "
    f"Ask for `{_MLX_DEFAULT}`, or add this one to `models` in the gateway's config."
)


class Ollama(Dialect):
    name = "ollama"
    health_path = "/api/version"
    # OLLAMA_NUM_PARALLEL's default, which it does not report.
    slots = 1
    takes_stream_options = True
    may_read_salt = False

    async def recognises(self, client: httpx.AsyncClient, owner: Any) -> bool:
        return "version" in await get_json(client, self.health_path)

    async def describe(self, client: httpx.AsyncClient, facts: Facts) -> None:
        facts.version = short_text((await get_json(client, self.health_path)).get("version"))

    def other_names(self, model: str) -> list[str]:
        return [model.removesuffix(":latest")] if model.endswith(":latest") else []


class Tgi(Dialect):
    name = "tgi"
    slots = 128
    one_model = takes_stream_options = any_model_name = True
    may_read_salt = False

    async def recognises(self, client: httpx.AsyncClient, owner: Any) -> bool:
        return "max_concurrent_requests" in await get_json(client, "/info")

    async def describe(self, client: httpx.AsyncClient, facts: Facts) -> None:
        info = await get_json(client, "/info")
        facts.version = short_text(info.get("version"))
        facts.slots = whole(info.get("max_concurrent_requests"))
        facts.loads_models = False
        facts.context = whole(info.get("max_total_tokens"))


class Mlx(Dialect):
    name = "mlx"
    # --decode-concurrency's default, which it does not report.
    slots = 32
    naming_advice = (
        f"MLX does not tell the name of its model: ask for `{_MLX_DEFAULT}`, "
        "or give that one an alias in the gateway's config."
    )
    takes_stream_options = True
    may_read_salt = False

    async def recognises(self, client: httpx.AsyncClient, owner: Any) -> bool:
        is_like_it = owner is None and await get_json(client, "/health") == {"status": "ok"}
        # So is llama.cpp's router, while it has no model.
        return is_like_it and not await get_json(client, "/props")

    def choose_models(self, facts: Facts, cards: dict[str, Json], named: Collection[str]) -> None:
        """It lists the sharded models in its cache, and its own if that was given by its path."""
        own = [name for name in cards if name.startswith("/") or len(cards) == 1]
        served = {name: card for name, card in cards.items() if name in own or name in named}
        facts.models = {_MLX_DEFAULT: {"id": _MLX_DEFAULT}} | served
        facts.withheld = dict.fromkeys(cards.keys() - facts.models.keys(), _WOULD_EVICT)

    def check(self, given: Callable[[str], Any]) -> None:
        # It would generate nothing more, for anyone, until it was restarted.
        if given("prompt") in ("", []):
            raise bad_request("prompt must not be empty on MLX.", "prompt")
        for name, flag in (("adapters", "--adapter-path"), ("draft_model", "--draft-model")):
            if given(name) is not None:
                why = f"MLX would unload the model that it runs. Start it with {flag}"
                raise bad_request(f"{name} cannot be set in a request: {why}.", name)

    def meaning_of_404(self, refusal: Refusal) -> Refusal | Fault:
        """It gives that status to whatever goes wrong before it generates."""
        is_dead = refusal.message == "generation thread died"
        return Fault.ERROR if is_dead else replace(refusal, status=400)


class Dynamo(Dialect):
    """Its frontend routes among workers of its own."""

    name = "dynamo"
    owners = ("nvidia",)
    opaque = takes_stream_options = True


class Balancer(Dialect):
    """Any URL that hides several engines. It cannot be recognised, so it has to be declared."""

    name = "balancer"
    opaque = True

    def own_cache(self, card: Json, route: str, salt: str) -> Json:
        is_llama_cpp = card.get("owned_by") in LlamaCpp.owners
        return LlamaCpp().own_cache(card, route, salt) if is_llama_cpp else {}

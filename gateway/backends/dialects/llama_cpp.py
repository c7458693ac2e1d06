"""llama.cpp's server."""

from typing import Any

import httpx

from gateway.backends.client import get_json, try_post
from gateway.backends.dialects.base import Dialect, Facts, Json, short_text, token_ids, whole
from gateway.backends.metrics_text import largest
from gateway.config import BackendSettings


class LlamaCpp(Dialect):
    name = "llama.cpp"
    slots = 1
    one_model = takes_stream_options = replays = any_model_name = True

    async def recognises(self, client: httpx.AsyncClient, owner: Any) -> bool:
        return bool(owner == "llamacpp")

    async def describe(
        self, client: httpx.AsyncClient, facts: Facts, backend: BackendSettings, rank: int | None
    ) -> None:
        props = await get_json(client, "/props")
        facts.version = short_text(props.get("build_info"))
        facts.slots = whole(props.get("total_slots")) or self.slots
        facts.has_metrics = bool(props.get("endpoint_metrics"))
        if isinstance(defaults := props.get("default_generation_settings"), dict):
            facts.context = whole(defaults.get("n_ctx"))

    def load(self, metrics: str, facts: Facts) -> tuple[float | None, int | None]:
        running = largest(metrics, "llamacpp:requests_processing")
        waiting = largest(metrics, "llamacpp:requests_deferred") or 0
        return None, None if running is None else int(running + waiting)

    def own_cache(self, salt: str) -> Json:
        # It has no salt, so the only cache of one's own is none.
        return {"cache_prompt": False}

    async def render(self, client: httpx.AsyncClient, body: bytes, model: str) -> str | None:
        prompt = (await try_post(client, "/apply-template", content=body)).get("prompt")
        return prompt if isinstance(prompt, str) else None

    async def tokenize(
        self, client: httpx.AsyncClient, model: str, text: str, rendered: bool
    ) -> list[int] | None:
        request = {"model": model, "content": text, "add_special": True, "parse_special": True}
        return token_ids((await try_post(client, "/tokenize", json=request)).get("tokens"))

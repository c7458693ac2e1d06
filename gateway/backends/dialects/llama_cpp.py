"""llama.cpp's server."""

from collections.abc import Callable
from typing import Any

import httpx

from gateway.backends.dialects.base import (
    Dialect,
    Facts,
    chat_fields,
    only_prompt,
    short_text,
    token_ids,
    whole,
)
from gateway.backends.legs import Asking, Json, ask
from gateway.backends.metrics_text import count
from gateway.http.client import get_json
from gateway.scheduling.types import Load


class LlamaCpp(Dialect):
    name = "llama.cpp"
    owners = ("llamacpp",)
    slots = 1
    one_model = takes_stream_options = replays = any_model_name = True
    may_read_salt = False

    async def describe(self, client: httpx.AsyncClient, facts: Facts) -> None:
        props = await get_json(client, "/props")
        facts.version = short_text(props.get("build_info"))
        if props.get("role") == "router":
            facts.dialect, facts.opaque = Router(), True
            return
        facts.slots, facts.loads_models = whole(props.get("total_slots")), False
        facts.has_metrics = bool(props.get("endpoint_metrics"))
        if isinstance(defaults := props.get("default_generation_settings"), dict):
            facts.context = whole(defaults.get("n_ctx"))

    async def name_weights(self, client: httpx.AsyncClient, facts: Facts) -> str:
        # Its name is an alias, or only that of its file. Another quantisation has another size.
        path = (await get_json(client, "/props")).get("model_path") or ""
        meta = facts.models[facts.base_model].get("meta")
        return f"{path!s:.500} {meta.get('size') if isinstance(meta, dict) else ''!s:.20}".strip()

    def load(self, metrics: str, facts: Facts) -> Load:
        running = count(metrics, "llamacpp:requests_processing")
        return Load(None, running, count(metrics, "llamacpp:requests_deferred") or 0)

    def own_cache(self, card: Json, route: str, salt: str) -> Json:
        """It has no salt, so one's only own cache is none. Its /v1/messages drops the field."""
        return {} if route == "/v1/messages" else {"cache_prompt": False}

    def counting_each_event(self, stream_options: Json) -> Json:
        return {"stream_options": stream_options, "timings_per_token": True}

    def take_count(self, chunk: Json) -> int | None:
        # The last event has its timings whether or not they were asked for.
        is_last = all(choice.get("finish_reason") for choice in chunk.get("choices") or ())
        timings = None if is_last else chunk.pop("timings", None)
        return whole(timings.get("predicted_n")) if timings else None

    def prompt_ids(self, model: str, given: Callable[[str], Any]) -> Asking[list[int] | None]:
        prompt = only_prompt(given)
        if given("messages") is not None:
            rendered = yield from ask("/apply-template", chat_fields(model, given))
            prompt = rendered.get("prompt")
        return (yield from _tokenize(model, prompt, True)) if isinstance(prompt, str) else None

    def tokenize_each(self, model: str, texts: list[str]) -> Asking[list[int] | None]:
        return _tokenize(model, texts, False)

    def detokenize(self, model: str, ids: list[int]) -> Asking[str | None]:
        answer = yield from ask("/detokenize", {"model": model, "tokens": ids})
        return answer["content"] if isinstance(answer.get("content"), str) else None


def _tokenize(model: str, content: str | list[str], is_prompt: bool) -> Asking[list[int] | None]:
    request = {"model": model, "content": content, "add_special": is_prompt, "parse_special": True}
    return token_ids((yield from ask("/tokenize", request)).get("tokens"))


class Router(LlamaCpp):
    """Started with no model, it runs a server with slots of its own for each model asked for."""

    slots = Dialect.slots
    one_model = False

    async def name_weights(self, client: httpx.AsyncClient, facts: Facts) -> str:
        return ""

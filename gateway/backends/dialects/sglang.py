"""SGLang."""

from collections.abc import Callable, Collection
from typing import Any

import httpx

from gateway.backends.dialects.base import (
    Dialect,
    Facts,
    ProbeFailed,
    chat_fields,
    only_prompt,
    short_text,
    token_ids,
    whole,
)
from gateway.backends.legs import Asking, Json, ask
from gateway.backends.metrics_text import count, share
from gateway.http.client import get_json
from gateway.scheduling.types import Load

# Only newer versions take a salt on /v1/messages, and none does for embeddings or scores.
_SALTED = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class Sglang(Dialect):
    name = "sglang"
    owners = ("sglang",)
    # Its /health generates a token, which would wait behind any long prefill.
    health_path = "/v1/models"
    one_model = takes_stream_options = replays = any_model_name = True
    chat_ids_field = "input_ids"
    completion_limit = 16
    hides_aborts_on = ("/v1/messages",)

    def choose_models(self, facts: Facts, cards: dict[str, Json], named: Collection[str]) -> None:
        # It lists an adapter by its own name, but runs the base model unless asked for both.
        facts.models = {
            f"{card['parent']}:{name}" if card.get("parent") else name: card
            for name, card in cards.items()
        }

    async def describe(self, client: httpx.AsyncClient, facts: Facts) -> None:
        info = await get_json(client, "/server_info") or await get_json(client, "/get_server_info")
        if (mode := info.get("disaggregation_mode")) in ("prefill", "decode"):
            raise ProbeFailed(
                f"it is a {mode}-only SGLang worker, which cannot answer by itself; "
                "list SGLang's router in its place, with `engine: balancer`"
            )
        facts.version = short_text(info.get("version"))
        facts.opaque = (whole(info.get("dp_size")) or 1) > 1
        facts.kv_tokens = whole(info.get("max_total_num_tokens"))
        facts.chunk_size = whole(info.get("chunked_prefill_size"))
        facts.decodes_in_prefill = bool(info.get("enable_mixed_chunk"))
        facts.slots = _slots(info)
        facts.loads_models = bool(info.get("enable_lora"))
        facts.caches_prefixes = not info.get("disable_radix_cache")
        facts.has_metrics = bool(info.get("enable_metrics"))

    async def name_weights(self, client: httpx.AsyncClient, facts: Facts) -> str:
        # Its `root` only repeats the served name, and it can load other weights while it runs.
        info = await get_json(client, "/model_info") or await get_json(client, "/get_model_info")
        return " ".join(f"{info[k]!s:.500}" for k in ("model_path", "weight_version") if k in info)

    def load(self, metrics: str, facts: Facts) -> Load:
        return Load(
            share(metrics, "sglang:token_usage"),
            count(metrics, "sglang:num_running_reqs"),
            count(metrics, "sglang:num_queue_reqs") or 0,
        )

    def own_cache(self, card: Json, route: str, salt: str) -> Json:
        return {"cache_salt": salt} if route in _SALTED else {}

    def counting_each_event(self, stream_options: Json) -> Json:
        return {"stream_options": stream_options | {"continuous_usage_stats": True}}

    def take_count(self, chunk: Json) -> int | None:
        if not (chunk.get("choices") and (usage := chunk.get("usage"))):
            return None
        chunk["usage"] = None
        return whole(usage.get("completion_tokens"))

    def prompt_ids(self, model: str, given: Callable[[str], Any]) -> Asking[list[int] | None]:
        is_chat = given("messages") is not None
        body = chat_fields(model, given) if is_chat else {"prompt": only_prompt(given)}
        answer = yield from ask("/tokenize", body | {"model": model})
        return token_ids(answer.get("tokens"))

    def tokenize_each(self, model: str, texts: list[str]) -> Asking[list[int] | None]:
        request = {"model": model, "prompt": texts, "add_special_tokens": False}
        lists = (yield from ask("/tokenize", request)).get("tokens")
        if not (isinstance(lists, list) and all(isinstance(each, list) for each in lists)):
            return None
        return token_ids([token for each in lists for token in each])

    def detokenize(self, model: str, ids: list[int]) -> Asking[str | None]:
        request = {"model": model, "tokens": ids, "skip_special_tokens": False}
        text = (yield from ask("/detokenize", request)).get("text")
        return text if isinstance(text, str) else None


def _slots(info: Json) -> int | None:
    """The flag is null unless it was given, and the scheduler may allow fewer than it says."""
    match info.get("internal_states"):
        case [{"effective_max_running_requests_per_dp": slots}, *_]:
            return whole(slots)
    return whole(info.get("max_running_requests"))

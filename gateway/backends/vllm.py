"""Finds out what a backend is and can do, from its URL alone."""

import re
from dataclasses import dataclass, field
from typing import Any

import httpx

from gateway.backends import nixl
from gateway.backends.metrics_text import samples

# A probe that generates a token waits behind whatever the backend is prefilling.
_GENERATE_TIMEOUT = 60.0
_PROBE_IDS = [11, 12, 13]


class ProbeFailed(Exception):
    pass


@dataclass
class Facts:
    # The backend's own entries in /v1/models, by name.
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    version: str | None = None
    kv_tokens: int | None = None
    caches_prefixes: bool = True
    speculative: bool = False
    # Whether a chat can be continued from token ids.
    resumes_chat: bool = False
    why_no_transfer: str | None = None
    # Left by the probe for a connector, to be freed through another backend.
    probe_lease: nixl.Lease | None = None

    def max_model_len(self, model: str) -> int | None:
        card = self.models.get(model, {})
        length = card.get("max_model_len") or self.models.get(card.get("parent", ""), {}).get(
            "max_model_len"
        )
        return length if isinstance(length, int) else None


async def discover(name: str, client: httpx.AsyncClient) -> Facts:
    """Raises `ProbeFailed` or `httpx.HTTPError` if the backend cannot serve."""
    facts = Facts(models=await list_models(client))
    version = _json(await client.get("/version")).get("version")
    facts.version = version[:40] if isinstance(version, str) else None
    metrics = await client.get("/metrics")
    text = metrics.text if metrics.is_success else ""
    _read_cache_config(facts, text)
    facts.speculative = "vllm:spec_decode_" in text
    model = next(iter(facts.models))
    if facts.version is None:
        facts.why_no_transfer = "it gives no vLLM version"
        return facts
    facts.resumes_chat = await _resumes_chat(client, model)
    if tuple(map(int, re.findall(r"\d+", facts.version)[:2])) < nixl.OLDEST_SAFE_VERSION:
        facts.why_no_transfer = "it runs a vLLM older than 0.35, where a hand-off is not safe"
    elif "vllm:nixl_" not in text:
        body = {"model": model, "prompt": _PROBE_IDS, "max_tokens": 1}
        answer = await _generate(client, "/v1/completions", body, nixl.EXPORT)
        facts.probe_lease = nixl.Lease.from_answer(name, answer.get("kv_transfer_params"))
        if facts.probe_lease is None:
            facts.why_no_transfer = "it has no NIXL connector (see --kv-transfer-config)"
    return facts


async def list_models(client: httpx.AsyncClient) -> dict[str, dict[str, Any]]:
    response = await client.get("/v1/models")
    if response.status_code in (401, 403):
        raise ProbeFailed("it refuses our key (see --backend-key)")
    cards = _json(response).get("data")
    cards = [c for c in cards if isinstance(c, dict)] if isinstance(cards, list) else []
    models = {card["id"]: card for card in cards if isinstance(card.get("id"), str)}
    if not models:
        raise ProbeFailed(f"/v1/models lists no model (HTTP {response.status_code})")
    return models


async def count_tokens(client: httpx.AsyncClient, body: bytes, timeout: float) -> int | None:
    count = (await _post(client, "/tokenize", content=body, timeout=timeout)).get("count")
    return count if isinstance(count, int) else None


async def detokenize(client: httpx.AsyncClient, model: str, ids: list[int]) -> str | None:
    text = (await _post(client, "/detokenize", json={"model": model, "tokens": ids})).get("prompt")
    return text if isinstance(text, str) else None


def _read_cache_config(facts: Facts, text: str) -> None:
    for labels, _ in samples(text, "vllm:cache_config_info")[:1]:
        number = {key: int(v) for key, v in labels.items() if re.fullmatch(r"[0-9]{1,12}", v)}
        by_blocks = number.get("block_size", 0) * number.get("num_gpu_blocks", 0)
        facts.kv_tokens = number.get("kv_cache_size_tokens") or by_blocks or None
        facts.caches_prefixes = labels.get("enable_prefix_caching") != "False"


async def _resumes_chat(client: httpx.AsyncClient, model: str) -> bool:
    """A vLLM that does not know the field ignores it, and would start the answer again."""
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": model, "messages": messages, "max_tokens": 1, "return_token_ids": True}
    answer = await _generate(client, "/v1/chat/completions", body, {"prompt_token_ids": _PROBE_IDS})
    return answer.get("prompt_token_ids") == _PROBE_IDS


async def _generate(
    client: httpx.AsyncClient, path: str, body: dict[str, Any], params: dict[str, Any]
) -> dict[str, Any]:
    body = body | {"kv_transfer_params": params}
    return _json(await client.post(path, json=body, timeout=_GENERATE_TIMEOUT))


async def _post(client: httpx.AsyncClient, path: str, **arguments: Any) -> dict[str, Any]:
    try:
        return _json(await client.post(path, **arguments))
    except httpx.HTTPError:
        return {}


def _json(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json() if response.is_success else None
    except (ValueError, RecursionError):
        body = None
    return body if isinstance(body, dict) else {}

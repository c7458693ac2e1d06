"""How a request is kept out of the prefixes that other tenants have left on a backend.

Where the engine is unknown or hidden, a probe finds out whether a salt reaches it. Routers drop the
fields that they do not know: SGLang's drops the salt from chats, and vLLM's from embeddings.
"""

import asyncio

import httpx

from gateway.backends.legs import Json
from gateway.backends.server import Server
from gateway.errors import no_backend
from gateway.http.client import is_unclear

_TIMEOUT = 60.0
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_TEXT, _PAIR = {"input": "Hi"}, {"text_1": "Hi", "text_2": "Hi"}
_SEARCH = {"query": "Hi", "documents": ["Hi"]}
_SAMPLES: dict[str, Json] = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages"), _CHAT),
    "/v1/chat/completions/batch": _CHAT | {"messages": [_CHAT["messages"]]},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "store": False},
    **dict.fromkeys(("/v1/embeddings", "/classify", "/pooling"), _TEXT),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _SEARCH),
    **dict.fromkeys(("/score", "/v1/score"), _PAIR),
}


async def own_cache(server: Server, model: str, route: str, salt: str) -> Json | None:
    """The fields to send, or `None` if none would do it. Raises a 503 if that is not clear."""
    facts = server.facts
    fields = facts.dialect.own_cache(facts.models.get(model, {}), route, salt)
    if fields and not (facts.opaque and "cache_salt" in fields):
        return fields
    if not facts.caches_prefixes:
        return {}
    if not (facts.opaque or facts.dialect.may_read_salt):
        return None
    asked = facts.reads_salt.get((model, route))
    if asked is None or (asked.done() and asked.result() is None):
        asked = asyncio.create_task(_reads_salt(server.client, model, route))
        facts.reads_salt[model, route] = asked
    if (reads := await asyncio.shield(asked)) is None:
        raise no_backend()
    return {"cache_salt": salt} if reads else None


async def _reads_salt(client: httpx.AsyncClient, model: str, route: str) -> bool | None:
    """An engine that reads it refuses one of a wrong type. `None` if that was not clear."""
    if route not in _SAMPLES:
        return False
    statuses = []
    for salt in ("probe", [1]):
        body = _SAMPLES[route] | {"model": model, "cache_salt": salt}
        try:
            statuses.append((await client.post(route, json=body, timeout=_TIMEOUT)).status_code)
        except httpx.HTTPError:
            return None
    right, wrong = statuses
    # A route that is not there caches nothing.
    if right in (404, 405, 501):
        return True
    return None if any(map(is_unclear, statuses)) else right < 300 and wrong >= 400

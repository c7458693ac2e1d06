"""A prompt's token ids, for the slices and pulls that fill a prefix cache ahead of the request."""

from array import array
from collections.abc import Sequence

import httpx

from gateway.http.client import json_of
from gateway.prompts.counting import tokenize_body
from gateway.relay.answer import Check, Json
from gateway.relay.commands import Ask
from gateway.relay.faults import MALFORMED
from gateway.relay.request import Request


class PromptIds:
    def __init__(self, request: Request) -> None:
        self._body = request.body
        self._ids: Sequence[int] = ()

    def find(self, backend: str) -> Check[Sequence[int]]:
        """Empty if the backend does not give them."""
        if not self._ids:
            self._ids = yield Ask(backend, self._tokenize)
        return self._ids

    def completion(self, ids: Sequence[int]) -> Json:
        """What prefills those ids, in the part of the cache that the request will read."""
        fields = self._body.fields
        scope = {name: fields[name] for name in ("model", "cache_salt") if name in fields}
        return scope | {"prompt": list(ids), "max_tokens": 1}

    async def _tokenize(self, client: httpx.AsyncClient) -> Sequence[int]:
        body = self._body
        try:
            if not body.is_chat and isinstance(ids := body.get("prompt"), list):
                return array("i", ids)
            answer = await client.post("/tokenize", content=tokenize_body(body))
            return array("i", json_of(answer)["tokens"])
        except (httpx.HTTPError, *MALFORMED):
            return ()

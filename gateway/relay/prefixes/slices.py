"""Prefills a prompt in parts, each a completion of one token that fills the backend's prefix cache.

The request itself follows unchanged. So a slice that is evicted, or whose ids are not quite the
prompt's, costs time but cannot change the answer.
"""

from collections.abc import Sequence
from functools import partial

import httpx
import msgspec

from gateway.http.client import is_unclear, json_of
from gateway.relay.answer import Check
from gateway.relay.commands import Ask, EndSlice
from gateway.relay.faults import MALFORMED, Fault, judge_error, token_count
from gateway.relay.prefixes.prompt_ids import PromptIds
from gateway.relay.request import Request


class Slices:
    def __init__(self, request: Request, ids: PromptIds) -> None:
        self._request, self._ids = request, ids

    def prefill(self, backend: str, end: int) -> Check[EndSlice | Fault]:
        ids = yield from self._ids.find(backend)
        if end >= len(ids):
            return EndSlice(None, declined=True)
        result: EndSlice | Fault = yield Ask(backend, partial(self._complete, ids[:end]))
        if isinstance(result, EndSlice) and self._request.cached_before_slices is None:
            self._request.cached_before_slices = result.cached
        return result

    async def _complete(self, ids: Sequence[int], client: httpx.AsyncClient) -> EndSlice | Fault:
        data = msgspec.json.encode(self._ids.completion(ids))
        try:
            # The driver's clock watches it, as it would a leg.
            response = await client.post("/v1/completions", content=data, timeout=None)
            if is_unclear(response.status_code):
                cause = judge_error(response.status_code, response.json())
                return cause if isinstance(cause, Fault) else Fault.ERROR
            if response.is_error:
                return EndSlice(None, declined=True)  # The request itself will be told why.
            details = json_of(response)["usage"].get("prompt_tokens_details")
            return EndSlice(token_count(details["cached_tokens"]) if details else None)
        except httpx.HTTPError as error:
            return Fault.UNREACHABLE if isinstance(error, httpx.ConnectError) else Fault.LOST
        except MALFORMED:
            return Fault.BAD_DATA

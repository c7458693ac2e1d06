"""vLLM's NIXL connector in pull mode: the prefiller holds KV on lease, and the decoder reads it."""

from dataclasses import dataclass
from typing import Any

import httpx

EXPORT = {"do_remote_decode": True, "do_remote_prefill": False}
# Earlier versions answer an expired lease with wrong text, and can crash on a reused token.
OLDEST_SAFE_VERSION = (0, 35)

_REQUIRED = ("remote_block_ids", "remote_engine_id", "remote_host", "remote_port")


@dataclass(frozen=True, slots=True)
class Lease:
    """The parameters are opaque, good once, and never for the backend that made them."""

    source: str
    params: dict[str, Any]

    @staticmethod
    def from_answer(source: str, params: Any) -> "Lease | None":
        # Incomplete parameters would kill the engine that received them.
        whole = isinstance(params, dict) and all(params.get(key) is not None for key in _REQUIRED)
        return Lease(source, params) if whole else None

    def covers(self, prompt_tokens: int) -> bool:
        """Some models export less than the prompt, and then their first token is not usable."""
        return bool(self.params.get("remote_num_tokens", prompt_tokens) == prompt_tokens)


async def free(lease: Lease, other: httpx.AsyncClient, model: str) -> bool:
    """Another backend that rejects a request tells the lease's holder to let go at once."""
    body = {"model": model, "prompt": [1], "max_tokens": 2**30, "kv_transfer_params": lease.params}
    try:
        return (await other.post("/v1/completions", json=body)).status_code in (400, 404)
    except httpx.HTTPError:
        return False

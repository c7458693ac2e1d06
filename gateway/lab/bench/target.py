"""The server under load: its model, what its template adds, and one timed call to it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

import httpx
import msgspec

from gateway.backends.dialects.base import ProbeFailed, list_models
from gateway.errors import UsageError
from gateway.http.client import http_client
from gateway.http.transport import Pool
from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.stream import TimedStream, TimedWhole
from gateway.lab.workloads.base import Request

_PROBE_TOKENS = 40
_TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass(frozen=True)
class Calling:
    model: str | None = None
    api_key: str | None = None
    chat: bool = True
    slo_headers: bool = True
    timeout: float = 600.0
    # Classes that the server is known to have, which are then asked for by name.
    classes: tuple[str, ...] = ()
    session_header: bool = False
    # Every request offers a tool, whose tokens count as the template's.
    tools: bool = False


class Target:
    def __init__(self, url: str, calling: Calling) -> None:
        self.url, self.calling = url, calling
        self.pool = Pool(url, calling.api_key, connect_timeout=10)
        self.client = http_client(self.pool, timeout=10)
        self.overhead = self.turn_overhead = 0
        # The longest request that it takes, if it says.
        self.context = inf
        self.warnings: list[str] = []
        self._fields: dict[str, Any] = {
            "model": calling.model,
            "temperature": 0,
            "ignore_eos": True,
        }
        self._fields |= {"tools": _TOOLS} if calling.tools else {}

    async def prepare(self) -> None:
        try:
            self._fields["model"] = self.calling.model or next(iter(await list_models(self.client)))
        except (httpx.HTTPError, ProbeFailed) as error:
            reason = str(error).replace("--backend-key", "--api-key")
            raise UsageError(f"{self.url}: {reason}") from None
        probe = Prompts("probe", 0, self.calling.chat).fields(0, Request(_PROBE_TOKENS, 2))
        stream = await self.call(probe, 2)
        if stream.error == "http_400":
            del self._fields["ignore_eos"]
            self.warnings.append("The server refuses ignore_eos, so answers may end early.")
            stream = await self.call(probe, 2)
        if stream.error:
            said = stream.refusal.decode(errors="replace")
            raise UsageError(f"{self.url}: a trial request failed: {stream.error} {said}")
        self.overhead = max(int(stream.usage.get("prompt_tokens") or 0) - _PROBE_TOKENS, 0)

    async def prepare_sessions(self) -> None:
        with suppress(httpx.HTTPError, ProbeFailed):
            card = (await list_models(self.client)).get(self._fields["model"], {})
            if isinstance(context := card.get("max_model_len"), int) and context > 0:
                self.context = context
        segments = (0, _PROBE_TOKENS), (1, _PROBE_TOKENS)
        probe = Request(2 * _PROBE_TOKENS, 2, segments=segments, session="probe")
        stream = await self.call(Prompts("probe", 0, self.calling.chat).fields(0, probe), 2)
        counted = int(stream.usage.get("prompt_tokens") or 0)
        self.turn_overhead = max(counted - probe.prompt - self.overhead, 0)

    async def call(
        self,
        prompt: dict[str, Any],
        tokens: int,
        headers: Mapping[str, str] | None = None,
        patience: float = inf,
        stream: TimedStream | None = None,
    ) -> TimedStream:
        streaming = {} if isinstance(stream, TimedWhole) else _STREAMED
        body = msgspec.json.encode(self._fields | streaming | prompt | {"max_tokens": tokens})
        path = "/v1/chat/completions" if self.calling.chat else "/v1/completions"
        stream = stream or TimedStream()
        stream.sent = monotonic()
        exchange = self.pool.request("POST", path, body, stream, headers)
        loop = asyncio.get_running_loop()
        leaving = loop.call_later(min(patience, self.calling.timeout + 1), stream.lose_patience)
        try:
            async with asyncio.timeout(self.calling.timeout):
                await stream.done.wait()
        except TimeoutError:
            stream.fail("timeout")
        finally:
            leaving.cancel()
            exchange.close()
        return stream


@asynccontextmanager
async def prepared(
    urls: Sequence[str], calling: Calling, for_sessions: bool
) -> AsyncIterator[list[Target]]:
    """All are tried before any is loaded, so that a wrong URL shows at once."""
    targets = [Target(url, calling) for url in urls]
    try:
        for target in targets:
            await target.prepare()
            if for_sessions:
                await target.prepare_sessions()
        yield targets
    finally:
        for target in targets:
            target.pool.close()

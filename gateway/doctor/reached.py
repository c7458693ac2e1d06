"""A backend that has answered, and the timed calls that the checks make."""

import asyncio
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from random import randrange
from time import monotonic

import httpx
import msgspec

from gateway.backends.legs import Json, Leg
from gateway.backends.server import Server
from gateway.http.client import json_of
from gateway.http.sse import DONE, SseParser
from gateway.http.transport import Break, Pool, Receiver

PATIENCE = 120.0
_GZIP = b"\x1f\x8b"
_WORDS = "time year people way day man thing life child world school state family group".split()


class CallFailed(Exception):
    def __init__(self, problem: str, status: int | None = None) -> None:
        super().__init__(problem)
        self.status = status


class TimedOut(CallFailed):
    def __init__(self) -> None:
        super().__init__(f"nothing came for {PATIENCE:g} s")


class Stream(Receiver):
    """Notes when each event of one streamed call arrives."""

    def __init__(
        self, pool: Pool, path: str, body: Json, headers: dict[str, str] | None = None
    ) -> None:
        self.times: list[float] = []
        self.last_event = b""
        self.problem: CallFailed | None = None
        self.done, self.sent = False, monotonic()
        self._parser = SseParser(2**24)
        self._unzip: Callable[[bytes], bytes] = bytes
        data = msgspec.json.encode(body | {"stream": True})
        self.close = pool.request("POST", path, data, self, headers).close

    async def events(self, count: int) -> None:
        """Waits for that many, or for its end."""
        while len(self.times) < count and not self.done:
            if monotonic() - (self.times or [self.sent])[-1] > PATIENCE:
                raise TimedOut
            await asyncio.sleep(0.002)
        if self.problem or not self.times:
            raise self.problem or CallFailed("the answer was not a stream")

    def head_came(self, status: int, content_type: bytes) -> None:
        self.problem = None if status == 200 else CallFailed(f"HTTP {status}", status)

    def body_came(self, data: bytes) -> None:
        if not self.times and data.startswith(_GZIP):
            self._unzip = zlib.decompressobj(wbits=31).decompress
        for event in self._parser.feed(self._unzip(data)):
            self.last_event = event
            if event != DONE:
                self.times.append(monotonic())

    def ended(self) -> None:
        self.done = True

    def broke(self, how: Break) -> None:
        self.done, self.problem = True, CallFailed(f"the connection was {how}")


@dataclass
class Reached:
    server: Server
    # Measured by the chunk check, on what should be an idle backend.
    step_seconds: float | None = None
    # A prompt's tokens, and the time to its first token.
    prefills: tuple[tuple[int, float], ...] = ()

    @property
    def name(self) -> str:
        return self.server.name

    @property
    def model(self) -> str:
        return self.server.facts.base_model

    @property
    def root(self) -> object:
        return self.server.facts.models[self.model].get("root")

    @property
    def context(self) -> int:
        return self.server.facts.max_model_len(self.model) or 2048

    def completion(self, tokens: int, output: int) -> Json:
        """With a prompt that no cache has. It is exact in length where the engine takes ids."""
        dialect = self.server.facts.dialect
        ids = [randrange(300, 400) for _ in range(tokens)]
        exact = dialect.has_seams or dialect.replays
        prompt = ids if exact else " ".join(_WORDS[i % len(_WORDS)] for i in ids)
        body = {"model": self.model, "prompt": prompt, "max_tokens": output, "temperature": 0}
        return body | ({"ignore_eos": True} if exact else {})

    def stream(self, tokens: int, output: int) -> closing[Stream]:
        return closing(Stream(self.server.pool, "/v1/completions", self.completion(tokens, output)))

    async def send(self, leg: Leg) -> Json:
        try:
            response = await self.server.client.post(
                leg.path, content=leg.body, headers=leg.headers, timeout=PATIENCE
            )
        except httpx.TimeoutException:
            raise TimedOut from None
        except httpx.HTTPError as error:
            raise CallFailed(str(error)) from None
        if not (answer := json_of(response)):
            raise CallFailed(f"HTTP {response.status_code}", response.status_code)
        return answer

"""httpx on our own transport, for the calls whose answers come in one piece."""

import asyncio
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec

from gateway.http.patience import patience
from gateway.http.transport import Break, Pool, Receiver

MAX_ANSWER_BYTES = 64 * 2**20
# Request extensions: hang up after a stream's first event; and never send it a second time.
FIRST_EVENT_ONLY, SEND_ONCE = "taichi.first_event_only", "taichi.send_once"
# The pool writes these itself.
_OF_THE_POOL = ("host", "content-length")


class NoResources(httpx.ConnectError):
    """We could not connect for a lack of our own, which says nothing of the server."""


def is_unclear(status: int) -> bool:
    """The same call could get another answer in a moment."""
    return status in (408, 429) or (status >= 500 and status != 501)


def http_client(pool: Pool, timeout: float) -> httpx.AsyncClient:
    # The pool knows the address; httpx only needs some base for its paths.
    client = _Client(
        transport=_PoolTransport(pool), base_url="http://backend", timeout=timeout, trust_env=False
    )
    client.headers.clear()
    return client


def json_of(response: httpx.Response) -> dict[str, Any]:
    """Empty unless it is a success with a JSON object."""
    try:
        body = msgspec.json.decode(response.content) if response.is_success else None
    except (ValueError, RecursionError):
        body = None
    return body if isinstance(body, dict) else {}


async def get_json(client: httpx.AsyncClient, path: str) -> dict[str, Any]:
    return json_of(await client.get(path))


async def fetch(pool: Pool, path: str, timeout: float) -> tuple[int, bytearray]:
    """A GET without httpx's cost, for the probes of a large fleet. It raises as httpx does."""
    return await _call(pool, "GET", path, b"", None, timeout, {})


async def _call(
    pool: Pool,
    method: str,
    path: str,
    body: bytes,
    headers: Mapping[str, str] | None,
    timeout: float,
    options: Mapping[str, object],
) -> tuple[int, bytearray]:
    collector = _Collector(FIRST_EVENT_ONLY in options)
    exchange = pool.request(method, path, body, collector, headers, not options.get(SEND_ONCE))
    try:
        async with patience(timeout):
            await collector.done.wait()
    except TimeoutError:
        raise httpx.ReadTimeout("no answer in time") from None
    finally:
        exchange.close()
    if collector.failure is Break.NO_RESOURCES:
        raise NoResources(f"the gateway cannot open a connection: {pool.last_error}")
    if collector.failure is Break.UNREACHABLE:
        raise httpx.ConnectError(f"cannot connect: {pool.last_error}")
    if collector.failure:
        raise httpx.ReadError(f"connection {collector.failure}")
    return collector.status, collector.body


class _Client(httpx.AsyncClient):
    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        response = await super().send(request, **options)
        # httpx leaves a cycle here, which would keep a whole prompt until the next full collection.
        response.stream = httpx.ByteStream(b"")
        return response


class _PoolTransport(httpx.AsyncBaseTransport):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        path, options = request.url.raw_path.decode(), request.extensions
        headers = {name: v for name, v in request.headers.items() if name not in _OF_THE_POOL}
        timeout = options["timeout"]["read"]
        status, body = await _call(
            self._pool, request.method, path, request.content, headers, timeout, options
        )
        return httpx.Response(status, content=bytes(body))


class _Collector(Receiver):
    def __init__(self, first_event_only: bool) -> None:
        self._first_event_only = first_event_only
        self.done = asyncio.Event()
        self.status = 0
        self.body = bytearray()
        self.failure: Break | None = None

    def head_came(self, status: int, content_type: bytes) -> None:
        self.status = status

    def body_came(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > MAX_ANSWER_BYTES:
            self.broke(Break.BAD_DATA)
        elif self._first_event_only and b"\n\n" in self.body:
            self.ended()

    def ended(self) -> None:
        self.done.set()

    def broke(self, how: Break) -> None:
        self.failure = how
        self.done.set()

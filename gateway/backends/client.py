"""httpx on our own transport, for the calls whose answers come in one piece."""

import asyncio

import httpx

from gateway.backends.transport import Break, Pool

MAX_ANSWER_BYTES = 64 * 2**20


def http_client(pool: Pool, timeout: float) -> httpx.AsyncClient:
    # The pool knows the address; httpx only needs some base for its paths.
    return httpx.AsyncClient(
        transport=_PoolTransport(pool), base_url="http://backend", timeout=timeout, trust_env=False
    )


class _PoolTransport(httpx.AsyncBaseTransport):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        collector = _Collector()
        path = request.url.raw_path.decode()
        exchange = self._pool.request(request.method, path, request.content, collector)
        try:
            async with asyncio.timeout(request.extensions["timeout"]["read"]):
                await collector.done.wait()
        except TimeoutError:
            raise httpx.ReadTimeout("no answer in time") from None
        finally:
            exchange.close()
        if collector.failure is Break.UNREACHABLE:
            raise httpx.ConnectError("cannot connect")
        if collector.failure:
            raise httpx.ReadError(f"connection {collector.failure}")
        return httpx.Response(collector.status, content=bytes(collector.body))


class _Collector:
    def __init__(self) -> None:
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

    def ended(self) -> None:
        self.done.set()

    def broke(self, how: Break) -> None:
        self.failure = how
        self.done.set()

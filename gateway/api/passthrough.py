"""Routes that go to a backend with no queue: tokenizing, reranking, stored responses."""

import asyncio
import re
from collections.abc import Callable
from urllib.parse import quote

import msgspec

from gateway.api.calls import Call, Door
from gateway.backends.server import Server
from gateway.backends.transport import Break, Exchange
from gateway.errors import Refusal, no_backend
from gateway.prompts.body import Body
from gateway.relay.faults import MALFORMED, Fault, judge_error
from gateway.relay.runner import CLIENT_LEFT

# Those that use the GPU are charged for, by their size.
FREE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
CHARGED = ("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score")
STORED = re.compile(r"/v1/responses/(\w[\w-]{0,199})(/cancel|/input_items)?", re.ASCII)
STORED_ROUTE = "/v1/responses/{id}"
_BYTES_PER_TOKEN = 4


class Passthrough:
    def __init__(self, door: Door) -> None:
        self._door, self._fleet = door, door.services.fleet

    async def to_any_backend(self, call: Call) -> None:
        try:
            tenant, data = call.identify(), await call.read_body()
            body = Body(call.route, data)
            model = call.choose_model(tenant, body)
            tokens = len(data) // _BYTES_PER_TOKEN if call.route in CHARGED else 0
            if tokens and tenant.cache and model.dialect.has_seams:
                body.set("cache_salt", tenant.salt(body.get("cache_salt")))
            await call.charge(tenant, tokens)
            servers = [self._fleet.servers[n] for n in model.driver.least_loaded(model.name)[:2]]
            if not servers:
                raise no_backend()
        except Refusal as refusal:
            return await call.refuse(refusal)
        await self._forward(call, servers, "POST", call.route, body.encoded(), tokens)

    async def to_its_backend(
        self, call: Call, method: str, path: re.Match[str], query: bytes
    ) -> None:
        try:
            tenant = call.identify()
            await call.read_body()
            stored = await self._door.services.responses.find(path[1], tenant.name)
            if stored is None or stored.backend not in self._fleet.servers:
                raise Refusal(404, "No response with that id is stored.", "not_found")
            server, call.model_name = self._fleet.servers[stored.backend], stored.model
            await call.charge(tenant, 0)
        except Refusal as refusal:
            return await call.refuse(refusal)
        target = path[0] + (f"?{quote(query, safe='=&%[]')}" if query else "")
        await self._forward(call, [server], method, target, b"", 0)

    async def _forward(
        self, call: Call, servers: list[Server], method: str, path: str, body: bytes, tokens: int
    ) -> None:
        def ended(status: int, legs: list[str]) -> None:
            record = call.plain_record(status)
            record.legs, record.input_tokens = legs, tokens if status == 200 else 0
            call.ended(record)

        settings = self._door.services.settings
        forward = _Forward(call, servers, (method, path, body), settings.limits.event_bytes, ended)
        call.abort, call.outlet.on_lag = forward.give_up, forward.client_lags
        timer = asyncio.get_running_loop().call_later(
            min(settings.timeouts.first_token, 86_400), forward.time_out
        )
        forward.send()
        try:
            await call.answer(lambda: forward.give_up(Refusal(CLIENT_LEFT, "The client hung up.")))
        finally:
            timer.cancel()


class _Forward:
    """Tries each server in turn, until one answers."""

    def __init__(
        self,
        call: Call,
        servers: list[Server],
        request: tuple[str, str, bytes],
        limit: int,
        on_end: Callable[[int, list[str]], None],
    ) -> None:
        self._outlet, self._headers = call.outlet, call.trace.headers()
        self._servers, self._request, self._limit, self._on_end = servers, request, limit, on_end
        self._legs: list[str] = []
        self._exchange: Exchange | None = None
        self._status, self._streams, self._whole = 0, False, bytearray()

    def send(self) -> None:
        server, self._whole = self._servers[len(self._legs)], bytearray()
        self._legs.append(server.name)
        self._exchange = server.pool.request(*self._request, self, self._headers)

    def give_up(self, refusal: Refusal) -> None:
        self._end(None, refusal)

    def time_out(self) -> None:
        if not self._streams:
            self._end(None, Fault.TIMEOUT.refusal())

    def client_lags(self, lagging: bool) -> None:
        if self._exchange:
            self._exchange.pause(lagging)

    def head_came(self, status: int, content_type: bytes) -> None:
        self._status = status
        self._streams = status == 200 and content_type.startswith(b"text/event-stream")

    def body_came(self, data: bytes) -> None:
        self._whole += data
        # Only whole events go out, so that an error event can still follow.
        if self._streams and (end := self._whole.rfind(b"\n\n", -len(data) - 1) + 2) > 1:
            self._outlet.write(bytes(self._whole[:end]))
            del self._whole[:end]
        if len(self._whole) > self._limit:
            self._end(None, Fault.BAD_DATA.refusal())

    def ended(self) -> None:
        if self._status == 200:
            return self._end(None if self._streams else bytes(self._whole), None)
        try:
            error = msgspec.json.decode(self._whole)
        except MALFORMED:
            error = {}
        self._failed(judge_error(self._status, error))

    def broke(self, how: Break) -> None:
        self._failed(Fault(how))

    def _failed(self, cause: Fault | Refusal) -> None:
        if isinstance(cause, Fault) and len(self._legs) < len(self._servers) and not self._streams:
            return self.send()
        self._end(None, cause.refusal() if isinstance(cause, Fault) else cause)

    def _end(self, body: bytes | None, refusal: Refusal | None) -> None:
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.close()
            self._outlet.end(body, refusal)
            self._on_end(refusal.status if refusal else 200, self._legs)

"""One call from a client, from its key to the line that records it."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import monotonic, time

from opentelemetry.trace import Tracer
from starlette.types import Receive, Scope, Send

from gateway.api import headers as from_headers
from gateway.api.outlet import Outlet
from gateway.api.wire import WIRE, Wire
from gateway.errors import Refusal
from gateway.live.catalog import ServedModel
from gateway.prompts.body import Body
from gateway.relay.runner import CLIENT_LEFT
from gateway.relay.services import Services
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace
from gateway.tenants.keys import Keys
from gateway.tenants.limits import Limiter, Pass
from gateway.tenants.tenant import Tenant

# With these, SGLang, MLX and llama.cpp run weights other than those of the request's `model`.
_OTHER_MODELS = ("lora_path", "adapters", "draft_model", "lora")


@dataclass
class Door:
    """What every call needs. A reload replaces `keys`."""

    services: Services
    keys: Keys
    limiter: Limiter
    metrics: Metrics
    tracer: Tracer | None
    on_record: Callable[[RequestRecord, RequestTrace], None]
    accepting: bool = True
    calls: set["Call"] = field(default_factory=set)

    def model_names(self, tenant: Tenant) -> list[str]:
        by_name = self.services.fleet.catalog.by_name
        if tenant.settings.models is None:
            return list(by_name)
        return [
            n for n, (model, *_) in by_name.items() if tenant.may_use(model.name, *model.aliases)
        ]

    def require_open(self) -> None:
        if not self.accepting:
            raise shutting_down()


class Call:
    def __init__(self, door: Door, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrived, self.route = monotonic(), route
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self.request_id = from_headers.request_id(self.headers)
        self.outlet = Outlet(scope, send, door.services.settings, self.request_id)
        self.trace = RequestTrace(door.tracer, self.headers, route)
        self.ticket: Pass | None = None
        self.model_name = self.slo_class = ""
        # Ends it with an error, whatever it is doing.
        self.abort: Callable[[Refusal], None] = _too_late
        self._door, self._receive = door, receive
        self._wire: Wire = scope[WIRE]
        self._tenant: Tenant | None = None

    def identify(self) -> Tenant:
        self._tenant = self._door.keys.tenant(self.headers)
        self._door.require_open()
        return self._tenant

    async def read_body(self) -> bytes:
        settings = self._door.services.settings
        limit, pieces, size = settings.limits.body_bytes, [], 0
        declared = int(self.headers.get("content-length") or 0)
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body must not be compressed.", "unsupported_encoding")
        patience = settings.timeouts.request_body
        try:
            async with nullcontext() if self._wire.has_whole_body else asyncio.timeout(patience):
                while max(size, declared) <= limit:
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CLIENT_LEFT, "The client hung up.")
                    pieces.append(message.get("body", b""))
                    size += len(pieces[-1])
                    if size <= limit and not message.get("more_body"):
                        return b"".join(pieces)
        except TimeoutError:
            raise Refusal(408, "The request's body came too slowly.", "request_timeout") from None
        raise Refusal(413, f"The body is over the limit of {limit} bytes.", "request_too_large")

    def choose_model(self, tenant: Tenant, body: Body) -> ServedModel:
        """A backend is given the model's own name, not an alias."""
        catalog, restricted = self._door.services.fleet.catalog, tenant.settings.models is not None
        model = catalog.find(body.model, self._door.model_names(tenant))
        if restricted and (name := body.first_set(_OTHER_MODELS)):
            raise Refusal(403, f"This key may not use {name}.", "model_not_allowed", name)
        if body.model != model.name and (restricted or body.model in catalog.by_name):
            body.model = model.name
            body.set("model", model.name)
        self.model_name, self.trace.provider = model.name, model.dialect.name
        return model

    async def charge(self, tenant: Tenant, tokens: int) -> None:
        self.ticket = await self._door.limiter.admit(tenant, tokens)
        if self.ticket:
            self.outlet.extra_headers = self.ticket.headers

    async def answer(self, client_left: Callable[[], None]) -> None:
        """Runs until the answer has been sent, or the client has gone."""
        self._wire.on_hang_up = client_left
        if self._wire.is_closing():
            client_left()
        self._door.calls.add(self)
        try:
            await self.outlet.run()
        finally:
            self._door.calls.discard(self)
            self._wire.on_hang_up, self.abort = None, _too_late
            client_left()

    async def refuse(self, refusal: Refusal) -> None:
        self.outlet.end(None, refusal)
        self.ended(
            self.plain_record(
                refusal.status, overloaded=refusal.code in ("overloaded", "no_backend")
            )
        )
        await self.outlet.run()

    def plain_record(self, status: int, overloaded: bool = False) -> RequestRecord:
        """For a call that was never scheduled."""
        seconds = monotonic() - self.arrived
        return RequestRecord(
            timestamp=round(time() - seconds, 4),
            request_id=self.request_id,
            route=self.route,
            tenant=self._tenant.name if self._tenant else "",
            model=self.model_name,
            slo_class=self.slo_class,
            duration_ms=round(seconds * 1000, 2),
            status=status,
            outcome="failed" if overloaded and self.slo_class else "left",
        )

    def ended(self, record: RequestRecord) -> None:
        door, ran = self._door, bool(record.legs)
        door.limiter.release(self.ticket, record.input_tokens + record.output_tokens if ran else 0)
        door.metrics.request_ended(record)
        self.trace.end(record)
        # Strangers must not be able to fill the disk.
        if self._tenant:
            door.on_record(record, self.trace)


def shutting_down() -> Refusal:
    return Refusal(503, "The gateway is shutting down.", "shutting_down", retry_after=1)


def _too_late(refusal: Refusal) -> None:
    """There is nothing to abort."""

"""One call from a client, from its key to the line that records it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic, time

from opentelemetry.trace import Tracer
from starlette.types import Receive, Scope, Send

from gateway.api import headers as from_headers
from gateway.api.callers import LONGEST_USER, UNKNOWN, read_caller
from gateway.api.multipart import MultipartBody
from gateway.api.outages import Outages
from gateway.api.responder import Responder
from gateway.api.waiting import Held, WaitingBodies
from gateway.errors import CLIENT_LEFT, Refusal
from gateway.http.descriptors import most_calls
from gateway.http.uploads import declared_size, hung_up, read_upload
from gateway.http.wire import WIRE, Wire
from gateway.live.catalog import ServedModel
from gateway.prompts.body import Body, Route
from gateway.relay.misses import Miss, cause_of_refusal
from gateway.relay.services import Services
from gateway.scheduling.job import Job
from gateway.scheduling.types import BUILT_IN_CLASSES
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.opaque import OpaqueIds
from gateway.telemetry.record import RequestRecord, milliseconds
from gateway.telemetry.spans import RequestTrace
from gateway.tenants.keys import Key, Keys
from gateway.tenants.limits import Limiter, Pass, limit_headers
from gateway.tenants.tenant import Tenant

# With these, SGLang, MLX and llama.cpp run weights other than those of the request's `model`.
_OTHER_MODELS = ("lora_path", "adapters", "draft_model", "lora")
_CODE = re.compile(r"[\w.-]{1,64}", re.ASCII)
_SCHEDULED = frozenset(Route)
_LONGEST_MODEL = 200


@dataclass
class ApiState:
    """What every call needs. A reload replaces `keys`."""

    services: Services
    keys: Keys
    limiter: Limiter
    metrics: Metrics
    tracer: Tracer | None
    on_record: Callable[[RequestRecord, RequestTrace, str], None]
    accepting: bool = True
    calls: set["Call"] = field(default_factory=set)
    waiting: WaitingBodies = field(default_factory=WaitingBodies)
    outages: Outages = field(default_factory=Outages)
    ids: OpaqueIds = field(default_factory=OpaqueIds)

    def model_names(self, tenant: Tenant) -> list[str]:
        by_name = self.services.cluster.catalog.by_name
        if tenant.settings.models is None:
            return list(by_name)
        return [
            n for n, (model, *_) in by_name.items() if tenant.may_use(model.name, *model.aliases)
        ]

    def require_open(self) -> None:
        if not self.accepting:
            raise shutting_down()


class Call:
    def __init__(
        self, api: ApiState, route: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.arrived, self.route = monotonic(), route
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        self.request_id = from_headers.request_id(self.headers)
        self.responder = Responder(scope, send, api.services.settings, api.outages, self.request_id)
        self.trace = RequestTrace(api.tracer, self.headers, route)
        self.caller = UNKNOWN
        self.held = Held()
        self.slo_class = ""
        self.job: Job | None = None
        # Ends it with an error, whatever it is doing.
        self.abort: Callable[[Refusal], object] = _too_late
        self._api, self._receive = api, receive
        self._wire: Wire = scope[WIRE]
        self._key: Key | None = None
        self._model: ServedModel | None = None
        self._requested_model = ""
        self._passes: Sequence[Pass] = ()
        self._has_ended = self._found_gateway_full = False

    async def serve(self, admit: Awaitable[Callable[[], None]]) -> None:
        """`admit` starts the answer, and returns what to call when the client has gone."""
        api, task = self._api, asyncio.current_task(self._wire.loop)
        api.calls.add(self)
        self.abort = lambda _: task and task.cancel()
        try:
            try:
                client_left = await admit
            except Refusal as refusal:
                self._refuse(refusal)
            except asyncio.CancelledError:
                self._refuse(shutting_down())
            except Exception:
                self._refuse(internal_error())
                await self.responder.run()
                raise
            else:
                return await self._answer(client_left)
            await self.responder.run()
        finally:
            api.calls.discard(self)
            api.waiting.release(self.held)
            self._wire.on_hang_up, self.abort = None, _too_late

    def identify(self) -> Tenant:
        api = self._api
        self._key = key = api.keys.find(self.headers)
        self.held.tenant = key.tenant.name
        api.require_open()
        if len(api.calls) > (most := most_calls()):
            self._found_gateway_full = True
            message = f"The gateway is full: its limit on open files allows {most} requests."
            raise Refusal(429, message, "overloaded")
        return key.tenant

    async def read_body(self) -> bytes:
        settings = self._api.services.settings
        limit, patience = settings.limits.body_bytes, settings.timeouts.request_body
        # Only what has come is held against others, since a size costs nothing to declare.
        if declared := declared_size(self.headers, limit):
            self._api.waiting.require_room(self.held, declared, settings.limits.queue_bytes)
        return await read_upload(self._receive, self._wire, limit, patience, self._hold)

    def _hold(self, size: int) -> None:
        if size:
            self._api.waiting.add(self.held, size, self._api.services.settings.limits.queue_bytes)

    def require_client(self) -> None:
        if self._wire.is_closing():
            raise hung_up()

    async def choose_model(self, tenant: Tenant, body: Body | MultipartBody) -> ServedModel:
        """A backend is given the model's own name, not an alias."""
        if isinstance(body, Body):
            self.caller = read_caller(self.headers, body)
        self._requested_model = body.model or ""
        catalog, restricted = self._api.services.cluster.catalog, tenant.settings.models is not None
        if name := await catalog.by_pattern(body.model):
            body.model = name
            body.set("model", name)
        await catalog.look_for(body.model)
        self._model = model = catalog.find(body.model, self._api.model_names(tenant))
        if restricted and (name := body.first_set(_OTHER_MODELS)):
            raise Refusal(403, f"This key may not use {name}.", "model_not_allowed", name)
        if body.model != model.name and (restricted or body.model in catalog.by_name):
            body.model = model.name
            body.set("model", model.name)
        self.responder.model, self.trace.provider = model.name, model.dialect.name
        return model

    async def charge(self, tokens: int, cached: int = 0, is_stream: bool = True) -> None:
        """The first figure stands until the call ends, when the true one settles it."""
        if (key := self._key) and key.accounts and not self._passes:
            weighed = key.tenant.weighed(tokens, cached)
            self._passes = await self._api.limiter.admit(key, weighed, is_stream)
            self.responder.extra_headers = limit_headers(self._passes)

    async def _answer(self, client_left: Callable[[], None]) -> None:
        """Runs until the answer has been sent, or the client has gone."""

        def closed() -> None:
            if self._wire.flow.gave_up:
                self.abort(Refusal(408, "The client stopped reading.", "slow_reader"))
            client_left()

        self._wire.on_hang_up = closed
        if self._wire.is_closing():
            client_left()
        try:
            await self.responder.run()
        finally:
            client_left()

    def _refuse(self, refusal: Refusal) -> None:
        self.abort = _too_late
        if refusal.code == "overloaded" and refusal.retry_after is None:
            # Its model is not known yet, and room comes when any queue moves.
            fleets, now = self._api.services.cluster.fleets.values(), monotonic()
            waiting = [fleet.scheduler for fleet in fleets if fleet.scheduler.waiting]
            waits = [scheduler.retry_after(self.held.tenant, now) for scheduler in waiting]
            refusal.retry_after = min(waits, default=1)
        self.responder.end(None, refusal)
        record = self.plain_record(refusal.status)
        is_ours = refusal.code == "overloaded" or refusal.status >= 500
        if is_ours and self._key and self.route in _SCHEDULED:
            record.outcome = "failed"
            record.slo_class = self.slo_class or self._class_asked_for(self._key.tenant)
        self.ended(record)

    def _class_asked_for(self, tenant: Tenant) -> str:
        """For a call that is refused before its model, and so its SLO, is known."""
        settings, name = self._api.services.settings, self.headers.get("x-slo-class", "")
        known = {*BUILT_IN_CLASSES, *settings.classes}
        known.update(*[model.classes for model in settings.models.values()])
        return name if (name := name.strip().lower()) in known else tenant.settings.usual_class

    def plain_record(self, status: int) -> RequestRecord:
        """For a call that was never scheduled."""
        seconds = monotonic() - self.arrived
        return RequestRecord(
            timestamp=round(time() - seconds, 4),
            request_id=self.request_id,
            route=self.route,
            tenant=self.held.tenant,
            model=self.responder.model,
            slo_class=self.slo_class,
            duration_ms=round(seconds * 1000, 2),
            status=status,
            outcome="left",
        )

    def record_so_far(self) -> RequestRecord | None:
        """For the dashboard, while it runs."""
        if self._has_ended or not self._key:
            return None
        record, job = self.plain_record(0), self.job
        record.outcome = "running"
        if job:
            record.input_tokens, record.output_tokens = job.prompt_tokens, job.generated
            record.cached_tokens, record.cached_is_reported = job.hit.tokens, job.hit.is_reported
            record.ttft_ms, record.ttft_slo_ms = milliseconds(job.ttft), milliseconds(job.ttft_slo)
            record.tpot_ms, record.tpot_slo_ms = milliseconds(job.tpot), milliseconds(job.slo.tpot)
            record.stall_ms, record.cold = round(job.stall * 1000, 2), job.hit.why_cold or None
            if not job.started and job.is_late(now := monotonic()):
                waited = now - self.trace.phases[-1].began
                record.cause = job.wait.mostly_held_by(waited)
        self._describe(record, self.caller.session or (job.turn.session if job else ""))
        return record

    def ended(self, record: RequestRecord, session: str = "") -> None:
        """`session` is the one that the scheduler knew it by."""
        api, key, self._has_ended = self._api, self._key, True
        # The tokens of an answer that broke off count if they went out, or if its client left.
        in_part = record.output_tokens and (self.responder.streamed or record.status == CLIENT_LEFT)
        if not (record.status == 200 or in_part):
            record.input_tokens = record.output_tokens = record.cached_tokens = 0
            record.added_tokens = 0
        if key and self._passes:
            used = record.input_tokens + record.output_tokens
            api.limiter.release(self._passes, key.tenant.weighed(used, record.cached_tokens))
        self._describe(record, self.caller.session or session)
        if record.outcome in ("missed", "failed"):
            self._explain(record)
        api.metrics.request_ended(record)
        self.trace.end(record)
        # Strangers must not be able to fill the disk.
        if key:
            api.on_record(record, self.trace, self.responder.error_message)

    def _describe(self, record: RequestRecord, session: str) -> None:
        api, code, user = self._api, self.responder.error_code, self.caller.user
        record.key, record.trace_id = self._key.shown if self._key else None, self.trace.trace_id
        record.policy = api.services.settings.policy
        if session:
            record.session = api.ids.session(record.tenant, session)
        if user and not api.keys.is_one(user):
            record.user = user[:LONGEST_USER]
        # A backend's code could be any text, and so hold some of the prompt.
        if record.status != CLIENT_LEFT and _CODE.fullmatch(code):
            record.error_code = code
        if (asked := self._requested_model) and asked != record.model:
            record.requested_model = None if api.keys.is_one(asked) else asked[:_LONGEST_MODEL]

    def _explain(self, record: RequestRecord) -> None:
        if (job := self.job) and self._model:
            idle = self._model.fleet.scheduler.idle_times(job)
            Miss(record, job, self.trace.phases, idle, self.responder.has_lagged).explain()
        else:
            record.cause = "gateway" if self._found_gateway_full else cause_of_refusal(record)


def internal_error() -> Refusal:
    return Refusal(500, "The gateway could not take this request.", "internal")


def shutting_down() -> Refusal:
    return Refusal(503, "The gateway is shutting down.", "shutting_down", retry_after=1)


def _too_late(refusal: Refusal) -> None:
    """There is nothing to abort."""

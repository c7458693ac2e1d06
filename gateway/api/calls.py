"""One call from a client, from its key to the line that records it. It needs no socket."""

import asyncio
import re
from collections.abc import Awaitable, Mapping, Sequence
from time import monotonic, time

from gateway.api import headers as from_headers
from gateway.api.callers import LONGEST_USER, UNKNOWN, read_caller
from gateway.api.multipart import MultipartBody
from gateway.api.responder import Responder
from gateway.api.shared import ApiState
from gateway.api.waiting import Held
from gateway.apis import SCHEDULED, form_of
from gateway.apis.body import Body
from gateway.backends.bugs import report_bug
from gateway.errors import CLIENT_LEFT, Refusal, our_failure, shutting_down, slow_reader
from gateway.http.descriptors import most_calls
from gateway.http.sink import Sink
from gateway.http.uploads import hung_up
from gateway.live.catalog import ServedModel
from gateway.relay.driver import Driver
from gateway.relay.misses import Miss, cause_of_refusal
from gateway.relay.reporting import Reporter
from gateway.scheduling.types import BUILT_IN_CLASSES
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace
from gateway.tenants.keys import Key
from gateway.tenants.limits import Pass, limit_headers
from gateway.tenants.tenant import Tenant

# With these, SGLang, MLX and llama.cpp run weights other than those of the request's `model`.
_OTHER_MODELS = ("lora_path", "adapters", "draft_model", "lora")
_CODE = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LONGEST_MODEL = 200


class Call:
    def __init__(self, api: ApiState, route: str, headers: Mapping[str, str], sink: Sink) -> None:
        self.arrived, self.route, self.headers, self._sink = monotonic(), route, headers, sink
        self.request_id = from_headers.request_id(headers)
        keep_alive = api.services.settings.timeouts.keep_alive
        self.responder = Responder(sink, form_of(route), keep_alive, api.outages, self.request_id)
        self.trace = RequestTrace(api.tracer, headers, route)
        self.caller = UNKNOWN
        self.held = Held()
        self.slo_class = ""
        # Its body asks for batch work.
        self.is_flex = False
        self.longest_wait: float | None = None
        self.reporter: Reporter | None = None
        self._driver: Driver | None = None
        self._legs: list[str] = []
        self._api = api
        self._admitting: asyncio.Task[None] | None = None
        self._key: Key | None = None
        self._model: ServedModel | None = None
        self._requested_model = ""
        self._passes: Sequence[Pass] = ()
        self._has_ended = self._found_gateway_full = self._has_lagged = False

    async def run(self, admit: Awaitable[None]) -> None:
        """`admit` hands it to a driver, answers it, or raises. This ends once it is delivered."""
        api, self._admitting = self._api, asyncio.current_task()
        api.calls.add(self)
        try:
            await admit
        except Refusal as refusal:
            self._refuse(refusal)
        except asyncio.CancelledError:
            self._refuse(shutting_down())
        except Exception as error:
            report_bug("A request could not be admitted", error)
            self._refuse(our_failure())
        self._admitting = None
        try:
            await self._sink.deliver(self)
        finally:
            self.client_left(False)
            self._driver = None
            api.calls.discard(self)
            api.waiting.release(self.held)

    def hand_to(self, driver: Driver) -> None:
        self._driver, self._legs = driver, driver.legs

    def abort(self, refusal: Refusal) -> None:
        """Ends it with an error, whatever it is doing."""
        if self._driver:
            self._driver.give_up(refusal)
        elif self._admitting:
            self._admitting.cancel()

    def client_left(self, was_too_slow: bool) -> None:
        if self._driver:
            self._driver.give_up(slow_reader()) if was_too_slow else self._driver.client_left()

    def client_lags(self, lagging: bool) -> None:
        self._has_lagged = True
        if self._driver:
            self._driver.client_lags(lagging)

    def identify(self, key: Key) -> Tenant:
        self._key, self.held.tenant = key, key.tenant.name
        self._api.require_open()
        if len(self._api.calls) > (most := most_calls()):
            self._found_gateway_full = True
            message = f"The gateway is full: its limit on open files allows {most} requests."
            raise Refusal(429, message, "overloaded")
        return key.tenant

    def hold(self, size: int) -> None:
        """Counts that much more of its body as waiting."""
        if size:
            self._api.waiting.add(self.held, size, self._api.services.settings.limits.queue_bytes)

    def require_client(self) -> None:
        if self._sink.is_gone():
            raise hung_up()

    async def choose_model(self, tenant: Tenant, body: Body | MultipartBody) -> ServedModel:
        """A backend is given the model's own name, not an alias or a split."""
        if isinstance(body, Body):
            self.caller = read_caller(self.headers, body)
        self._requested_model = body.model or ""
        catalog, restricted = self._api.services.cluster.catalog, tenant.settings.models is not None
        if name := await catalog.by_pattern(body.model):
            body.model = name
            body.set("model", name)
        await catalog.look_for(body.model)
        allowed = self._api.model_names(tenant)
        if split := catalog.split_for(body.model, allowed):
            model = await self._api.splits.choose(split, tenant.name, self.caller, body)
        else:
            model = catalog.find(body.model, allowed)
        if restricted and (name := body.first_set(_OTHER_MODELS)):
            raise Refusal(403, f"This key may not use {name}.", "model_not_allowed", name)
        if body.model != model.name and (restricted or split or body.model in catalog.by_name):
            body.model = model.name
            body.set("model", model.name)
        self.goes_to(model)
        return model

    def goes_to(self, model: ServedModel) -> None:
        self._model = model
        self.responder.model, self.trace.provider = model.name, model.dialect.name

    async def charge(self, tokens: int, cached: int = 0, is_stream: bool = True) -> None:
        """The first figure stands until the call ends, when the true one settles it."""
        if (key := self._key) and key.accounts and not self._passes:
            weighed = key.tenant.weighed(tokens, cached)
            self._passes = await self._api.limiter.admit(key, weighed, is_stream)
            self.responder.headers |= limit_headers(self._passes)

    def _refuse(self, refusal: Refusal) -> None:
        if refusal.code == "overloaded" and refusal.retry_after is None:
            # Its model is not known yet, and room comes when any queue moves.
            fleets, now = self._api.services.cluster.fleets.values(), monotonic()
            waiting = [fleet.scheduler for fleet in fleets if fleet.scheduler.waiting]
            waits = [scheduler.retry_after(self.held.tenant, now) for scheduler in waiting]
            refusal.retry_after = min(waits, default=1)
        self.responder.end(None, refusal)
        record = self.record(refusal.status)
        is_ours = refusal.code == "overloaded" or refusal.status >= 500
        if is_ours and self._key and self.route in SCHEDULED:
            record.outcome = "failed"
            record.slo_class = self.slo_class or self._class_asked_for(self._key.tenant)
        self.ended(record)

    def _class_asked_for(self, tenant: Tenant) -> str:
        """For a call that is refused before its model, and so its SLO, is known."""
        settings = self._api.services.settings
        name = from_headers.class_name(self.headers, self.is_flex)
        known = {*BUILT_IN_CLASSES, *settings.classes}
        known.update(*[model.classes for model in settings.models.values()])
        return name if name in known else tenant.settings.usual_class

    def record(self, status: int) -> RequestRecord:
        seconds = monotonic() - self.arrived
        record = RequestRecord(
            timestamp=round(time() - seconds, 4),
            request_id=self.request_id,
            route=self.route,
            tenant=self.held.tenant,
            model=self.responder.model,
            slo_class=self.slo_class,
            duration_ms=round(seconds * 1000, 2),
            legs=self._legs,
            status=status,
            outcome="left" if status else "running",
        )
        if self.reporter:
            self.reporter.sum_up(record)
        self._describe(record)
        return record

    def record_so_far(self) -> RequestRecord | None:
        """For the dashboard, while it runs."""
        return None if self._has_ended or not self._key else self.record(0)

    def ended(self, record: RequestRecord) -> None:
        api, key, self._has_ended = self._api, self._key, True
        # The tokens of an answer that broke off count if they went out, or if its client left.
        in_part = record.output_tokens and (self.responder.streamed or record.status == CLIENT_LEFT)
        if not (record.status == 200 or in_part):
            record.input_tokens = record.output_tokens = record.cached_tokens = 0
            record.added_tokens = 0
        if key and self._passes:
            used = record.input_tokens + record.output_tokens
            api.limiter.release(self._passes, key.tenant.weighed(used, record.cached_tokens))
        if record.outcome in ("missed", "failed"):
            self._explain(record)
        api.metrics.request_ended(record)
        self.trace.end(record)
        # Strangers must not be able to fill the disk.
        if key:
            if self._model and self.reporter:
                record.fleet = self._model.fleet.record_if_due(monotonic())
            api.on_record(record, self.trace, self.responder.error_message)

    def _describe(self, record: RequestRecord) -> None:
        api, code, user = self._api, self.responder.error_code, self.caller.user
        record.key, record.trace_id = self._key.shown if self._key else None, self.trace.trace_id
        record.policy = api.services.settings.policy
        if session := self.caller.session or (self.reporter and self.reporter.job.turn.session):
            record.session = api.ids.session(record.tenant, session)
        if user and not api.keys.is_one(user):
            record.user = user[:LONGEST_USER]
        # A backend's code could be any text, and so hold some of the prompt.
        if record.status != CLIENT_LEFT and _CODE.fullmatch(code):
            record.error_code = code
        if (asked := self._requested_model) and asked != record.model:
            record.requested_model = None if api.keys.is_one(asked) else asked[:_LONGEST_MODEL]

    def _explain(self, record: RequestRecord) -> None:
        if self.reporter and self._model:
            job = self.reporter.job
            idle = self._model.fleet.scheduler.idle_times(job)
            Miss(record, job, self.trace.phases, idle, self._has_lagged).explain()
        else:
            record.cause = "gateway" if self._found_gateway_full else cause_of_refusal(record)

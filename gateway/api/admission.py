"""The scheduled routes: the steps that take a request from its first byte to its scheduler.

They are plain ASGI, because FastAPI's request and response objects cost more than the relay does.
"""

import asyncio
from itertools import count
from time import monotonic

from gateway.api import headers as from_headers
from gateway.api.calls import ApiState, Call
from gateway.api.chains import follow_chain
from gateway.api.isolation import cache_fields, keep_cache_apart, keep_ids_apart
from gateway.api.messages import MessagesRoute
from gateway.api.passthrough import ClientLeft, Passthrough
from gateway.errors import CONTEXT_OVERFLOW, Refusal, bad_request, no_backend
from gateway.live.catalog import ServedModel
from gateway.prompts.body import CHUNKED, Body, Route
from gateway.prompts.counting import Count
from gateway.prompts.describing import describe
from gateway.prompts.sizing import Prompt, read_prompt
from gateway.prompts.text import PromptText
from gateway.relay.answer import Answer
from gateway.relay.forms import MessagesFromChat, Responses
from gateway.relay.reporting import Reporter
from gateway.relay.request import Request, plan_request
from gateway.relay.scheduled import ScheduledDriver
from gateway.scheduling.job import Job
from gateway.scheduling.types import Slo
from gateway.state.responses import Stored
from gateway.telemetry.record import RequestRecord
from gateway.tenants.tenant import Tenant

# Until it has been sized, a body takes several times its bytes, so few large ones are let at once.
_LARGE_BYTES, _LARGE_AT_ONCE = 256 * 1024, 8
_NOT_JSON = ("bytes", "bytes_only")


_job_ids = count()


class ScheduledRoutes:
    def __init__(self, api: ApiState, passthrough: Passthrough, messages: MessagesRoute) -> None:
        self._api, self._passthrough, self._messages = api, passthrough, messages
        self._turns_of_the_large = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def admit(self, route: Route, call: Call) -> ClientLeft:
        tenant, data = call.identify(), await call.read_body()
        if len(data) < _LARGE_BYTES:
            return await self._admit(call, tenant, Body(route, data))
        async with self._turns_of_the_large:
            call.require_client()
            # Each of these steps takes milliseconds, so the streams get a turn between them.
            await asyncio.sleep(0)
            body = Body(route, data)
            await asyncio.sleep(0)
            return await self._admit(call, tenant, body)

    async def _admit(self, call: Call, tenant: Tenant, body: Body) -> ClientLeft:
        asked_for, stored = body.model, None
        model = await call.choose_model(tenant, body)
        if body.route is Route.RESPONSES and body.get("previous_response_id") is not None:
            stored, model = await follow_chain(self._api, tenant, body, asked_for, model)
            call.responder.model = model.name
        if body.route is Route.EMBEDDINGS and body.get("encoding_format") in _NOT_JSON:
            return await self._passthrough.post(call, tenant, body, model)
        if body.route is Route.MESSAGES:
            # Some engines can keep tenants' caches apart on a chat, and not on this route.
            may_forward = await cache_fields(self._api, body.route, tenant, model) is not None
            if chat := await self._messages.chat_for(body, model, may_forward):
                body, call.responder.form = chat, MessagesFromChat()
        elif isinstance(form := call.responder.form, Responses) and body.get("store") is False:
            form.may_begin = model.name
        return await Admission(self._api, call, tenant, body, model, stored).run()


class Admission:
    """One request's steps. Any of them may raise a `Refusal`."""

    def __init__(
        self,
        api: ApiState,
        call: Call,
        tenant: Tenant,
        body: Body,
        model: ServedModel,
        stored: Stored | None,
    ) -> None:
        self._api, self._services, self._call = api, api.services, call
        self._tenant, self._body, self._model = tenant, body, model
        self._stored = stored

    async def run(self) -> ClientLeft:
        self._check_stream_options()
        slo = self._choose_slo()
        self._require_room_in_queue()
        await keep_ids_apart(self._api, self._body, self._tenant)
        await keep_cache_apart(self._api, self._body.route, self._body, self._tenant, self._model)
        self._services.quarantine.check(self._body, self._call.arrived)
        prompt, tokens = await self._read_prompt()
        await self._call.charge(tokens, self._repeated_tokens(prompt))
        self._require_room_in_queue()  # Again, since reading and charging may have waited.
        call, model = self._call, self._model
        request = plan_request(self._body, prompt.text, model, call.request_id, call.route, slo)
        return self._schedule(request, self._make_job(request, prompt, tokens, slo), prompt)

    def _check_stream_options(self) -> None:
        """vLLM refuses this too, but its legs are streamed, so it would not see it."""
        body = self._body
        stitched = body.route in CHUNKED and self._model.dialect.has_seams
        if stitched and body.stream_options and not body.streamed:
            raise bad_request("stream_options needs stream: true.", "stream_options")

    def _choose_slo(self) -> Slo:
        call, default = self._call, self._tenant.settings.usual_class
        slo = from_headers.requested_slo(call.headers, self._model.classes, default)
        call.slo_class = slo.name
        return self._tenant.within_bounds(slo, self._model.classes[slo.name])

    def _require_room_in_queue(self) -> None:
        """A full queue refuses only the tenants that hold more than their share of it."""
        fleet, tenant = self._model.fleet, self._tenant.name
        if self._services.cluster.fleets.get(fleet.name) is not fleet:
            raise no_backend()
        scheduler, limit = fleet.scheduler, self._services.settings.limits.queue
        if scheduler.waiting >= limit:
            waiting = scheduler.waiting_by_tenant()
            share = limit / len(waiting.keys() | {tenant})
            if not waiting or waiting.get(tenant, 0) >= share or scheduler.waiting >= 2 * limit:
                message = f"The queue is full, at {limit} requests."
                wait = scheduler.retry_after(tenant, monotonic())
                raise Refusal(429, message, "overloaded", retry_after=wait)

    async def _read_prompt(self) -> tuple[Prompt, int]:
        """With the tokens that it will take of the context."""
        self._call.trace.phase("tokenize")
        body, model, cache = self._body, self._model, self._tenant.cache
        prompt = await read_prompt(body, model.counter, cache, model.max_len, self._charge_estimate)
        earlier = self._stored.tokens if self._stored else 0
        return prompt, _tokens_in_context(body, prompt.text, prompt.count, model) + earlier

    def _repeated_tokens(self, prompt: Prompt) -> int:
        """Those of an earlier turn, which are likely to be cached."""
        earlier = self._stored or (prompt.sighting and prompt.sighting.earlier)
        return earlier.tokens if earlier else 0

    async def _charge_estimate(self, tokens: int) -> None:
        await self._call.charge(min(tokens, self._model.max_len or tokens))

    def _make_job(self, request: Request, prompt: Prompt, tokens: int, slo: Slo) -> Job:
        call, model, stored, tenant = self._call, self._model, self._stored, self._tenant.name
        prefix = () if stored else prompt.hashes.marks(tokens)
        spec = describe(
            self._body,
            prompt.text,
            request.rules,
            model,
            tokens=tokens,
            prefix=prefix,
            slo=slo,
            tenant=tenant,
            session=call.caller.session and call.caller.conversation(tenant, call.headers, prefix),
            bound=stored is not None,
        )
        eligible = {stored.backend} if stored else model.fleet.eligible(model.name)
        return Job(next(_job_ids), call.arrived, spec, eligible)

    def _schedule(self, request: Request, job: Job, prompt: Prompt) -> ClientLeft:
        call, model, body, responder = self._call, self._model, self._body, self._call.responder
        body.forget_values()
        # A pinned request may have fields, such as a suffix, that its backend counts and we do not.
        odd = request.rules.why_pinned and request.is_stitched
        teaches = prompt.text.prompts == 1 and not self._stored
        is_logged, ids = bool(self._services.settings.request_log), self._api.ids

        def ended(record: RequestRecord, answer: Answer) -> None:
            if record.status == 200 and teaches and answer.counts[0]:
                prompt.counted(model.counter, record.input_tokens, is_same_text=not odd)
                model.counter.saw_stream(answer.token_events, record.output_tokens)
            if is_logged and record.output_tokens:
                record.prefix = ids.prefix(job, record.input_tokens)
            call.ended(record, job.turn.session)

        reporter = Reporter(job, prompt.count, call.trace, self._api.metrics)
        driver = ScheduledDriver(
            self._services, model.fleet, request, job, reporter, responder, ended
        )
        responder.streamed, responder.server_timing = body.streamed, reporter.server_timing
        responder.on_lag, call.abort = driver.client_lags, driver.give_up
        call.job = call.held.job = job
        model.fleet.admit(job, driver)
        return driver.client_left


def _tokens_in_context(body: Body, text: PromptText, size: Count, model: ServedModel) -> int:
    """Refuses a prompt that is surely too long. A close call is the backend's to make."""
    longest = model.max_len
    if not longest or text.prompts > 1 or size.tokens <= longest:
        return size.tokens
    margin = {"ids": 1.0, "backend": 1.05, "tokenizer": 1.05}.get(size.method)
    truncates = body.get("truncate_prompt_tokens") is not None or not model.dialect.has_seams
    if margin and size.tokens > margin * longest and body.route in CHUNKED and not truncates:
        message = (
            f"This model's maximum context length is {longest} tokens. "
            f"However, your prompt contains {size.tokens} input tokens."
        )
        raise Refusal(400, message, CONTEXT_OVERFLOW, "messages" if body.is_chat else "prompt")
    return longest

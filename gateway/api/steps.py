"""The steps that take a request on a scheduled route to its scheduler. Any may refuse it."""

from itertools import count
from time import monotonic

from gateway.api import headers as from_headers
from gateway.api.calls import Call
from gateway.api.isolation import keep_cache_apart, keep_ids_apart
from gateway.api.shared import ApiState
from gateway.apis.body import Body
from gateway.errors import CONTEXT_OVERFLOW, Refusal, bad_request, no_backend
from gateway.live.catalog import ServedModel
from gateway.prompts.counting import Count
from gateway.prompts.describing import describe
from gateway.prompts.sizing import Prompt, read_prompt
from gateway.prompts.text import PromptText
from gateway.relay.answer import Answer
from gateway.relay.reporting import Reporter
from gateway.relay.request import RelayRequest, plan_request
from gateway.relay.scheduled import ScheduledDriver
from gateway.relay.stored.driver import StoredDriver
from gateway.scheduling.job import Job
from gateway.scheduling.types import Slo
from gateway.state.responses import Stored
from gateway.telemetry.record import RequestRecord
from gateway.tenants.tenant import Tenant

_job_ids = count()


class AdmissionSteps:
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

    async def run(self) -> None:
        call, body, model = self._call, self._body, self._model
        self._check_stream_options()
        is_vllm = model.dialect.has_seams or model.card.get("owned_by") == "vllm"
        call.responder.form.take_request(body, model.name, is_vllm)
        slo = self._choose_slo()
        self._require_room_in_queue()
        await keep_ids_apart(self._api, body, self._tenant)
        await keep_cache_apart(self._api, body.api.path, body, self._tenant, model)
        self._services.quarantine.check(body, call.arrived)
        prompt, tokens = await self._read_prompt()
        await call.charge(tokens, self._repeated_tokens(prompt))
        self._require_room_in_queue()  # Again, since reading and charging may have waited.
        request = plan_request(body, prompt.text, model, call.request_id, slo)
        self._schedule(request, self._make_job(request, prompt, tokens, slo), prompt)

    def _check_stream_options(self) -> None:
        """vLLM refuses this too, but its legs are streamed, so it would not see it."""
        body = self._body
        stitched = body.api.has_choices and self._model.dialect.has_seams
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

    def _make_job(self, request: RelayRequest, prompt: Prompt, tokens: int, slo: Slo) -> Job:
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

    def _schedule(self, request: RelayRequest, job: Job, prompt: Prompt) -> None:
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

        reporter = Reporter(call.route, job, prompt.count, call.trace, self._api.metrics)
        kind = StoredDriver if responder.form.is_stored else ScheduledDriver
        call.driver = driver = kind(
            self._services, model.fleet, request, job, reporter, responder, ended
        )
        responder.streamed, responder.server_timing = body.streamed, reporter.server_timing
        call.job = call.held.job = job
        model.fleet.admit(job, driver)


def _tokens_in_context(body: Body, text: PromptText, size: Count, model: ServedModel) -> int:
    """Refuses a prompt that is surely too long. A close call is the backend's to make."""
    longest = model.max_len
    if not longest or text.prompts > 1 or size.tokens <= longest:
        return size.tokens
    margin = {"ids": 1.0, "backend": 1.05, "tokenizer": 1.05}.get(size.method)
    truncates = body.get("truncate_prompt_tokens") is not None or not model.dialect.has_seams
    if margin and size.tokens > margin * longest and body.api.has_choices and not truncates:
        message = (
            f"This model's maximum context length is {longest} tokens. "
            f"However, your prompt contains {size.tokens} input tokens."
        )
        raise Refusal(400, message, CONTEXT_OVERFLOW, body.api.prompt_field)
    return longest

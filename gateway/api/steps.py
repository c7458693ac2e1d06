"""The steps that take a request on a scheduled route to its scheduler. Any may refuse it."""

from dataclasses import dataclass, replace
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
from gateway.tenants.tenant import Tenant

_job_ids = count()


@dataclass(slots=True)
class AdmissionSteps:
    api: ApiState
    call: Call
    tenant: Tenant
    body: Body
    model: ServedModel
    # The response that it continues.
    stored: Stored | None

    async def run(self) -> None:
        call, body, model = self.call, self.body, self.model
        call.responder.streamed = body.streamed
        self._check_stream_options()
        model.dialect.check(body.get)
        is_vllm = model.dialect.has_seams or model.card.get("owned_by") == "vllm"
        call.responder.form.take_request(body, model.name, is_vllm)
        slo = self._choose_slo()
        self._require_room_in_queue()
        await keep_ids_apart(self.api, body, self.tenant)
        await keep_cache_apart(self.api, body.api.path, body, self.tenant, model)
        self.api.services.quarantine.check(body, call.arrived)
        prompt, tokens = await self._read_prompt()
        await call.charge(tokens, self._repeated_tokens(prompt))
        self._require_room_in_queue()  # Again, since reading and charging may have waited.
        request = plan_request(body, prompt.text, model, call.request_id, slo)
        self._schedule(request, self._make_job(request, prompt, tokens, slo), prompt)

    def _check_stream_options(self) -> None:
        """vLLM refuses this too, but its legs are streamed, so it would not see it."""
        body = self.body
        stitched = body.api.has_choices and self.model.dialect.has_seams
        if stitched and body.stream_options and not body.streamed:
            raise bad_request("stream_options needs stream: true.", "stream_options")

    def _choose_slo(self) -> Slo:
        call, default = self.call, self.tenant.settings.usual_class
        slo = from_headers.requested_slo(call.headers, self.model.classes, default, call.is_flex)
        call.slo_class = slo.name
        asked_by = "X-SLO-Class" if from_headers.class_name(call.headers, False) else "service_tier"
        # A time that the config gives its class, or `off`, is the operator's word.
        if call.longest_wait is not None and slo.longest_wait is None:
            slo = replace(slo, longest_wait=call.longest_wait)
        return self.tenant.within_bounds(slo, self.model.classes[slo.name], asked_by)

    def _require_room_in_queue(self) -> None:
        """A full queue refuses only the tenants that hold more than their share of it."""
        fleet, tenant = self.model.fleet, self.tenant.name
        if self.api.services.cluster.fleets.get(fleet.name) is not fleet:
            raise no_backend()
        scheduler, limit = fleet.scheduler, self.api.services.settings.limits.queue
        if scheduler.waiting >= limit:
            waiting = scheduler.waiting_by_tenant()
            share = limit / len(waiting.keys() | {tenant})
            if not waiting or waiting.get(tenant, 0) >= share or scheduler.waiting >= 2 * limit:
                message = f"The queue is full, at {limit} requests."
                wait = scheduler.retry_after(tenant, monotonic())
                raise Refusal(429, message, "overloaded", retry_after=wait)

    async def _read_prompt(self) -> tuple[Prompt, int]:
        """With the tokens that it will take of the context."""
        self.call.trace.phase("tokenize")
        body, model, cache = self.body, self.model, self.tenant.cache
        prompt = await read_prompt(body, model.counter, cache, model.max_len, self._charge_estimate)
        earlier = self.stored.tokens if self.stored else 0
        return prompt, _tokens_in_context(body, prompt.text, prompt.count, model) + earlier

    def _repeated_tokens(self, prompt: Prompt) -> int:
        """Those of an earlier turn, which are likely to be cached."""
        earlier = self.stored or (prompt.sighting and prompt.sighting.earlier)
        return earlier.tokens if earlier else 0

    async def _charge_estimate(self, tokens: int) -> None:
        await self.call.charge(min(tokens, self.model.max_len or tokens))

    def _make_job(self, request: RelayRequest, prompt: Prompt, tokens: int, slo: Slo) -> Job:
        call, model, stored, tenant = self.call, self.model, self.stored, self.tenant.name
        prefix = () if stored else prompt.hashes.marks(tokens)
        spec = describe(
            self.body,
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
        call, model, body, responder = self.call, self.model, self.body, self.call.responder
        body.forget_values()

        def ended(status: int, answer: Answer) -> None:
            record = call.record(status)
            record.streamed, record.has_tools = body.streamed, body.has_tools
            if status == 200 and prompt.text.prompts == 1 and not self.stored and answer.counts[0]:
                # A pinned one may have fields, such as a suffix, that only its backend counts.
                is_same_text = not (request.rules.why_pinned and request.is_stitched)
                prompt.counted(
                    model.counter, record.input_tokens, is_same_text, record.output_tokens
                )
                model.counter.saw_stream(answer.token_events, record.output_tokens)
            if self.api.services.settings.request_log and record.output_tokens:
                record.prefix = self.api.ids.prefix(job, prompt.hashes.marks(record.input_tokens))
            call.ended(record)

        call.reporter = reporter = Reporter(job, prompt.count, call.trace, self.api.metrics)
        kind = StoredDriver if responder.form.is_stored else ScheduledDriver
        driver = kind(self.api.services, model.fleet, request, reporter, responder, ended)
        responder.server_timing = reporter.server_timing
        call.held.job = job
        call.hand_to(driver)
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

"""Chat and completions: reads a request, sizes it, and hands it to the scheduler and the relay."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import count
from random import getrandbits
from time import monotonic

from opentelemetry.trace import Tracer
from starlette.types import Receive, Scope, Send

from gateway.api import headers as from_headers
from gateway.api.outlet import Outlet
from gateway.errors import Refusal
from gateway.live.fleet import ServedModel
from gateway.prompts.body import Body, Route
from gateway.prompts.counting import Count
from gateway.prompts.prefixes import prefix_marks
from gateway.prompts.seams import seam_rules
from gateway.prompts.text import PromptText, prompt_text
from gateway.relay.request import Request
from gateway.relay.runner import CLIENT_LEFT, Runner, Services
from gateway.relay.story import Story
from gateway.scheduling.job import Job
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.spans import RequestTrace


class Completions:
    """Plain ASGI, because FastAPI's request and response objects cost more than the relay does."""

    def __init__(
        self,
        services: Services,
        metrics: Metrics,
        tracer: Tracer | None,
        on_record: Callable[[RequestRecord], None],
    ) -> None:
        self.accepting = True
        self._services, self._settings = services, services.settings
        self._metrics, self._tracer, self._on_record = metrics, tracer, on_record
        self._classes = services.settings.slo_classes()
        self._job_ids = count()

    async def serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name.decode("latin-1"): v.decode("latin-1") for name, v in scope["headers"]}
        request_id = from_headers.request_id(headers)
        outlet = Outlet(scope, send, self._settings, request_id)
        operation = "chat" if route is Route.CHAT else "text_completion"
        trace = RequestTrace(self._tracer, headers, operation)
        try:
            runner = await self._admit(route, headers, receive, request_id, outlet, trace)
        except Refusal as refusal:
            self._metrics.requests.labels(route, refusal.status).inc()
            trace.end(refusal.status, None)
            outlet.end(None, refusal)
            return await outlet.run()
        watcher = asyncio.create_task(_watch_for_hang_up(receive, runner))
        try:
            await outlet.run()
        finally:
            watcher.cancel()
            runner.client_left()

    async def _admit(
        self,
        route: Route,
        headers: Mapping[str, str],
        receive: Receive,
        request_id: str,
        outlet: Outlet,
        trace: RequestTrace,
    ) -> Runner:
        arrived, services = monotonic(), self._services
        from_headers.require_key(headers, self._settings.api_keys)
        slo = from_headers.requested_slo(headers, self._classes)
        self._require_room()
        body = Body(route, await self._read(headers, receive))
        model = services.fleet.model(body.model)
        services.quarantine.check(body, arrived)

        trace.phase("tokenize")
        text = prompt_text(body)
        size = await model.counter.count(body, text)
        self._require_room()
        tokens = _tokens_in_context(body, text, size, model)
        rules = seam_rules(body, text, model.resumes_chat or not body.is_chat, model.speculative)
        job = Job(
            next(self._job_ids),
            arrived,
            tokens,
            slo,
            prefix_marks(body, text, tokens),
            eligible=model.backends,
            can_hand_off=not rules.why_pinned and body.token_limit != 1,
            keeps_first_token=rules.reuses_export_token,
            movable=not rules.why_uncut,
            observed=not rules.in_one_piece,
        )
        body.forget_values()

        def ended(record: RequestRecord) -> None:
            self._metrics.requests.labels(route, record.status).inc()
            if record.status == 200 and not rules.why_pinned:
                model.counter.reported(size, record.input_tokens)
            self._on_record(record)

        request = Request(body, rules, request_id, model.name, model.max_len, getrandbits(30))
        story = Story(job, size, trace, self._metrics)
        runner = Runner(services, request, job, story, outlet, ended)
        outlet.streamed, outlet.server_timing = body.streamed, story.server_timing
        outlet.on_lag = runner.client_lags
        services.driver.admit(job, runner)
        return runner

    def _require_room(self) -> None:
        if not self.accepting:
            raise Refusal(503, "The gateway is shutting down.", "shutting_down", retry_after=1)
        if self._services.driver.scheduler.waiting >= (limit := self._settings.limits.queue):
            message = f"The queue is full, at {limit} requests."
            raise Refusal(429, message, "overloaded", retry_after=1)

    async def _read(self, headers: Mapping[str, str], receive: Receive) -> bytes:
        limit = self._settings.limits.body_bytes
        declared = headers.get("content-length", "")
        pieces, size = [], 0
        try:
            async with asyncio.timeout(self._settings.timeouts.request_body):
                while max(size, int(declared or 0)) <= limit:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Refusal(CLIENT_LEFT, "The client hung up.")
                    pieces.append(message.get("body", b""))
                    size += len(pieces[-1])
                    if size <= limit and not message.get("more_body"):
                        return b"".join(pieces)
        except TimeoutError:
            raise Refusal(408, "The request's body came too slowly.", "request_timeout") from None
        raise Refusal(413, f"The body is over the limit of {limit} bytes.", "request_too_large")


def _tokens_in_context(body: Body, text: PromptText, size: Count, model: ServedModel) -> int:
    """Refuses a prompt that is surely too long. A close call is the backend's to make."""
    longest = model.max_len
    if not longest or text.prompts > 1 or size.tokens <= longest:
        return size.tokens
    margin = {"ids": 1.0, "backend": 1.05, "tokenizer": 1.05}.get(size.method)
    if margin and size.tokens > margin * longest and body.get("truncate_prompt_tokens") is None:
        message = (
            f"This model's maximum context length is {longest} tokens. "
            f"However, your prompt contains {size.tokens} input tokens."
        )
        raise Refusal(
            400, message, "context_length_exceeded", "messages" if body.is_chat else "prompt"
        )
    return longest


async def _watch_for_hang_up(receive: Receive, runner: Runner) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    runner.client_left()

"""Joins a request's life cycle to its scheduler: decisions become events, and news is booked."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, time

from gateway.errors import CLIENT_LEFT
from gateway.live.fleet import Fleet
from gateway.relay import commands
from gateway.relay.answer import Answer
from gateway.relay.driver import Client, Driver
from gateway.relay.faults import MALFORMED, Fault, token_count
from gateway.relay.forwarded.answer import ForwardedAnswer
from gateway.relay.forwarded.background import wait_for_end
from gateway.relay.lifecycle import Event, State
from gateway.relay.prefixes.prompt_ids import PromptIds
from gateway.relay.prefixes.pulls import Pull
from gateway.relay.prefixes.slices import Slices
from gateway.relay.reader import LegReader
from gateway.relay.reporting import Reporter
from gateway.relay.request import Request
from gateway.relay.retries import Retries
from gateway.relay.services import Seam, Services
from gateway.relay.stitched.answer import StitchedAnswer
from gateway.relay.withheld import Withheld
from gateway.scheduling.decisions import Decision, Move, Start
from gateway.scheduling.job import Job, Stage
from gateway.state.responses import Stored
from gateway.telemetry.record import RequestRecord

# After a hang-up, an export that should end this soon is given twice as long to do so.
_LINGER = 0.3
# An answer in one piece gets this long for each token that it may have.
_SECONDS_PER_TOKEN = 0.2
_OTHER_WEIGHTS = "no other backend has the same weights"


class _Weights:
    """Those that began an answer."""

    def __init__(self, services: Services, request: Request) -> None:
        self.name, self._servers, self._model = "", services.cluster.servers, request.model

    def begin_on(self, backend: str) -> str:
        self.name = self._servers[backend].weights_of(self._model)
        return self.name

    def ask_if_same(self, backend: str) -> commands.Ask:
        server = self._servers[backend]
        return commands.Ask(backend, lambda _: server.still_has(self._model, self.name))


class ScheduledDriver(Driver):
    def __init__(
        self,
        services: Services,
        fleet: Fleet,
        request: Request,
        job: Job,
        reporter: Reporter,
        client: Client,
        on_end: Callable[[RequestRecord, Answer], None],
    ) -> None:
        answer = (
            StitchedAnswer(request, client.form)
            if request.is_stitched
            else ForwardedAnswer(request, client.form, services.cluster.end_tokens)
        )
        if request.stores and services.responses.is_shared:
            client = Withheld(client)
        retries, self._weights = (
            Retries(services, request.model, request.body),
            _Weights(services, request),
        )
        super().__init__(services, answer, client, retries, self._weights.ask_if_same)
        self.request_id = request.request_id
        self._request, self._job, self._reporter, self._on_end = request, job, reporter, on_end
        self._fleet, self._scheduler = fleet, fleet.scheduler
        self._response_id: str | None = None
        self._has_left = False
        self._move: Move | None = None
        self._failed_on = ""
        self._ids, self._was_sliced = PromptIds(request), False
        # What waits for its pull to end.
        self._pulling: Start | None = None

    @property
    def why_unmovable(self) -> str | None:
        why = self._life.answer.why_uncut or self._life.why_not_moved
        return why or (_OTHER_WEIGHTS if self._has_only_other_weights() else None)

    def _has_only_other_weights(self) -> bool:
        job = self._job
        others = [name for name in self._fleet.least_loaded(job.spec.model) if name != job.backend]
        return bool(others) and not any(map(job.may_use, others))

    def obey(self, decision: Decision) -> None:
        if isinstance(decision, Start):
            self._pull(decision) if decision.pull_from else self._start(decision)
        elif isinstance(decision, Move):
            self._move = decision
            self.feed(Event.MOVE_ORDERED, decision.target, decision.with_kv)
        else:
            self.give_up(decision.refusal)

    def _pull(self, start: Start) -> None:
        self._pulling = start
        self._reporter.pulling(start)
        pull = Pull(self._services, self._request, self._ids, self._headers())
        self.feed(Event.PULL_ORDERED, pull.fetch(start))

    def _start(self, start: Start) -> None:
        self._reporter.started(start)
        if start.slice_end:
            self._was_sliced, slices = True, Slices(self._request, self._ids)
            return self.feed(Event.SLICE_ORDERED, slices.prefill(start.backend, start.slice_end))
        if (job := self._job).generated:
            self._show_move("failover", self._failed_on, start.backend)
        elif not job.spec.bound:
            alike = self._fleet.alike(job.spec.model, self._weights.begin_on(start.backend))
            self._scheduler.eligible_changed(job, alike)
        self.feed(Event.STARTED, start.backend, start.hand_off)

    def client_left(self) -> None:
        self._has_left = True
        if self._request.is_background and self._leg and not self._response_id:
            return  # It will run on, and only its id lets us see when it ends.
        exports = self._life.state is State.EXPORTING
        if lingers := exports and self._scheduler.backlog(self._job.backend, monotonic()) < _LINGER:
            asyncio.get_running_loop().call_later(2 * _LINGER, self.feed, Event.HUNG_UP)
        self.feed(Event.HUNG_UP, lingers)

    def client_lags(self, lagging: bool) -> None:
        if not self._has_ended:
            self._scheduler.reader_changed(self._job, lagging)
            super().client_lags(lagging)

    def check_clocks(self, now: float, paused: float) -> None:
        if self._has_ended:
            return
        waits = self._life.state is State.QUEUED and not self._waiting
        if waits and self._job.stage is not Stage.QUEUED:
            raise RuntimeError("the scheduler booked a request and never told it")
        super().check_clocks(now, paused)

    def _new_reader(self, leg: commands.OpenLeg) -> LegReader:
        reader = LegReader(self.feed, leg.streamed, self._services.settings.limits.event_bytes)
        reader.count_token = partial(self._scheduler.add_tokens, self._job, 1)
        reader.write_token, reader.write = self._client.write_token, self._client.write
        return reader

    def _headers(self) -> dict[str, str]:
        return self._reporter.trace.headers()

    def _grace(self, now: float) -> tuple[float, float]:
        tokens = 0
        if self._leg and not (self._leg.streamed or self._leg.exports):
            tokens = self._request.longest_answer(bool(self._server.load.running))
        return now - self._job.last_token, _SECONDS_PER_TOKEN * tokens

    def _tell(self, news: commands.News) -> None:
        job, scheduler = self._job, self._scheduler
        if isinstance(news, commands.CountTokens):
            scheduler.tokens_came(job, news.count, monotonic())
            if not self._leg_has_tokens:
                if not (self._leg and self._leg.exports):
                    self._reporter.decoding()
                self._fleet.stage_changed()
        elif isinstance(news, commands.CountPrompt):
            if news.tokens:
                # The first slice has told what was cached, and the rest is the slices' work.
                cached = None if self._was_sliced else news.cached
                scheduler.prompt_counted(job, news.tokens, cached)
        elif isinstance(news, commands.Rewind):
            scheduler.tokens_recounted(job, news.kept_tokens)
        elif isinstance(news, commands.ChooseDecoder):
            self._server.exported(news.lease)
            # A turn later, so that the first token has gone to the client.
            self._wait_for(asyncio.sleep(0, news.lease is not None), self._land)
        elif isinstance(news, commands.EndSlice):
            scheduler.sliced(job, news.cached, monotonic(), news.declined)
            self._fleet.decide_soon()
        elif isinstance(news, commands.EndPull):
            self._reporter.pulled(news.outcome)
            self._wait_for(asyncio.sleep(0, self._pulling), self._start)
        elif isinstance(news, commands.EndMove):
            self._end_move(news.kept_tokens)
        else:
            self._response_id = news.response_id
            self._remember(news.response_id)
            if isinstance(self._client, Withheld):
                self._client.until(self._services.responses.written(news.response_id))
            if self._has_left:
                asyncio.get_running_loop().call_soon(self.client_left)

    def _remember(self, response_id: str) -> None:
        job, request = self._job, self._request
        stored = Stored(
            backend=self._server.name,
            tenant=job.spec.tenant,
            model=job.spec.model,
            tokens=job.context,
            hides_ids=request.hides_ids,
            background=request.is_background,
            aborted=self._life.answer.was_aborted,
        )
        self._services.responses.remember(response_id, stored)

    def _land(self, leased: bool) -> None:
        source = self._job.backend
        landing = self._scheduler.exported(self._job, leased, monotonic())
        self._reporter.landing(landing, source)
        if landing.backend != source and len(self.legs) == 1:
            self._show_move("hand-off", source, landing.backend)
        self.feed(Event.LANDED, landing.backend)
        self._fleet.decide_soon()

    def _end_move(self, kept_tokens: int | None) -> None:
        job, source = self._job, self._job.backend
        if kept_tokens is None or self._move is None:
            self._reporter.stayed(self.why_unmovable)
            return self._scheduler.move_declined(job, movable=not self._life.answer.why_uncut)
        self._scheduler.was_cut(job, kept_tokens, monotonic())
        self._reporter.moved(self._move, source)
        self._show_move(self._move.reason, source, self._move.target)
        self._fleet.stage_changed()

    def _show_move(self, reason: str, source: str, target: str) -> None:
        seam = Seam(time(), self.request_id, reason, source, target, self._job.generated)
        self._services.on_move(seam)

    def _faulted(self, fault: Fault) -> bool:
        # An importer that answers with an error is alive, and could not read its source's KV.
        is_import = self._job.stage is Stage.LANDING and fault is Fault.ERROR
        self._failed_on = self.legs[-2] if is_import else self._job.backend
        self._reporter.faulted(fault, self._failed_on)
        return self._job.stage is not Stage.LANDING  # When an import fails, either end may be.

    def _requeue(self, kept_tokens: int) -> None:
        job, answer = self._job, self._life.answer
        if kept_tokens and not answer.sent and self._has_only_other_weights():
            answer.restart()
            kept_tokens = 0
        if not (kept_tokens or job.spec.bound):
            self._scheduler.eligible_changed(job, self._fleet.eligible(job.spec.model))
        self._scheduler.leg_failed(job, kept_tokens, monotonic(), movable=not answer.why_uncut)
        self._fleet.decide_soon()

    def _ended(self, status: int, end: commands.End) -> None:
        self._client.end(end.body, end.refusal)
        if self._life.answer.runs_on and self._response_id:
            self._scheduler.reader_changed(self._job, paused=True)
            self._services.cluster.background.start(self._follow(self._response_id, status))
        else:
            self._settle(status)

    async def _follow(self, response_id: str, status: int) -> None:
        """Until a background response ends, it is booked, and counts against its tenant."""
        job, answer, server = self._job, self._life.answer, self._server

        def longest() -> float:
            tokens = self._request.longest_answer(bool(server.load.running))
            return self._services.settings.timeouts.first_token + _SECONDS_PER_TOKEN * tokens

        try:
            response = await wait_for_end(server, response_id, longest)
            with suppress(*MALFORMED):
                prompt, output, _ = self._client.form.counts(response["usage"])
                answer.counts = token_count(prompt), (output := token_count(output))
                self._scheduler.tokens_came(job, max(output - job.generated, 0), monotonic())
            if response.get("status") not in ("completed", "incomplete"):
                was_cancelled = response.get("status") == "cancelled"
                status = CLIENT_LEFT if was_cancelled else Fault.LOST.refusal().status
        finally:
            self._settle(status)

    def _settle(self, status: int) -> None:
        job, answer = self._job, self._life.answer
        prompt_tokens, output_tokens = answer.counts
        # With no count from the backend, only what is certain is charged for.
        output_tokens = answer.token_events or None if output_tokens is None else output_tokens
        self._reporter.stayed(answer.why_uncut)
        if output_tokens and job.generated:
            # An event can hold several tokens, which only the backend's count shows.
            self._scheduler.tokens_recounted(job, output_tokens)
        if self._response_id and (status == 200 or answer.was_aborted):
            self._remember(self._response_id)
        self._fleet.release(job, completed=status == 200)
        self._scheduler.usage_reported(job, prompt_tokens, output_tokens)
        if (trace := self._reporter.trace).trace_id:
            shown_id, request = self._client.form.shown_id(answer.id), self._request
            trace.answered(
                shown_id, answer.finish_reasons, request.asked_limit, request.body.streamed
            )
        self._on_end(self._reporter.ended(self._request, self.legs, status), answer)

"""Joins a request's life cycle to its scheduler: decisions become events, and news is booked."""

import asyncio
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic, time

from gateway.backends.faults import Fault
from gateway.backends.legs import Leg, Purpose
from gateway.live.fleet import Fleet
from gateway.relay import commands, events
from gateway.relay.answer import Answer
from gateway.relay.driver import Client, Driver
from gateway.relay.forwarded.answer import ForwardedAnswer
from gateway.relay.reader import LegReader
from gateway.relay.reporting import Reporter
from gateway.relay.request import RelayRequest
from gateway.relay.retries import Retries
from gateway.relay.services import Seam, Services
from gateway.relay.states import State
from gateway.relay.stitched.answer import StitchedAnswer
from gateway.scheduling.decisions import Decision, Move, Pause, Start
from gateway.scheduling.job import Stage

# After a hang-up, an export that should end this soon is given twice as long to do so.
_LINGER = 0.3
# An answer in one piece gets this long for each token that it may have.
SECONDS_PER_TOKEN = 0.2
_OTHER_WEIGHTS = "no other backend has the same weights"


class ScheduledDriver(Driver):
    def __init__(
        self,
        services: Services,
        fleet: Fleet,
        request: RelayRequest,
        reporter: Reporter,
        client: Client,
        on_end: Callable[[int, Answer], None],
    ) -> None:
        facts_of, most_bytes = services.cluster.facts_of, services.settings.limits.event_bytes
        answer = (
            StitchedAnswer(request, client.form, facts_of, most_bytes)
            if request.is_stitched
            else ForwardedAnswer(request, client.form, facts_of)
        )
        retries = Retries(services, request.model, request.body)
        super().__init__(services, answer, client, retries, request)
        self.request_id = request.request_id
        reporter.can_be_redone = not request.rules.why_not_redone
        self._request, self._reporter, self._on_end = request, reporter, on_end
        self._job, self._fleet, self._scheduler = reporter.job, fleet, fleet.scheduler
        # The weights that began its answer, and the backend on which it last failed.
        self._weights = self._failed_on = ""
        self._was_sliced = False
        # Why it waits to go on, where that is not for a fault.
        self._left_for = ""
        self._move: Move | Pause | None = None
        # What waits for its pull to end.
        self._pulling: Start | None = None

    @property
    def why_unmovable(self) -> str | None:
        why = self._life.answer.resume.why_not or self._life.why_not_moved
        return why or (_OTHER_WEIGHTS if self._has_only_other_weights() else None)

    def obey(self, decision: Decision) -> None:
        if isinstance(decision, Start):
            self._turn_to(decision.backend)
            self._pull(decision) if decision.pull_from else self._start(decision)
        elif isinstance(decision, Move):
            self._move = decision
            self.feed(events.MoveOrdered(decision.target, decision.with_kv))
        elif isinstance(decision, Pause):
            self._move = decision
            self.feed(events.MoveOrdered("", with_kv=False))
        else:
            self.give_up(decision.refusal)

    def client_left(self) -> None:
        if lingers := not self._has_ended and self._export_will_end_soon():
            asyncio.get_running_loop().call_later(2 * _LINGER, self.feed, events.HungUp())
        self.feed(events.HungUp(lingers))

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
        if self._services.cluster.evictions and self._is_to_be_evicted(now):
            self.feed(events.Evicted())

    def _is_to_be_evicted(self, now: float) -> bool:
        job, evictions = self._job, self._services.cluster.evictions
        if self._life.state is not State.RUNNING or job.spec.bound or job.stage is Stage.LANDING:
            return False
        if all(now < evictions.get(name, inf) for name in (self._server.name, self._server.label)):
            return False
        others = self._fleet.least_loaded(job.spec.model)
        return bool(self.why_unmovable) and any(map(job.may_use, others))

    def _export_will_end_soon(self) -> bool:
        exporter = self._life.answer.hand_off.exporter
        return exporter in self._servers and self._backlog(exporter) < _LINGER

    def _backlog(self, backend: str) -> float:
        return self._services.cluster.fleet_of(backend).scheduler.backlog(backend, monotonic())

    def _has_only_other_weights(self) -> bool:
        job = self._job
        others = [name for name in self._fleet.least_loaded(job.spec.model) if name != job.backend]
        return bool(others) and not any(map(job.may_use, others))

    def _pull(self, start: Start) -> None:
        self._pulling, request, prompt_tokens = start, self._request, self._job.prompt_tokens
        self._reporter.pulling(start)
        source, target = self._servers.get(start.pull_from), self._server
        if not (source and source.can_send_kv(target, request.model)):
            return self._tell(commands.EndPull("declined"))
        # A call may take as long as the prefill that it saves, after the work ahead of it. Both
        # must end before the target is taken to be silent.
        timeouts, speed = self._services.settings.timeouts, self._scheduler.backend(target.name)
        tokens = start.pull_tokens if request.is_stitched else prompt_tokens
        own = timeouts.probe + speed.full_step * tokens / speed.chunk_size
        out, back = (
            min(own + self._backlog(s.name), timeouts.first_token / 3) for s in (source, target)
        )
        share, block = start.pull_tokens / prompt_tokens, source.spec.block_size
        self.feed(events.PullOrdered(target.name, source.name, share, block, (out, back)))

    def _start(self, start: Start) -> None:
        reason, self._left_for = self._left_for or "failover", ""
        self._reporter.started(start, reason)
        if start.slice_end:
            self._was_sliced = True
            return self.feed(events.SliceOrdered(start.backend, start.slice_end))
        if (job := self._job).generated:
            self._show_move(reason, self._failed_on, start.backend)
        else:
            self._weights = self._server.weights_of(job.spec.model)
            if not job.spec.bound:
                self._scheduler.eligible_changed(
                    job, self._fleet.alike(job.spec.model, self._weights)
                )
        self.feed(events.Started(start.backend, start.hand_off, start.keeps_first_token))

    def _new_reader(self, leg: Leg) -> LegReader:
        reader = LegReader(self.feed, leg.streamed, self._services.settings.limits.event_bytes)
        reader.count_token = partial(self._scheduler.add_tokens, self._job, 1)
        reader.write_token, reader.write = self._client.write_token, self._client.write
        return reader

    def _headers(self) -> dict[str, str]:
        return self._reporter.trace.headers()

    def _grace(self, now: float) -> tuple[float, float]:
        tokens = 0
        if self._leg and not self._leg.streamed and self._leg.purpose is Purpose.ANSWER:
            tokens = self._request.longest_answer(bool(self._server.load.running))
        return now - self._job.last_token, SECONDS_PER_TOKEN * tokens

    def _tell(self, news: commands.News) -> None:
        job, scheduler = self._job, self._scheduler
        match news:
            case commands.CountTokens():
                scheduler.tokens_came(job, news.count, monotonic())
                if not self._leg_has_tokens:
                    if not (self._leg and self._leg.purpose is Purpose.EXPORT):
                        self._reporter.decoding()
                    self._fleet.stage_changed()
            case commands.Repeated(is_forced) if job.stage is Stage.PREFILLING:
                scheduler.redo_began(job, monotonic())
                self._reporter.redoing(is_forced)
                self._fleet.stage_changed()
            case commands.CountPrompt(tokens, cached) if tokens:
                # The first slice has told what was cached, and the rest is the slices' work.
                scheduler.prompt_counted(job, tokens, None if self._was_sliced else cached)
            case commands.Rewind(kept_tokens):
                scheduler.tokens_recounted(job, kept_tokens)
                answer = self._life.answer
                self._reporter.resumed(is_redo=answer.way is answer.redo or not kept_tokens)
            case commands.CheckWeights(backend):
                self._turn_to(backend)
                same = self._server.still_has(job.spec.model, self._weights)
                self._wait_for(same, lambda same: self.feed(events.WeightsChecked(same)))
            case commands.NoteLease(lease) if lease.source in self._servers:
                self._servers[lease.source].exported(lease)
            case commands.ChooseDecoder(has_lease):
                # A turn later, so that the first token has gone to the client.
                self._wait_for(asyncio.sleep(0, has_lease), self._land)
            case commands.EndSlice(cached, declined):
                scheduler.sliced(job, cached, monotonic(), declined)
                self._fleet.decide_soon()
            case commands.EndPull(outcome):
                self._reporter.pulled(outcome)
                self._wait_for(asyncio.sleep(0, self._pulling), self._start)
            case commands.EndMove(kept_tokens):
                self._end_move(kept_tokens)

    def _land(self, leased: bool) -> None:
        source = self._job.backend
        landing = self._scheduler.exported(self._job, leased, monotonic())
        self._reporter.landing(landing, source)
        if landing.backend != source and len(self.legs) == 1:
            self._show_move("hand-off", source, landing.backend)
        self.feed(events.Landed(landing.backend))
        self._fleet.decide_soon()

    def _end_move(self, kept_tokens: int | None) -> None:
        job, source = self._job, self._job.backend
        if kept_tokens is None or self._move is None:
            self._reporter.stayed(self.why_unmovable)
            return self._scheduler.move_declined(job, movable=not self._life.answer.resume.why_not)
        if isinstance(self._move, Pause):
            self._left_for, self._failed_on = "gave_way", source
            self._reporter.paused()
            self._scheduler.paused(job, kept_tokens, monotonic())
            return self._fleet.decide_soon()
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

    def _retry(self, retry: commands.Retry) -> None:
        if retry.cause is None:
            self._left_for, self._failed_on = "drain", self._job.backend
        super()._retry(retry)

    def _requeue(self, kept_tokens: int) -> None:
        job, answer = self._job, self._life.answer
        if kept_tokens and not answer.commit.is_sent and self._has_only_other_weights():
            answer.restart()
            kept_tokens = 0
        if not (kept_tokens or job.spec.bound):
            self._scheduler.eligible_changed(job, self._fleet.eligible(job.spec.model))
        self._scheduler.leg_failed(job, kept_tokens, monotonic(), movable=not answer.resume.why_not)
        self._fleet.decide_soon()

    def _ended(self, status: int, end: commands.End) -> None:
        self._client.end(end.body, end.refusal)
        self._settle(status)

    def _settle(self, status: int) -> None:
        job, answer, request = self._job, self._life.answer, self._request
        prompt_tokens, output_tokens = answer.counts
        # With no count from the backend, only what is certain is charged for.
        output_tokens = answer.token_events or None if output_tokens is None else output_tokens
        self._reporter.stayed(answer.resume.why_not)
        if output_tokens and job.generated:
            # An event can hold several tokens, which only the backend's count shows.
            self._scheduler.tokens_recounted(job, output_tokens)
        self._fleet.release(job, completed=status == 200)
        self._scheduler.usage_reported(job, prompt_tokens, output_tokens)
        if (trace := self._reporter.trace).trace_id:
            shown_id, reasons = self._client.form.shown_id(answer.id), answer.finish_reasons
            trace.answered(shown_id, reasons, request.asked_limit, request.body.streamed)
        self._on_end(status, answer)

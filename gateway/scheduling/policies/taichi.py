"""The default policy. It binds each prefill late, to a backend whose decodes can pay for it."""

from math import inf

from gateway.errors import Refusal
from gateway.scheduling import affinity, handoff
from gateway.scheduling.backend import Backend
from gateway.scheduling.decisions import Landing, Move, Refuse, Start
from gateway.scheduling.flowing import flow, watermark
from gateway.scheduling.gate import Gates
from gateway.scheduling.job import Job
from gateway.scheduling.policies.base import Policy
from gateway.scheduling.queueing import PrefillQueue
from gateway.scheduling.roles import Roles
from gateway.scheduling.types import Role
from gateway.scheduling.view import FleetView

LOOKAHEAD = 8
# A backend is open while its backlog is under one step, and under this share of the TTFT SLO.
OPEN_SHARE = 0.03
# How long after its longest wait a request passes the gate too.
GRACE = 5.0
# Batch work leaves KV for the rest, and when starved it goes first only this often.
BATCH_WATERMARK, BATCH_TRICKLE = 0.8, 1.0


class TaiChi(Policy):
    hands_off_because = "step_too_slow"

    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._queue = PrefillQueue()
        self._roles = Roles(view)
        self._gates = Gates(view)
        self._grew = False
        self._tightest_ttft = inf
        self._last_batch_start = -inf

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def queue_tick(self) -> float:
        return min(max(0.01, self._tightest_ttft / 200), 0.05)

    def queued(self) -> list[Job]:
        return list(self._queue)

    def enqueue(self, job: Job, now: float) -> None:
        backends = self.view.candidates(job)
        quickest = min([b.prefill_seconds(job, b.cached_tokens(job)) for b in backends])
        job.latest_start = job.deadline - quickest
        self.view.attainment.arrived(born_late=quickest > job.slo.ttft)
        self._tightest_ttft = min(self._tightest_ttft, job.slo.ttft)
        self._queue.add(job)
        self._grew = True

    def withdraw(self, job: Job) -> None:
        self._queue.remove(job)

    def choose_decoder(self, job: Job, source: Backend, now: float) -> Landing:
        return handoff.choose_decoder(self.view, job, source, now)

    def tick(self, now: float) -> list[Move]:
        self._roles.update(now)
        self._gates.forget()
        self._tightest_ttft *= 1.01  # A class that has gone away is forgotten.
        if not self.view.tuning.flow_decodes:
            return []
        return flow(self.view, now, prefills_wait=bool(self._queue.on_time))

    def dispatch(self, now: float) -> list[Start | Refuse]:
        decisions: list[Start | Refuse] = [*self._demote_the_doomed(now)]
        while self._queue and (start := self._next_start(now)):
            decisions.append(start)
        return decisions

    def _demote_the_doomed(self, now: float) -> list[Refuse]:
        queue, usable = self._queue, self.view.ledger.usable
        doomed = queue.too_late(now)
        if not doomed and self._grew and len(queue.on_time) > 1:
            self._grew = False
            doomed = queue.overflow(now, sum([b.backlog(now) for b in usable]), len(usable))
        refused: list[Refuse] = []
        for job in doomed:
            # A request that an idle backend can take at once costs nobody anything.
            if job.slo.shed and (len(queue) > 1 or all(b.requests for b in usable)):
                queue.remove(job)
                message = "The fleet is overloaded, and this request would miss its SLO."
                refused.append(Refuse(job, Refusal(429, message, "overloaded", retry_after=1)))
            else:
                queue.demote(job)
        return refused

    def _next_start(self, now: float) -> Start | None:
        queue, max_wait = self._queue, self.view.tuning.max_wait
        limit = OPEN_SHARE * self._tightest_ttft
        backends = [b for b in self.view.ledger.usable if b.is_open(limit, now)]
        if not backends:
            return None
        self._gates.begin_pass()
        backends.sort(key=lambda b: (b.role is Role.DECODE, b.backlog(now), b.decode_step()))

        if queue.demoted and (overdue := now - (job := queue.demoted[0]).arrived - max_wait) > 0:
            gated = overdue < GRACE and not self._skips_gate(job)
            if start := self._try(job, backends, gated, "waited_longest", now):
                return start
            if overdue > GRACE:
                # It needs room, which later requests must not keep taking.
                backends = [b for b in backends if not job.may_use(b.name)]
        if queue.batch and now - queue.batch[0].arrived > max_wait:
            starved = now - self._last_batch_start > BATCH_TRICKLE
            if starved and (start := self._try(queue.batch[0], backends, True, "batch", now)):
                return start
        for job in queue.on_time[:LOOKAHEAD]:
            if start := self._try(job, backends, True, "least_slack", now):
                return start
        for job in queue.demoted[:LOOKAHEAD]:
            if start := self._try(job, backends, not self._skips_gate(job), "demoted", now):
                return start
        if queue.batch and not queue.on_time:
            return self._try(queue.batch[0], backends, True, "batch", now)
        return None

    def _skips_gate(self, job: Job) -> bool:
        """Do no harm: a late request waits for others only while that serves a user's own SLO."""
        return not job.slo.chosen or self.view.attainment.collapsed

    def _try(
        self, job: Job, open_backends: list[Backend], gated: bool, reason: str, now: float
    ) -> Start | None:
        most = BATCH_WATERMARK if job.slo.is_batch else 1.0
        for backend, cached in affinity.worth_trying(self.view, job, open_backends, now):
            tokens = job.context - cached
            if gated and self._gates.shut_to(job, backend, tokens, now):
                continue
            if not backend.has_room(job.context, min(watermark(backend), most)):
                continue
            seconds = backend.prefill_seconds(job, cached)
            if not job.demoted and now + backend.wait(now) + seconds > job.deadline:
                continue
            if gated and not self._gates.admit(job, backend, tokens, seconds, now):
                continue
            pin_reason = handoff.why_pin(self.view, job, backend, cached, now)
            self._queue.remove(job)
            if job.slo.is_batch:
                self._last_batch_start = now
            return self.start(job, backend, reason, pin_reason, now)
        return None

"""The default policy. It binds each prefill late, to a backend whose decodes can pay for it."""

from math import inf

from gateway.errors import Refusal
from gateway.scheduling import handoff
from gateway.scheduling.backend import Backend
from gateway.scheduling.decisions import Landing, Move, Refuse, Start
from gateway.scheduling.flowing import flow
from gateway.scheduling.gate import Gate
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


class TaiChi(Policy):
    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._queue = PrefillQueue()
        self._roles = Roles(view)
        self._gates: dict[Backend, Gate] = {}
        self._grew = False
        self._tightest_ttft = inf

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def queued(self) -> list[Job]:
        return list(self._queue)

    def enqueue(self, job: Job, now: float) -> None:
        backends = self.view.candidates(job)
        quickest = min([b.prefill_seconds(job, b.cached_tokens(job)) for b in backends])
        job.latest_start = job.deadline - quickest
        self._tightest_ttft = min(self._tightest_ttft, job.slo.ttft)
        self._queue.add(job)
        self._grew = True

    def withdraw(self, job: Job) -> None:
        self._queue.remove(job)

    def choose_decoder(self, job: Job, source: Backend, now: float) -> Landing:
        return handoff.choose_decoder(self.view, job, source, now)

    def tick(self, now: float) -> list[Move]:
        self._roles.update(now)
        self._tightest_ttft *= 1.01
        return flow(self.view, now) if self.view.tuning.flow_decodes else []

    def dispatch(self, now: float) -> list[Start | Refuse]:
        decisions: list[Start | Refuse] = []
        self._gates.clear()
        decisions += self._demote_the_doomed(now)
        while self._queue and (start := self._next_start(now)):
            decisions.append(start)
        return decisions

    def _demote_the_doomed(self, now: float) -> list[Refuse]:
        queue, usable = self._queue, self.view.ledger.usable
        refused: list[Refuse] = []
        doomed: list[Job] = []
        for job in queue.on_time:
            if job.latest_start >= now:
                break
            doomed.append(job)
        if not doomed and self._grew and len(queue.on_time) > 1:
            self._grew = False
            backlog = sum([b.backlog(now) for b in usable])
            servers = sum([DSERVE if b.role is Role.DECODE else 1.0 for b in usable])
            doomed = queue.overflow(now, backlog, servers)
        for job in doomed:
            if job.slo.shed and any(b.requests for b in usable):
                queue.remove(job)
                message = "The fleet is overloaded, and this request would miss its SLO."
                refused.append(Refuse(job, Refusal(429, message, "overloaded", retry_after=1)))
            else:
                queue.demote(job)
        return refused

    def _next_start(self, now: float) -> Start | None:
        queue = self._queue
        limit = OPEN_SHARE * self._tightest_ttft
        open_backends = [b for b in self.view.ledger.usable if _is_open(b, limit, now)]
        if not open_backends:
            return None
        open_backends.sort(key=lambda b: (b.role is Role.DECODE, b.backlog(now), b.decode_step()))

        oldest = queue.oldest_set_aside()
        if oldest and (overdue := now - oldest.arrived - self.view.tuning.max_wait) > 0:
            gated = overdue < GRACE and not self._skips_gate(oldest)
            if start := self._try(oldest, open_backends, gated, "waited_longest", now):
                return start
            if overdue > GRACE:
                return None  # It needs room, which later requests must not keep taking.
        for job in queue.on_time[:LOOKAHEAD]:
            if start := self._try(job, open_backends, True, "least_slack", now):
                return start
        for job in queue.demoted[:LOOKAHEAD]:
            if start := self._try(job, open_backends, not self._skips_gate(job), "demoted", now):
                return start
        if queue.batch and not queue.on_time:
            return self._try(queue.batch[0], open_backends, True, "batch", now)
        return None

    def _skips_gate(self, job: Job) -> bool:
        """Do no harm: a late request waits for others only while that serves a user's own SLO."""
        return job.demoted and (not job.slo.chosen or self.view.attainment.collapsed)

    def _try(
        self, job: Job, open_backends: list[Backend], gated: bool, reason: str, now: float
    ) -> Start | None:
        candidates = self.view.candidates(job)
        cached = {b: b.cached_tokens(job) for b in candidates} if job.prefix else {}
        for backend in self._worth_trying(job, open_backends, candidates, cached, now):
            if not backend.has_room(job.context):
                continue
            hit = cached.get(backend, 0)
            seconds = backend.prefill_seconds(job, hit)
            idle = not backend.requests and len(open_backends) == len(self.view.ledger.usable)
            if not (job.demoted or idle) and now + backend.wait(now) + seconds > job.deadline:
                continue
            if gated and backend.decodes and not self._admits(backend, job, hit, seconds, now):
                continue
            pin_reason = handoff.why_pin(self.view, job, backend, hit, now)
            self._queue.remove(job)
            start = self.start(job, backend, reason, now)
            start.hand_off, start.placement_reason = not pin_reason, pin_reason or "step_too_slow"
            return start
        return None

    def _worth_trying(
        self,
        job: Job,
        open_backends: list[Backend],
        candidates: list[Backend],
        cached: dict[Backend, int],
        now: float,
    ) -> list[Backend]:
        """Follow the prefix: wait for the backend that holds it while the slack allows."""
        if len(candidates) < len(self.view.ledger.usable):
            open_backends = [b for b in open_backends if b in candidates]
        if not cached or not (best := max(cached.values())):
            return open_backends
        near = best - max(PREFIX_TIE, 0.1 * (job.prompt_tokens - best))
        holders = [b for b in open_backends if cached[b] >= near]
        others = [b for b in open_backends if cached[b] < near]
        if not others:
            return holders
        elsewhere = others[0].prefill_seconds(job, cached[others[0]])
        last_chance = job.deadline - elsewhere * 1.1 - 2 * others[0].decode_step() - 0.02
        patience = min(last_chance, job.arrived + PATIENCE * elsewhere)
        if job.demoted or last_chance < job.arrived:
            patience = job.arrived + PATIENCE * elsewhere
        return holders if now < patience else holders + others

    def _admits(self, backend: Backend, job: Job, cached: int, seconds: float, now: float) -> bool:
        gate = self._gates.get(backend)
        if gate is None:
            gate = self._gates[backend] = Gate(self.view, backend, now)
        return gate.admits(job.context - cached, seconds, now)


DSERVE = 0.5
PREFIX_TIE = 256
PATIENCE = 10.0


def _is_open(backend: Backend, limit: float, now: float) -> bool:
    if not backend.prefills:
        return True
    backlog = backend.backlog(now)
    return backlog < limit and backlog < backend.full_step()

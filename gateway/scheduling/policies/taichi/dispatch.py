"""Which waiting prefill starts next, and where: the manual's rules, in their order."""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Start
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi import affinity, handoff, tenants
from gateway.scheduling.policies.taichi.floor import Floor
from gateway.scheduling.policies.taichi.gate import Gates
from gateway.scheduling.policies.taichi.pausing import pause_at
from gateway.scheduling.policies.taichi.queue import PrefillQueue, TenantQueues
from gateway.scheduling.policies.taichi.room import has_room
from gateway.scheduling.policies.taichi.slices import Slicer
from gateway.scheduling.policies.taichi.warmth import Warmth
from gateway.scheduling.replicas.giving_way import GivingWay
from gateway.scheduling.types import Role


class Dispatcher:
    def __init__(
        self, view: FleetView, queues: TenantQueues, floor: Floor, warmth: Warmth, gates: Gates
    ) -> None:
        self._view, self._queues, self._floor, self._warmth = view, queues, floor, warmth
        self._gates, self._slicer = gates, Slicer(view)
        self._giving_way = GivingWay()
        # Of one pass over the queues: the backlog under which a backend is open, those that are,
        # and those that are being emptied for overdue requests.
        self._limit = self._tightest_ttft = inf
        self._open: list[Backend] = []
        self._reserved: list[Backend] = []

    def forget(self) -> None:
        """Drops what was worked out for earlier passes, since backends and links change."""
        self._gates.forget()
        self._slicer.forget()

    def next_start(self, tightest_ttft: float, now: float) -> Start | None:
        self._find_open_backends(tuned.OPEN_SHARE * tightest_ttft, now)
        if not self._open:
            return None
        self._reserved, self._tightest_ttft = [], tightest_ttft
        if start := self._on_the_floor(now):
            return start
        for queue, over_share in tenants.in_turn(self._view, self._queues.by_tenant, self._open):
            self._gates.begin_pass(over_share)
            if start := (
                self._waited_longest(queue, now)
                or self._first_of(queue.on_time.jobs, "least_slack", now)
                or self._late(queue.late.jobs, now)
                or self._first_of(queue.cold.jobs[:1], "cold_turn", now)
                or self._batch(queue, now)
            ):
                return start
        return None

    def _find_open_backends(self, limit: float, now: float) -> None:
        """Bind late: only a backend that is about to run out of prefills gets another."""
        backends = self._giving_way.not_left(self._view.sampler.open_backends(limit, now), now)
        backends.sort(key=lambda b: (b.role is Role.DECODE, b.backlog(now), b.decode_step()))
        self._limit, self._open = limit, backends

    # Who goes next

    def _on_the_floor(self, now: float) -> Start | None:
        for job in self._floor.first:
            if job in self._queues.jobs:
                self._gates.begin_pass(job.spec.tenant in self._view.shares.over_share)
                if start := self._place_or_reserve(job, now):
                    return start
        return None

    def _waited_longest(self, queue: PrefillQueue, now: float) -> Start | None:
        line = queue.bounded.jobs
        if line and line[0].wait.longest_until < now:
            return self._place_or_reserve(line[0], now)
        return None

    def _late(self, line: list[Job], now: float) -> Start | None:
        if len(self._view.ledger.usable) == 1:
            # With nowhere else to go, a short prompt would otherwise sit out every long one.
            line = sorted(line[: tuned.LOOKAHEAD], key=lambda job: job.prompt_tokens)
        return self._first_of(line, "demoted", now)

    def _batch(self, queue: PrefillQueue, now: float) -> Start | None:
        if queue.batch.jobs and self._queues.only_batch:
            return self._first_of(queue.batch.jobs, "batch", now)
        return None

    def _first_of(self, line: list[Job], reason: str, now: float) -> Start | None:
        for job in line[: tuned.LOOKAHEAD]:
            if start := self._place(job, reason, now):
                return start
        return None

    def _place_or_reserve(self, job: Job, now: float) -> Start | None:
        """It needs room and slack, which others must not keep taking. One backend's is enough."""
        if start := self._place(job, "batch" if job.slo.is_batch else "waited_longest", now):
            return start
        if job.wait.held_by == "warm_contexts":
            return None  # An empty backend would not help it.
        view = self._view
        holder = view.ledger.backends.get(job.slicing.backend)
        large = [b for b in view.candidates(job) if job.context <= b.kv_capacity]
        if free := [b for b in ([holder] if holder else large) if b not in self._reserved]:
            self._reserved.append(min(free, key=lambda b: (b.role is Role.DECODE, b.kv_used)))
        return None

    # Where it goes

    def _place(self, job: Job, reason: str, now: float) -> Start | None:
        if now < job.wait.passed_over_until or not self._open:
            return None
        candidates, open_backends = self._view.choices(job, self._open, self._limit, now)
        options = affinity.worth_trying(self._view, job, candidates, open_backends, now)
        gated = self._is_gated(job, now)
        on_floor = job in self._floor.first
        allowed = self._warmth.allowed(job, options, on_floor, now) if gated else options
        if options and not allowed:
            job.wait.held_by = "warm_contexts"
        for backend, cached in allowed:
            if not (held_by := self._what_holds(job, backend, cached, now)):
                # One that others have had to make way for would need that again for each slice.
                tightest = self._tightest_ttft if gated and not on_floor else inf
                end = pause_at(self._view, job, backend, cached, tightest, now)
                return self._start(job, backend, cached, reason, now, end)
            job.wait.held_by = held_by
        if options:
            job.note_hold(job.wait.held_by, now)
        for backend, cached in allowed if gated and job.slicing.may_go_on else ():
            if end := self._slice_end(job, backend, cached, now):
                return self._start(job, backend, cached, reason, now, end)
        return None

    def _is_gated(self, job: Job, now: float) -> bool:
        """A tenant that is over its share cannot force its flood on the others."""
        is_flood = job.spec.tenant in self._view.shares.over_share and not job.wait.is_cold
        return now <= job.wait.longest_until or is_flood

    def _what_holds(self, job: Job, backend: Backend, cached: int, now: float) -> str:
        if backend in self._reserved:
            return "queue"
        gated = self._is_gated(job, now)
        if gated and not backend.spec.opaque and not self._gates.admit(job, backend, cached, now):
            return "gate"
        if not has_room(self._view, job, backend, gated and self._yields(job)):
            return "room"
        return "" if _is_in_time(job, backend, cached, now) else "queue"

    def _slice_end(self, job: Job, backend: Backend, cached: int, now: float) -> int | None:
        if (
            backend in self._reserved
            or not self._slicer.pays(job, backend, now)
            or self._yields(job)
        ):
            return None
        end = self._slicer.next_end(self._gates.of(backend, job, now), job, backend, cached, now)
        return end if end and has_room(self._view, job, backend, yields=False) else None

    def _yields(self, job: Job) -> bool:
        yields = job.slo.is_batch or job.spec.tenant in self._view.shares.over_share
        return yields and job not in self._floor.first

    def _start(
        self,
        job: Job,
        backend: Backend,
        cached: int,
        reason: str,
        now: float,
        slice_end: int | None = None,
    ) -> Start | None:
        if job.owner:
            self._giving_way.leave(backend, job, now)
            self._open[:] = [b for b in self._open if b is not backend]
            return None
        why_pinned = (
            "sliced" if slice_end else handoff.why_pin(self._view, job, backend, cached, now)
        )
        self._queues.remove(job, now)
        start = self._view.start(job, backend, reason, why_pinned, now, slice_end)
        start.placement_reason = why_pinned or "step_too_slow"
        start.guarded = job.slo.tpot < inf and not backend.spec.opaque
        if start.hand_off:
            start.keeps_first_token = handoff.keeps_first_token(job, now + start.predicted_seconds)
        return start


def _is_in_time(job: Job, backend: Backend, cached: int, now: float) -> bool:
    """One that could still meet its TTFT SLO elsewhere does not start where it would miss."""
    return (
        job.wait.demoted
        or now > job.wait.longest_until
        or now + backend.wait(now) + backend.prefill_seconds(job, cached) <= job.deadline
    )

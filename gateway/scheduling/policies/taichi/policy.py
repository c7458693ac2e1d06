"""The default policy's side of each event: it keeps the queue, and calls on the rules."""

from collections.abc import Sequence
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Landing, Move, Pause, Refuse, Start
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.base import Policy
from gateway.scheduling.policies.taichi import ageing, handoff
from gateway.scheduling.policies.taichi.dispatch import Dispatcher
from gateway.scheduling.policies.taichi.doomed import Doomed
from gateway.scheduling.policies.taichi.floor import Floor
from gateway.scheduling.policies.taichi.flowing import flow
from gateway.scheduling.policies.taichi.foreign import ForeignLoad
from gateway.scheduling.policies.taichi.gate import Gates
from gateway.scheduling.policies.taichi.lateness import Lateness
from gateway.scheduling.policies.taichi.queue import TenantQueues
from gateway.scheduling.policies.taichi.roles import Roles
from gateway.scheduling.policies.taichi.warmth import Warmth
from gateway.scheduling.policies.taichi.yielding import pauses


class TaiChi(Policy):
    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._queues = TenantQueues()
        self._lateness = Lateness()
        self._floor = Floor(view, self._queues, self._lateness)
        self._doomed = Doomed(view, self._queues, self._lateness)
        self._warmth = Warmth(view, self._queues)
        gates = Gates(view, self._lateness)
        self._dispatcher = Dispatcher(view, self._queues, self._floor, self._warmth, gates)
        self._roles, self._foreign = Roles(view), ForeignLoad()
        # The tightest TTFT SLO of the requests that are here, and the latest request to have it.
        self._tightest_ttft = inf
        self._tightest: Job | None = None

    @property
    def waiting(self) -> int:
        return self._queues.ours

    @property
    def queue_tick(self) -> float:
        seconds = self._tightest_ttft / tuned.LOOKS_PER_TTFT
        return min(max(tuned.QUICKEST_LOOK, seconds), tuned.SLOWEST_LOOK)

    def queued(self) -> list[Job]:
        return list(self._queues.jobs)

    def waiting_by_tenant(self) -> dict[str, int]:
        return {tenant: queue.size for tenant, queue in self._queues.by_tenant.items()}

    def retry_after(self, tenant: str, now: float) -> float:
        return self._doomed.retry_after(tenant, now)

    def enqueue(self, job: Job, now: float) -> None:
        view = self.view
        holder = view.ledger.backends.get(job.slicing.backend)
        backends = (
            [holder] if holder else view.sample(view.candidates(job), 2) + view.favourites(job)
        )
        quickest = min(
            [
                b.load_seconds(job) + b.prefill_seconds(job, view.will_have(job, b, now))
                for b in backends
            ]
        )
        job.wait.latest_start = job.deadline - quickest
        job.wait.overdue_at = ageing.overdue_at(job, view.tuning.max_wait)
        job.wait.longest_until = ageing.longest_until(job, self._warmth.protects)
        if job.slo.ttft == inf and not job.slo.is_batch:
            job.wait.latest_start = job.wait.overdue_at
        if not (job.started or job.slo.is_batch or job.spec.tenant in view.shares.over_share):
            self._lateness.arrived()
            self._roles.arrived(job, quickest)
        job.wait.is_cold = False  # Between two slices it is not.
        self._note_ttft(job)
        self._doomed.queued(job)
        self._queues.add(job)

    def _note_ttft(self, job: Job) -> None:
        # Nothing is gained by hurrying for an SLO that even an idle backend would miss.
        can_be_met = (
            job.wait.latest_start >= job.arrived
            and job.spec.tenant not in self.view.shares.over_share
        )
        if job.ttft_slo <= self._tightest_ttft and can_be_met:
            self._tightest, self._tightest_ttft = job, job.ttft_slo

    def withdraw(self, job: Job, now: float) -> None:
        self._queues.remove(job, now)

    def choose_decoder(self, job: Job, source: Backend, now: float) -> Landing:
        return handoff.choose_decoder(self.view, job, source, now)

    def tick(self, now: float) -> Sequence[Move | Pause]:
        if self.view.sets_roles:
            self._roles.update(now, any(q.late.jobs for q in self._queues.by_tenant.values()))
        self.view.sampler.refresh()
        self._dispatcher.forget()
        self._warmth.update(now)
        self._floor.update(now)
        if self._tightest and self._tightest.stage is Stage.DONE:
            self._tightest, self._tightest_ttft = None, inf
            for job in self.view.ledger.jobs:
                self._note_ttft(job)
        self._foreign.update(self.view.ledger.usable)
        if self._foreign.outnumbers_ours:
            return []
        paused = pauses(self.view, self._queues, now)
        if paused or not self.view.tuning.flow_decodes:
            return paused
        return flow(self.view, now, prefills_wait=self._queues.any_on_time)

    def dispatch(self, now: float) -> list[Start | Refuse]:
        if self._foreign.outnumbers_ours:
            return [self._route_plainly(job, now) for job in self.queued() if not job.owner]
        decisions: list[Start | Refuse] = [
            *self._doomed.time_out(now),
            *self._doomed.demote_or_refuse(now),
        ]
        while self._queues.ours and (
            start := self._dispatcher.next_start(self._tightest_ttft, now)
        ):
            decisions.append(start)
        return decisions

    def _route_plainly(self, job: Job, now: float) -> Start:
        self._queues.remove(job, now)
        backends = self.view.sample(self.view.candidates(job))
        backend = min(backends, key=lambda b: b.sequences + b.foreign)
        return self.view.start(job, backend, "least_loaded", "foreign_load", now)

"""A request that cannot meet its TTFT SLO is demoted. One that would wait in vain is refused."""

from math import inf

from gateway.errors import Refusal
from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Refuse
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.policies.taichi.lateness import Lateness
from gateway.scheduling.policies.taichi.queue import Line, TenantQueues
from gateway.scheduling.types import LONGEST_RETRY_AFTER

_SHED = "overloaded", "The fleet is overloaded, and this request would miss its SLO."
_WOULD_TIME_OUT = "queue_timeout", "The fleet is overloaded, and this request would wait too long."
_TIMED_OUT = "queue_timeout", "The fleet is overloaded, and this request has waited too long."


class Doomed:
    def __init__(self, view: FleetView, queues: TenantQueues, lateness: Lateness) -> None:
        self._view, self._queues, self._lateness = view, queues, lateness
        self._next_timeout = inf

    def queued(self, job: Job) -> None:
        self._next_timeout = min(self._next_timeout, _times_out_at(job))

    def demote_or_refuse(self, now: float) -> list[Refuse]:
        refused: list[Refuse] = []
        for queue in [q for q in self._queues.by_tenant.values() if q.on_time.jobs]:
            for job in queue.doomed(now, self._view.ledger.usable):
                if job.wait.latest_start >= job.arrived:
                    self._lateness.became_late()
                if self._sheds(job):
                    refused.append(self._refuse(job, _SHED, now))
                elif _would_time_out(job, queue.late, now):
                    refused.append(self._refuse(job, _WOULD_TIME_OUT, now))
                else:
                    queue.demote(job)
        return refused

    def time_out(self, now: float) -> list[Refuse]:
        if now <= self._next_timeout:
            return []
        expired = [job for job in self._queues.jobs if _times_out_at(job) < now]
        refused = [self._refuse(job, _TIMED_OUT, now) for job in expired]
        self._next_timeout = min(map(_times_out_at, self._queues.jobs), default=inf)
        return refused

    def retry_after(self, tenant: str, now: float) -> float:
        queue = self._queues.by_tenant.get(tenant)
        seconds = max([line.time_to_clear(now) for line in queue.lines]) if queue else 0.0
        return min(max(seconds, 1.0), LONGEST_RETRY_AFTER)

    def _sheds(self, job: Job) -> bool:
        if job.owner or not job.slo.shed or job.slo.ttft == inf:
            return False
        # A request that an idle backend can take at once costs nobody anything.
        return len(self._queues.jobs) > 1 or all(b.requests for b in self._view.ledger.usable)

    def _refuse(self, job: Job, why: tuple[str, str], now: float) -> Refuse:
        self._queues.remove(job, now, refused=True)
        code, message = why
        return Refuse(
            job, Refusal(429, message, code, None, self.retry_after(job.spec.tenant, now))
        )


def _times_out_at(job: Job) -> float:
    return inf if job.owner or job.generated else job.arrived + job.slo.longest_queued


def _would_time_out(job: Job, line: Line, now: float) -> bool:
    is_plain = line.waited(now) > tuned.PLAIN_AFTER * job.slo.longest_queued
    return is_plain and now + line.time_to_clear(now) > _times_out_at(job)

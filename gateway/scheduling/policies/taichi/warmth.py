"""Protect warm contexts: a cold prefill may not evict one that is about to come back.

Once sessions outgrow the fleet's KV, each cold prefill would otherwise make another turn cold,
until all were.
"""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.queue import TenantQueues


class Warmth:
    def __init__(self, view: FleetView, queues: TenantQueues) -> None:
        self._view, self._queues = view, queues
        # When the cold turn that has waited longest arrived.
        self._oldest = inf

    def update(self, now: float) -> None:
        """Late turns that are cold get a line of their own, or the warm would wait behind them."""
        view, self._oldest = self._view, inf
        for tenant, queue in self._queues.by_tenant.items():
            for job in queue.late.jobs[: tuned.LOOKAHEAD] if view.sessions.are_most_traffic else ():
                if not (job.sliced or self._is_warm_somewhere(job, now)):
                    queue.make_cold(job)
            if queue.cold.jobs and tenant not in view.shares.over_share:
                self._oldest = min(self._oldest, queue.cold.jobs[0].arrived)

    def allows(self, job: Job, backend: Backend, cached: int, now: float) -> bool:
        sessions = self._view.sessions
        if job.sliced:
            return True
        if job.slo.is_batch:
            pause = max(sessions.pause(tuned.BATCH_WAITS_FOR) or 0.0, tuned.X_BATCH_LEAST)
            return backend.prefixes.room(now - pause) >= job.context - cached
        if not sessions.are_most_traffic or _is_warm(job, backend, cached):
            return True
        if tuned.X_HOME and self._is_warm_somewhere(job, now):
            return False
        if not job.is_cold and now - self._oldest > tuned.X_JUMP * self._expected_within():
            return False
        return self.room(backend, now) >= job.context - cached

    def room(self, backend: Backend, now: float) -> float:
        return backend.prefixes.room(now - self._expected_within())

    def _expected_within(self) -> float:
        return tuned.X_PROTECT * (self._view.sessions.pause(tuned.X_QUANTILE) or 0.0)

    def _is_warm_somewhere(self, job: Job, now: float) -> bool:
        view = self._view
        backends = view.sample(view.candidates(job)) + view.favourites(job)
        return any(_is_warm(job, b, view.will_have(job, b, now)) for b in backends)


def _is_warm(job: Job, backend: Backend, cached: int) -> bool:
    return cached >= tuned.WARM * job.prompt_tokens or not backend.is_large(job.context - cached)

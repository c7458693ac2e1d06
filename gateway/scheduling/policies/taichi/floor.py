"""The floors under late work and batch work: for a share of the fleet's time, each goes first.

Without them, long prompts would starve in overload. Without their limits, each would make several
others late, until all were.
"""

from math import ceil

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.policies.taichi.lateness import Lateness
from gateway.scheduling.policies.taichi.queue import TenantQueues

_BEFORE_DECODE = Stage.QUEUED, Stage.PREFILLING


class _Share:
    """Jobs that go first. Each uses one backend's time until its prefill ends."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.spent = 0.0

    def pass_time(self, seconds: float, backends: float) -> None:
        self.jobs = [job for job in self.jobs if job.stage in _BEFORE_DECODE]
        # No backend is kept free for one that waits for a context to cool.
        using = sum([job.started or job.wait.held_by != "warm_contexts" for job in self.jobs])
        self.spent = max(self.spent + (using - backends) * seconds, 0.0)


class Floor:
    def __init__(self, view: FleetView, queues: TenantQueues, lateness: Lateness) -> None:
        self._view, self._queues, self._lateness = view, queues, lateness
        self.first: list[Job] = []
        self._late, self._batch = _Share(), _Share()
        self._updated = 0.0

    def update(self, now: float) -> None:
        seconds, self._updated = now - self._updated, now
        backends, late, batch = len(self._view.ledger.usable), self._late, self._batch
        late.pass_time(seconds, tuned.FLOOR * backends)
        batch.pass_time(seconds, tuned.FLOOR * backends)
        if not batch.jobs and self._batch_work_runs():
            # It is finding room by itself, so it need not go first too.
            batch.spent = min(batch.spent + seconds * backends / 2, 2 * self._saved)
        if self._lateness.keeps_up:
            late.spent = 0.0
        if self._lateness.has_capacity:
            self._fill(late, tuned.LATE_AT_ONCE, now, now)
        else:
            self._fill(late, tuned.FLOOR, now - self._view.tuning.max_wait, now)
        self._fill(batch, tuned.FLOOR, now, now)
        self.first = late.jobs + batch.jobs

    @property
    def _saved(self) -> float:
        return tuned.FLOOR * len(self._view.ledger.usable) * tuned.FLOOR_SAVED

    def _batch_work_runs(self) -> bool:
        backends = self._view.sample(self._view.ledger.usable)
        return any(job.slo.is_batch for backend in backends for job in backend.prefills)

    def _fill(self, share: _Share, most: float, arrived_by: float, now: float) -> None:
        """With the most overdue. A tenant that is over its share comes after the rest."""
        backends, over_share = len(self._view.ledger.usable), self._view.shares.over_share
        while len(share.jobs) < ceil(most * backends) and share.spent < self._saved:
            heads = (
                next((job for job in line.jobs if job not in share.jobs), None)
                for queue in self._queues.by_tenant.values()
                if (line := queue.batch if share is self._batch else queue.late).jobs
            )
            due = [j for j in heads if j and j.wait.overdue_at < now and j.arrived <= arrived_by]
            if not due:
                return
            share.jobs.append(
                min(due, key=lambda j: (j.spec.tenant in over_share, j.wait.overdue_at))
            )

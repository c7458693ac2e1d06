"""The floors under late work and batch work: for a share of the fleet's time, each goes first.

Without them, long prompts would starve in overload. Without their limits, each would make several
others late, until all were.
"""

from math import ceil, inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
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

    def has_room(self, backends: float, most: float) -> bool:
        return len(self.jobs) < ceil(most) and self.spent < backends * tuned.FLOOR_SAVED


class Floor:
    def __init__(self, view: FleetView, queues: TenantQueues) -> None:
        self._view, self._queues = view, queues
        self.first: list[Job] = []
        self._late, self._batch = _Share(), _Share()
        self._updated = self.late_share = self.late_starts = 0.0
        self.is_eager = True
        self._starts = tuned.LATE_MEMORY

    def arrived(self) -> None:
        self.late_share -= self.late_share / tuned.LATE_MEMORY

    def started(self, late: bool) -> None:
        self._starts = min(self._starts + 1, tuned.START_MEMORY)
        self.late_starts += (late - self.late_starts) / self._starts

    def became_late(self) -> None:
        self.late_share += 1 / tuned.LATE_MEMORY

    def update(self, now: float) -> None:
        seconds, self._updated = now - self._updated, now
        backends, late, batch = len(self._view.ledger.usable), self._late, self._batch
        late.pass_time(seconds, tuned.FLOOR * backends)
        batch.pass_time(seconds, tuned.BATCH_FLOOR * backends)
        eager = self.is_eager = (
            self.late_starts < tuned.VERY_FEW_LATE and self.late_share < tuned.BURST_LATE
        )
        if eager or self.late_share < tuned.FEW_LATE:
            late.spent = 0.0
        most = (tuned.EAGER_SHARE if eager else tuned.FLOOR) * backends
        arrived_by = inf if eager else now - self._view.tuning.max_wait
        while late.has_room(tuned.FLOOR * backends, most) and (
            job := self._most_overdue(False, arrived_by, now)
        ):
            late.jobs.append(job)
        share = tuned.BATCH_FLOOR * backends
        while batch.has_room(share, share) and (job := self._most_overdue(True, inf, now)):
            batch.jobs.append(job)
        self.first = late.jobs + batch.jobs

    def _most_overdue(self, batch: bool, arrived_by: float, now: float) -> Job | None:
        """A tenant that is over its share comes after the rest."""
        taken, over_share = (
            (self._batch if batch else self._late).jobs,
            self._view.shares.over_share,
        )
        found: list[Job] = []
        for queue in self._queues.by_tenant.values():
            line = (queue.batch if batch else queue.late).jobs
            job = next((job for job in line if job not in taken), None)
            if job and job.wait.overdue_at < now and job.arrived < arrived_by:
                found.append(job)
        return min(
            found, key=lambda j: (j.spec.tenant in over_share, j.wait.overdue_at), default=None
        )

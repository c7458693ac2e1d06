"""The floor under late and batch work: for a share of the fleet's time, the overdue go first.

Without it, long prompts would starve in overload. Without its limit, each would make several
others late, until all were.
"""

from math import ceil

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.policies.taichi.queue import TenantQueues

_BEFORE_DECODE = Stage.QUEUED, Stage.PREFILLING


class Floor:
    def __init__(self, view: FleetView, queues: TenantQueues) -> None:
        self._view, self._queues = view, queues
        # Those that go first now. Each uses one backend's time, until its prefill ends.
        self.first: list[Job] = []
        self._spent = self._updated = self._late_share = 0.0

    def arrived(self) -> None:
        self._late_share -= self._late_share / tuned.LATE_MEMORY

    def became_late(self) -> None:
        self._late_share += 1 / tuned.LATE_MEMORY

    def update(self, now: float) -> None:
        seconds, self._updated = now - self._updated, now
        backends = tuned.FLOOR * len(self._view.ledger.usable)
        self.first = [j for j in self.first if j.stage in _BEFORE_DECODE and not j.generated]
        self._spent = max(self._spent + (len(self.first) - backends) * seconds, 0.0)
        if self._late_share < tuned.FEW_LATE:
            self._spent = 0.0
        while (
            len(self.first) < ceil(backends)
            and self._spent < backends * tuned.FLOOR_SAVED
            and (job := self._most_overdue(now))
        ):
            self.first.append(job)

    def _most_overdue(self, now: float) -> Job | None:
        """A tenant that is over its share comes after the rest."""
        found: list[tuple[bool, float, Job]] = []
        for tenant, queue in self._queues.by_tenant.items():
            over_share = tenant in self._view.shares.over_share
            if job := next((j for j in queue.late.jobs if j not in self.first), None):
                found.append((over_share, job.wait.overdue_at, job))
            if job := next((j for j in queue.batch.jobs if j not in self.first), None):
                # A backlog of batch work is always old, so its wait counts from the last to go.
                went = max([job.arrived, *queue.batch.departures])
                found.append((over_share, went + self._view.tuning.max_wait, job))
        overdue = [each for each in found if each[1] < now]
        return min(overdue, key=lambda each: each[:2])[2] if overdue else None

"""Several gateways in front of one simulated fleet, which the simulator drives as if one."""

from collections import deque
from collections.abc import Sequence
from math import inf
from random import Random

from gateway.scheduling.decisions import Decision
from gateway.scheduling.job import Job
from gateway.scheduling.replicas.mirror import Mirror
from gateway.scheduling.replicas.reports import Report
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BackendSpec, Load


class Replicas:
    """Each request goes to one at random. A report takes `delay`; with `None`, none is sent."""

    def __init__(
        self,
        schedulers: Sequence[Scheduler],
        delay: float | None,
        traffic: Sequence[float] | None = None,
    ) -> None:
        self.owners: dict[int, int] = {}
        self._schedulers, self._delay, self._traffic = schedulers, delay, traffic
        self._mirrors = [Mirror(scheduler) for scheduler in schedulers if delay is not None]
        for index, mirror in enumerate(self._mirrors):
            mirror.set_company(peers=True, eldest=index == 0)
        self._random = Random(0)
        self._due = [inf] * len(schedulers)
        self._progress_due = [self._random.random() * 0.05 for _ in self._mirrors]
        self._in_flight: deque[tuple[float, int, Report]] = deque()

    def backend_changed(self, spec: BackendSpec, up: bool) -> None:
        for scheduler in self._schedulers:
            scheduler.backend_changed(spec, up)

    def load_reported(self, name: str, load: Load) -> None:
        for scheduler in self._schedulers:
            scheduler.load_reported(name, load)

    def arrived(self, job: Job, now: float) -> None:
        self.owners[job.id] = self._random.choices(range(len(self._due)), self._traffic)[0]
        self.woken_for(job).arrived(job, now)

    def tokens_came(self, job: Job, count: int, now: float) -> None:
        self._schedulers[self.owners[job.id]].tokens_came(job, count, now)

    def decide(self, now: float) -> list[Decision]:
        while self._in_flight and self._in_flight[0][0] <= now:
            _, sender, report = self._in_flight.popleft()
            for index, mirror in enumerate(self._mirrors):
                if index != sender:
                    mirror.heard(f"replica-{sender}", report, now)
                    if report.jobs and self._schedulers[index].waiting:
                        self._due[index] = now
        decisions: list[Decision] = []
        for index, scheduler in enumerate(self._schedulers):
            if self._due[index] <= now:
                decisions += scheduler.decide(now)
                self._due[index] = scheduler.next_decision(now)
        for index in range(len(self._mirrors)):
            self._tell(index, now)
        return decisions

    def next_decision(self, now: float) -> float:
        due = min(*self._due, self._in_flight[0][0] if self._in_flight else inf)
        busy = any(scheduler.live_jobs for scheduler in self._schedulers)
        return max(min(due, *self._progress_due, inf) if busy else due, now)

    def _tell(self, index: int, now: float) -> None:
        mirror = self._mirrors[index]
        report: Report | None
        if self._progress_due[index] <= now:
            self._progress_due[index], report = now + mirror.interval, mirror.progress(now)
        else:
            report = mirror.changes(now)
        if report:
            self._in_flight.append((now + (self._delay or 0.0), index, report))

    def woken_for(self, job: Job) -> Scheduler:
        """The job's own scheduler, which is about to have news and so must decide again."""
        self._due[self.owners[job.id]] = -inf
        return self._schedulers[self.owners[job.id]]

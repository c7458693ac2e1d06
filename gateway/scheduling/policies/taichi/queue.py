"""The prefills that wait at the gateway, in lines: on time, late, and batch."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend

Place = tuple[float, int, str]


def _by_slack(job: Job) -> Place:
    return job.wait.latest_start, job.id, job.owner


def _by_wait(job: Job) -> Place:
    return job.wait.overdue_at, job.id, job.owner


def _by_longest_wait(job: Job) -> Place:
    return job.wait.longest_until, job.id, job.owner


class Line:
    def __init__(self, place: Callable[[Job], Place]) -> None:
        self.jobs: list[Job] = []
        # When the latest left it, other than by a refusal.
        self.departures: deque[float] = deque(maxlen=tuned.DEPARTURES)
        self._place = place

    def add(self, job: Job) -> None:
        insort(self.jobs, job, key=self._place)

    def remove(self, job: Job) -> None:
        del self.jobs[bisect_left(self.jobs, self._place(job), key=self._place)]

    def before(self, time: float) -> list[Job]:
        return self.jobs[: bisect_left(self.jobs, (time, -1, ""), key=self._place)]

    def waited(self, now: float) -> float:
        return now - self.jobs[0].arrived if self.jobs else 0.0

    def time_to_clear(self, now: float) -> float:
        """At the pace at which it has moved while its head was waiting."""
        since = now - self.waited(now)
        recent = [time for time in self.departures if time > since]
        if len(recent) == tuned.DEPARTURES:
            since = recent[0]
        return len(self.jobs) * (now - since) / (len(recent) + 1)


class PrefillQueue:
    def __init__(self) -> None:
        self.on_time, self.late, self.batch = Line(_by_slack), Line(_by_wait), Line(_by_wait)
        # The late that would have to compute most of a large context.
        self.cold = Line(_by_wait)
        self.lines = self.on_time, self.late, self.cold, self.batch
        # Those of any line that have a longest wait.
        self.bounded = Line(_by_longest_wait)
        self.size = 0
        self._grew = False

    def line_of(self, job: Job) -> Line:
        if job.slo.is_batch:
            return self.batch
        if job.wait.is_cold:
            return self.cold
        return self.late if job.wait.demoted else self.on_time

    def add(self, job: Job) -> None:
        line = self.line_of(job)
        line.add(job)
        self._grew |= line is self.on_time
        if job.wait.longest_until < inf:
            self.bounded.add(job)

    def remove(self, job: Job) -> None:
        self.line_of(job).remove(job)
        if job.wait.longest_until < inf:
            self.bounded.remove(job)

    def demote(self, job: Job) -> None:
        self.remove(job)
        job.wait.demoted = True
        self.add(job)

    def make_cold(self, job: Job, longest_until: float) -> None:
        self.remove(job)
        job.wait.is_cold, job.wait.longest_until = True, longest_until
        self.add(job)

    def doomed(self, now: float, backends: list[Backend]) -> list[Job]:
        return self.on_time.before(now) or self._overflow(now, backends)

    def _overflow(self, now: float, backends: list[Backend]) -> list[Job]:
        """The fewest jobs without which the rest can all start in time (Moore-Hodgson)."""
        servers, jobs = len(backends), self.on_time.jobs
        if not (self._grew and len(jobs) > 1 and 0 < servers < tuned.HORIZON):
            return []
        self._grew = False
        backlog = sum([b.backlog(now) for b in backends])
        longest: list[tuple[float, int, Job]] = []
        dropped: list[Job] = []
        for place, job in enumerate(jobs[: tuned.HORIZON]):
            if job.deadline == inf:
                continue
            seconds = job.deadline - job.wait.latest_start
            heappush(longest, (-seconds, place, job))
            late = now + backlog / servers > job.wait.latest_start
            backlog += seconds
            if late and len(longest) > servers:
                negative_seconds, _, victim = heappop(longest)
                backlog += negative_seconds
                dropped.append(victim)
        return dropped


class TenantQueues:
    """A queue for each tenant that has anything waiting, other replicas' jobs included."""

    def __init__(self) -> None:
        self.by_tenant: dict[str, PrefillQueue] = {}
        self.jobs: dict[Job, None] = {}
        self.ours = 0

    @property
    def any_on_time(self) -> bool:
        return any(queue.on_time.jobs for queue in self.by_tenant.values())

    @property
    def only_batch(self) -> bool:
        return all(queue.size == len(queue.batch.jobs) for queue in self.by_tenant.values())

    def add(self, job: Job) -> None:
        if (queue := self.by_tenant.get(job.spec.tenant)) is None:
            queue = self.by_tenant[job.spec.tenant] = PrefillQueue()
        queue.add(job)
        queue.size += 1
        self.jobs[job] = None
        self.ours += not job.owner

    def remove(self, job: Job, now: float, refused: bool = False) -> None:
        if job not in self.jobs:
            return
        del self.jobs[job]
        self.ours -= not job.owner
        queue = self.by_tenant[job.spec.tenant]
        queue.size -= 1
        queue.remove(job)
        if not (refused or job.started):
            queue.line_of(job).departures.append(now)
        if not queue.size:
            del self.by_tenant[job.spec.tenant]

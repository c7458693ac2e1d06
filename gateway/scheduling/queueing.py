"""The prefills that wait at the gateway: least TTFT slack first, the doomed behind the rest."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush
from math import inf

from gateway.scheduling.job import Job

# Feasibility is checked this far into the queue, so that its cost has a bound.
_HORIZON = 64


def _urgency(job: Job) -> tuple[float, int]:
    return job.latest_start, job.id


def _age(job: Job) -> tuple[float, int]:
    return job.arrived, job.id


class PrefillQueue:
    def __init__(self) -> None:
        self.on_time: list[Job] = []
        self.demoted: list[Job] = []
        self.batch: list[Job] = []

    def __len__(self) -> int:
        return len(self.on_time) + len(self.demoted) + len(self.batch)

    def __iter__(self) -> Iterator[Job]:
        return iter(self.on_time + self.demoted + self.batch)

    def add(self, job: Job) -> None:
        if job.slo.is_batch:
            insort(self.batch, job, key=_age)
        elif job.demoted:
            insort(self.demoted, job, key=_age)
        else:
            insort(self.on_time, job, key=_urgency)

    def remove(self, job: Job) -> None:
        if job.slo.is_batch or job.demoted:
            line = self.batch if job.slo.is_batch else self.demoted
            del line[bisect_left(line, _age(job), key=_age)]
        else:
            del self.on_time[bisect_left(self.on_time, _urgency(job), key=_urgency)]

    def demote(self, job: Job) -> None:
        self.remove(job)
        job.demoted = True
        self.add(job)

    def too_late(self, now: float) -> list[Job]:
        return self.on_time[: bisect_left(self.on_time, (now, -1), key=_urgency)]

    def overflow(self, now: float, backlog: float, servers: int) -> list[Job]:
        """The fewest jobs without which the rest can all start in time (Moore-Hodgson).

        `backlog` is the prefill time already sent out, over that many `servers`.
        """
        longest: list[tuple[float, int, Job]] = []
        dropped: list[Job] = []
        for job in self.on_time[:_HORIZON]:
            if job.deadline == inf:
                break
            seconds = job.deadline - job.latest_start
            heappush(longest, (-seconds, job.id, job))
            late = now + backlog / servers > job.latest_start
            backlog += seconds
            if late and len(longest) > servers:
                negative_seconds, _, victim = heappop(longest)
                backlog += negative_seconds
                dropped.append(victim)
        return dropped

"""Several gateways in front of one simulated fleet, which the simulator drives as if one."""

from collections import deque
from functools import partial
from math import inf
from random import Random

from gateway.scheduling.replicas.mirror import Mirror


class Replicas:
    """Each request goes to one at random. A report takes `delay`; with `None`, none is sent."""

    def __init__(self, schedulers, delay, traffic=None):
        self.owners = {}
        self._schedulers, self._delay, self._traffic = schedulers, delay, traffic
        self._mirrors = [Mirror(scheduler) for scheduler in schedulers if delay is not None]
        for index, mirror in enumerate(self._mirrors):
            mirror.set_company(peers=True, eldest=index == 0)
        self._random = Random(0)
        self._due = [inf] * len(schedulers)
        self._progress_due = [self._random.random() * 0.05 for _ in self._mirrors]
        self._in_flight = deque()

    def backend_changed(self, spec, up):
        for scheduler in self._schedulers:
            scheduler.backend_changed(spec, up)

    def load_reported(self, name, load):
        for scheduler in self._schedulers:
            scheduler.load_reported(name, load)

    def arrived(self, job, now):
        self.owners[job.id] = self._random.choices(range(len(self._due)), self._traffic)[0]
        self._pass_on("arrived", job, now)

    def tokens_came(self, job, count, now):
        self._schedulers[self.owners[job.id]].tokens_came(job, count, now)

    def decide(self, now):
        while self._in_flight and self._in_flight[0][0] <= now:
            _, sender, report = self._in_flight.popleft()
            for index, mirror in enumerate(self._mirrors):
                if index != sender:
                    mirror.heard(f"replica-{sender}", report, now)
                    if report.jobs and self._schedulers[index].waiting:
                        self._due[index] = now
        decisions = []
        for index, scheduler in enumerate(self._schedulers):
            if self._due[index] <= now:
                decisions += scheduler.decide(now)
                self._due[index] = scheduler.next_decision(now)
        for index in range(len(self._mirrors)):
            self._tell(index, now)
        return decisions

    def next_decision(self, now):
        due = min(*self._due, self._in_flight[0][0] if self._in_flight else inf)
        busy = any(scheduler.live_jobs for scheduler in self._schedulers)
        return max(min(due, *self._progress_due, inf) if busy else due, now)

    def _tell(self, index, now):
        mirror = self._mirrors[index]
        if self._progress_due[index] <= now:
            self._progress_due[index], report = now + mirror.interval, mirror.progress(now)
        else:
            report = mirror.changes(now)
        if report:
            self._in_flight.append((now + (self._delay or 0.0), index, report))

    def __getattr__(self, method):
        """All other news is of one job."""
        return partial(self._pass_on, method)

    def _pass_on(self, method, job, *news, **named):
        """To the job's own scheduler, which must then decide again."""
        self._due[self.owners[job.id]] = -inf
        return getattr(self._schedulers[self.owners[job.id]], method)(job, *news, **named)

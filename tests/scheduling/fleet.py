"""A scheduler with a few backends, to be driven one event at a time."""

from dataclasses import replace
from itertools import count

from gateway.scheduling.decisions import Start
from gateway.scheduling.job import Job
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import BackendSpec, Role, Slo, Tuning

CHOSEN = Slo("chat", 1.0, 0.05)


class Fleet:
    """Unless it is taught otherwise, a backend decodes in 15 ms and prefills 10 tokens a ms."""

    def __init__(self, *roles, policy="taichi", kv=100_000, **tuning):
        self.scheduler = Scheduler(POLICIES[policy], Tuning(**tuning))
        self.backends, self._ids = self.scheduler.ledger.backends, count()
        for index, role in enumerate(roles or [Role.DECODE]):
            spec = BackendSpec("abcd"[index], role, kv, 2048, exports=True, imports=True)
            self.scheduler.backend_changed(spec, up=True)

    def change(self, name, up=True, **fields):
        self.scheduler.backend_changed(replace(self.backends[name].spec, **fields), up)

    def arrive(self, now, tokens, slo=CHOSEN, eligible=None, **fields):
        job = Job(next(self._ids), now, JobSpec(tokens, slo, **fields), eligible)
        self.scheduler.arrived(job, now)
        return job

    def decide(self, now, kind=Start):
        return [d for d in self.scheduler.decide(now) if isinstance(d, kind)]

    def started(self, now):
        return [start.job for start in self.decide(now)]

    def stream(
        self, now, tokens=100, slo=CHOSEN, on=None, generated=1, waited=0, eligible=None, **fields
    ):
        """A stream that has just had its first tokens."""
        job = Job(next(self._ids), now - waited, JobSpec(tokens, slo, **fields), eligible)
        self.scheduler.ledger.add(job)
        self.scheduler.ledger.start_prefill(job, self.backends[on or "a"], 1, now)
        self.scheduler.tokens_came(job, generated, now)
        return job

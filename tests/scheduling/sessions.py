"""Sessions for a hand-driven fleet. A context has a mark at every 1,000 tokens."""

from gateway.scheduling.job import Job
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import Role, Slo
from tests.scheduling.fleet import Fleet

AGENT = Slo("agent", 10.0, 0.2)


def marks(session, tokens, shared=0):
    places = range(1000, tokens + 1, 1000)
    return [((0 if place <= shared else session) << 32 | place, place) for place in places]


class Agents(Fleet):
    def __init__(self, backends=1, **settings):
        super().__init__(*[Role.DECODE] * backends, **settings)

    def turn(self, now, session, tokens, slo=AGENT, shared=0, **fields):
        return self.arrive(now, tokens, slo, prefix=marks(session, tokens, shared), **fields)

    def end(self, job, now):
        self.last_backend = job.backend
        self.scheduler.tokens_came(job, 1, now)
        self.scheduler.finished(job, now, completed=True)
        return job

    def serve(self, now, session, tokens, **fields):
        """A turn that starts at once, and ends at once."""
        job = self.turn(now, session, tokens, **fields)
        assert job in self.started(now)
        return self.end(job, now)

    def holds(self, session, tokens, on="a"):
        probe = Job(-1, 0, JobSpec(tokens + 1, AGENT, marks(session, tokens)))
        return self.backends[on].cached_tokens(probe)

"""Each live front end's twin in the simulator, on the same step times and engine settings."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from msgspec.structs import replace

from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.scheduling.decisions import Landing
from gateway.scheduling.policies.base import Immediate
from gateway.scheduling.policies.plain import Disaggregated, with_role
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Role
from loadtests.live.rivals import BACKLOG, SPLIT


@dataclass(frozen=True)
class Twin:
    policy: str
    prefillers: int = 0
    knob: float = 0.0
    # In place of the policy of that name.
    own: Callable | None = None

    def trial(self, traffic, fleet, seed):
        scheduler = self.own and (lambda: Scheduler(self.own))
        # A live gateway has to learn them too.
        return Trial(traffic, fleet.profiles(), seed, scheduler=scheduler, tells_limits=False)

    def deployment(self, fleet):
        chunk = fleet.chunk_size
        return Deployment(self.policy, chunk, self.prefillers, chunk, knob=self.knob)


class RoundRobin(Immediate):
    def __init__(self, view):
        super().__init__(view)
        self._turns = count()

    def route(self, job, backends, now):
        backend = backends[next(self._turns) % len(backends)]
        return self.view.start(job, backend, "round_robin", "policy", now)


class RouterSplit(Disaggregated):
    """vllm-router counts requests and not tokens, and drops the prefiller's token."""

    def route(self, job, backends, now):
        job.spec = replace(job.spec, keeps_first_token=False)
        return self.view.start(job, _least(backends, Role.PREFILL), "least_loaded", None, now)

    def choose_decoder(self, job, source, now):
        return Landing(_least(self.view.candidates(job), Role.DECODE).name, "least_loaded")


def _least(backends, role):
    return min(with_role(backends, role), key=lambda backend: backend.requests)


TWINS = {
    "taichi": Twin("taichi"),
    "round_robin": Twin("stock", own=RoundRobin),
    # Where prompts share nothing, it takes the backend with the fewest requests.
    "cache_aware": Twin("stock"),
    "program-scheduling": Twin("session-admission"),
    **{f"router-{n}p{4 - n}d": Twin("disaggregated", n, own=RouterSplit) for n in (2, 3)},
    **{f"queue-{n}p{4 - n}d": Twin(SPLIT, n, BACKLOG) for n in (2, 3)},
}

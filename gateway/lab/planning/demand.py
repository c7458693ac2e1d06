"""The load that a plan is for: short runs of it compare settings, and long ones check a fleet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import Outcome, summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import Traffic
from gateway.lab.workloads.base import Request

# Seeds differ by a point or two, so a fleet that only just reaches 90% would often miss it.
CHECKED_SHARE = 0.92
# A gain in goodput below this is within the simulation's noise.
WORTH_IT = 1.03
# Most of a run's time would go to looking at a queue in which nothing has changed.
_LOOKS_PER_TTFT, _SLOWEST_LOOK = 40, 0.25
_WHO_PAYS = ("attainment_by_tokens", "attainment_longest_tenth", "worst_lateness_s")


@dataclass(frozen=True)
class Check:
    backends: int
    # Requests a second, or live sessions.
    load: float
    # What was run, in words, and how many requests that was.
    extent: str
    requests: int
    # `None` if it was stopped, because too many had missed already.
    attainment: float | None
    who_pays: dict[str, float]
    starved: bool = False
    queue_grows: bool = False

    @property
    def fault(self) -> str | None:
        if self.attainment is None:
            return f"under {GOODPUT_SHARE:.0%} are in SLO"
        share = f"{self.attainment:.1%} are in SLO"
        if self.attainment < GOODPUT_SHARE:
            return share
        if self.starved:
            return f"{share}, but some wait over a minute for their first token"
        if self.queue_grows:
            return f"{share}, but the queue keeps growing"
        if self.attainment < CHECKED_SHARE:
            return f"{share}, which is too close to count on"
        return None


def who_pays(outcomes: Sequence[Outcome]) -> dict[str, float]:
    summary = summarise(outcomes)
    return {name: summary[name] for name in _WHO_PAYS}


@dataclass
class Demand(ABC):
    profile: Profile
    # Requests a second, or live sessions.
    load: float
    seed: int = 0
    offload: Offload | None = None
    on_run: Callable[[str], None] = lambda doing: None

    def trial(self, backends: int) -> Trial:
        """Its runs are short, and need not settle: the checks are what must."""
        return Trial(
            self.traffic,
            [self.profile] * backends,
            self.seed,
            offload=self.offload,
            short_cuts=True,
            least_wait=min(min([r.slo.ttft for r in self.sample]) / _LOOKS_PER_TTFT, _SLOWEST_LOOK),
            lengths=(1,),
            on_run=self.on_run,
        )

    @property
    @abstractmethod
    def traffic(self) -> Traffic: ...

    @property
    @abstractmethod
    def sample(self) -> Sequence[Request]:
        """Typical requests, with each session's turns in their order."""

    @abstractmethod
    def first_guess(self) -> float:
        """At the goodput of one backend, with no run."""

    @abstractmethod
    def most_backends(self, each: float) -> int:
        """A larger fleet is taken to carry this one's load per backend."""

    @abstractmethod
    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        """A long run, on a seed that no short one has used."""

    @abstractmethod
    def rate(self, check: Check) -> float:
        """The requests a second that the whole load comes to."""

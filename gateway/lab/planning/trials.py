"""What a plan simulates: short runs to compare settings, and long ones to check a fleet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE, search
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import Outcome, summarise
from gateway.lab.simulation.closed_loop import KNOBS
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads.base import Request

# Seeds differ by a point or two, so a fleet that only just reaches 90% would often miss it.
CHECKED_SHARE = 0.92
# A gain in goodput below this is within the simulation's noise.
WORTH_IT = 1.03
_PRECISION = 0.04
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
class Coarse(Experiment):
    """Searches in few runs, since the long ones set the level afterwards."""

    def goodput(
        self,
        deployment: Deployment,
        guess: float | None = None,
        precision: float = 0.0,
        share: float = GOODPUT_SHARE,
    ) -> float:
        bound, precision = self.bound(), max(precision, _PRECISION)
        rates = search(min(guess or bound, bound), precision, 1 + 1.9 * precision, share)
        try:
            rate = next(rates)
            while True:
                score = self.score(deployment, min(rate, bound), share)
                if score >= share and rate >= bound:
                    return bound
                rate = rates.send(score)
        except StopIteration as found:
            return min(float(found.value), bound)

    def tune(self, start: Deployment, guess: float | None = None) -> tuple[Deployment, float]:
        """Tries a few chunk sizes and then each value of its knob, once."""
        best, most = start, self.goodput(start, guess)
        chunks = [max(32 * round(start.chunk_size * part / 32), 64) for part in (0.7, 0.4)]
        changes: list[dict[str, Any]] = [{"chunk_size": chunk} for chunk in chunks]
        changes += [{"chunk_size": min(start.chunk_size * 3 // 2, 2048)}]
        changes += [{"knob": knob} for knob in KNOBS.get(start.policy, (0, 1))]
        for change in changes:
            candidate, target = replace(best, **change), WORTH_IT * (most or 0.1 * self.bound())
            if candidate != best and self.score(candidate, target) >= GOODPUT_SHARE:
                best, most = candidate, max(self.goodput(candidate, target), target)
        return best, most


@dataclass
class Trials(ABC):
    profile: Profile
    # Requests a second, or live sessions.
    load: float
    seed: int = 0
    offload: Offload | None = None
    on_run: Callable[[str], None] = lambda doing: None

    @cached_property
    def least_wait(self) -> float:
        return min(min([r.slo.ttft for r in self.sample]) / _LOOKS_PER_TTFT, _SLOWEST_LOOK)

    @property
    @abstractmethod
    def sample(self) -> list[Request]:
        """Typical requests, with each session's turns in their order."""

    @abstractmethod
    def rough_goodput(self) -> float:
        """Of one backend, with no run."""

    @abstractmethod
    def most_backends(self, each: float) -> int:
        """A larger fleet is taken to carry this one's load per backend."""

    @abstractmethod
    def experiment(self, backends: int) -> Experiment:
        """Short runs, whose rate is in the units of `load`."""

    @abstractmethod
    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        """A long run, on a seed that no short one has used."""

    @abstractmethod
    def rate(self, check: Check) -> float:
        """The requests a second that the whole load comes to."""

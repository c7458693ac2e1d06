"""Keeps a number of sessions alive on a simulated fleet, and reports what they got."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

from gateway.lab import turns
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.flight import BLOCK_SIZE
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.simulation.session_baselines import tell_of_end
from gateway.lab.simulation.simulator import Run, Simulator
from gateway.lab.turns import Window
from gateway.lab.workloads.base import Request, Session
from gateway.lab.workloads.sessions import LONGEST_THINK, Loop, cut_warnings, fitted, mean_prompt
from gateway.scheduling.types import Tuning

# The imbalance allowed, in requests; and the seconds for which an idle session keeps its place.
KNOBS = {"cache-aware": (2, 8, 32), "session-admission": (10, 30, 65)}
# Blocks grow with the contexts, up to this many to a mean prompt. That costs 0.2% of the hits.
_LEAST_BLOCKS = 256


@dataclass
class ClosedLoop:
    sessions: Sequence[Session]
    fleet: Sequence[Profile]
    live: int
    window: Window = field(default_factory=Window)
    seed: int = 0
    longest_think: float = LONGEST_THINK
    offload: Offload | None = None
    tuning: Tuning = field(default_factory=Tuning)
    replicas: Callable[[], Replicas] | None = None
    # Requests of no session, each of which is sent again, with a new prompt, as soon as it ends.
    background: Sequence[Request] = ()
    # Clients name their sessions to every policy, and not only to those that need it.
    session_headers: bool = False
    # Every step and every block of 32 tokens by itself, which is several times slower.
    exact: bool = False

    @cached_property
    def _block_size(self) -> int:
        doublings = int(mean_prompt(self.sessions) / _LEAST_BLOCKS / BLOCK_SIZE).bit_length() - 1
        return BLOCK_SIZE if self.exact else BLOCK_SIZE << min(max(doublings, 0), 3)

    def warnings(self) -> list[str]:
        return cut_warnings(self.sessions, self.simulator(Deployment("stock")).longest)

    def simulator(self, deployment: Deployment) -> Simulator:
        return Simulator(
            self.fleet,
            deployment,
            self.seed,
            self.tuning,
            self.replicas() if self.replicas else None,
            offload=self.offload,
            block_size=self._block_size,
            stretches=not self.exact,
            session_headers=self.session_headers,
        )

    def run(self, simulator: Simulator) -> Run:
        sessions = fitted(self.sessions, simulator.longest, self.longest_think)
        loop = Loop(sessions, self.live, self.seed, self.window.ramp)
        numbers = count()

        def alone(request: Request) -> Request:
            return replace(request, at=0.1, session=f"{_BACKGROUND}{next(numbers)}")

        def after(request: Request) -> list[Request]:
            following = [alone(request)] if _is_background(request) else loop.after(request)
            if loop.has_ended(request.session):
                tell_of_end(simulator.scheduler, request.session)
            return following

        return simulator.run_loop(
            [*loop.start(), *map(alone, self.background)], after, self.window.end
        )

    def measure(self, deployment: Deployment) -> dict[str, Any]:
        return {"name": deployment.policy, "settings": asdict(deployment)} | self.report(
            self.run(self.simulator(deployment))
        )

    def report(self, run: Run) -> dict[str, Any]:
        own = [o for o in run.outcomes if not _is_background(o.request)]
        result = turns.report(own, self.live, self.window)
        kv_tokens = sum(profile.kv_tokens for profile in self.fleet)
        result["contexts_over_kv"] = (result["mean_prompt"] or 0) * self.live / kv_tokens
        if self.background:
            others = [o for o in run.outcomes if _is_background(o.request)]
            result["background_per_s"] = turns.report(others, 1, self.window)["turns_per_s"]
        counts = {"preemptions": run.preemptions, "seams": dict(run.seams), "slices": run.slices}
        return result | counts

    def tuned(self, start: Deployment) -> Deployment:
        """Its knob's value that serves the most turns in SLO, and then the most turns."""
        if start.policy not in KNOBS:
            return start

        def merit(deployment: Deployment) -> tuple[float, float]:
            result = self.measure(deployment)
            return result["turns_in_slo_per_s"], result["turns_per_s"]

        return max([replace(start, knob=knob) for knob in KNOBS[start.policy]], key=merit)


_BACKGROUND = "background-"


def _is_background(request: Request) -> bool:
    return request.session.startswith(_BACKGROUND)

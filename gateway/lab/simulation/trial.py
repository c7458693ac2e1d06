"""Traffic on a simulated fleet: a run at some load, its report, and the highest load that holds."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE, LENGTHS, find
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.flight import BLOCK_SIZE
from gateway.lab.simulation.session_baselines import tell_of_end
from gateway.lab.simulation.simulator import Run, Simulator
from gateway.lab.traffic import ClosedLoop, Traffic
from gateway.lab.workloads.base import Request
from gateway.lab.workloads.sessions import mean_prompt
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import Tuning

# A run is given up at this many times the misses allowed, well past the point of failing.
_HOPELESS = 1.5
# Blocks grow with the contexts, up to this many to a mean prompt. That costs 0.2% of the hits.
_LEAST_BLOCKS = 256


@dataclass
class Trial:
    """It remembers its scores, so change it with `replace` once it has run."""

    traffic: Traffic
    fleet: Sequence[Profile]
    seed: int = 0
    tuning: Tuning = field(default_factory=Tuning)
    # Makes what stands in for the one scheduler, such as several replicas.
    scheduler: Callable[[], Scheduler] | None = None
    offload: Offload | None = None
    # Without it, the scheduler has to learn chunk sizes and limits on sequences.
    tells_limits: bool = True
    # Clients name their sessions to every policy, and not only to those that need it.
    session_headers: bool = False
    # Takes like steps together, and long sessions' KV in larger blocks. A closed loop does unless
    # it is told not to, since it is several times slower without.
    short_cuts: bool | None = None
    least_wait: float = 0.0
    # A run that has not settled is repeated at each of these lengths.
    lengths: Sequence[int] = LENGTHS
    # Told of every run before it starts, to show progress.
    on_run: Callable[[str], None] = lambda doing: None
    _scores: dict[tuple[Deployment, float, float], float] = field(default_factory=dict, init=False)

    @cached_property
    def bound(self) -> float:
        return self.traffic.bound(self.fleet, self.seed)

    def warnings(self) -> list[str]:
        return self.traffic.warnings(self.simulator(Deployment("stock")).longest)

    def simulator(self, deployment: Deployment) -> Simulator:
        short_cuts, block_size = bool(self.short_cuts), BLOCK_SIZE
        if isinstance(self.traffic, ClosedLoop) and self.short_cuts is not False:
            times = int(mean_prompt(self.traffic.sessions) / _LEAST_BLOCKS / BLOCK_SIZE)
            short_cuts, block_size = True, BLOCK_SIZE << min(max(times.bit_length() - 1, 0), 2)
        simulator = Simulator(
            self.fleet,
            deployment,
            self.seed,
            self.tuning,
            self.scheduler() if self.scheduler else None,
            tells_limits=self.tells_limits,
            offload=self.offload,
            block_size=block_size,
            stretches=short_cuts,
            session_headers=self.session_headers,
        )
        simulator.least_wait = self.least_wait
        return simulator

    def run(
        self, deployment: Deployment, load: float, length: int = 1, give_up_at: float = 1.0
    ) -> Run:
        self.on_run(f"{deployment.policy} at {load:.4g} {self.traffic.unit}")
        simulator = self.simulator(deployment)
        script = self.traffic.script(load, self.seed, length, simulator.longest)
        if script.until == inf:
            return simulator.run(script.requests, give_up_at)

        def after(request: Request) -> list[Request]:
            following = script.after(request)
            if not self.scheduler and script.has_ended(request.session):
                tell_of_end(simulator.scheduler, request.session)
            return following

        return simulator.run(script.requests, until=script.until, after=after)

    def report(self, deployment: Deployment, load: float, run: Run | None = None) -> dict[str, Any]:
        """Of `run`, or else of a new one."""
        run = run or self.run(deployment, load)
        result: dict[str, Any] = {"name": deployment.policy, "settings": asdict(deployment)}
        result |= self.traffic.report(run.outcomes, load)
        if "mean_prompt" in result:
            kv_tokens = sum(profile.kv_tokens for profile in self.fleet)
            result["contexts_over_kv"] = (result["mean_prompt"] or 0) * load / kv_tokens
        counts = {"preemptions": run.preemptions, "seams": dict(run.seams), "slices": run.slices}
        return result | counts

    def settled_run(
        self,
        deployment: Deployment,
        load: float,
        share: float = GOODPUT_SHARE,
        give_up_at: float = 1.0,
    ) -> Run:
        """The shortest run that gives a final verdict, or else the longest."""
        for length in self.lengths:
            run = self.run(deployment, load, length, give_up_at)
            if run.given_up or self.traffic.judge(run.outcomes).is_final(share):
                break
        return run

    def score(self, deployment: Deployment, load: float, share: float = GOODPUT_SHARE) -> float:
        if not (load := self.traffic.playable(load)):
            return 0.0
        if (key := (deployment, load, share)) not in self._scores:
            run = self.settled_run(deployment, load, share, _HOPELESS * (1 - share))
            if run.given_up:
                self._scores[key] = attainment(run.outcomes)
            else:
                self._scores[key] = self.traffic.judge(run.outcomes).score(share)
        return self._scores[key]

    def goodput(
        self,
        deployment: Deployment,
        guess: float | None = None,
        precision: float = 0.01,
        share: float = GOODPUT_SHARE,
    ) -> float:
        """Unless requests may go unserved, never over the bound: no load above it can last."""
        first = self.traffic.typical(self.seed)[0]
        most = inf if first.slo.shed or first.patience < inf else self.bound
        start, stride = (guess, 1.04) if guess else (0.75 * self.bound, 1.15)
        return find(
            lambda load: self.score(deployment, load, share), start, most, precision, stride, share
        )

    def rough_goodput(
        self, deployment: Deployment, guess: float, precision: float, share: float = GOODPUT_SHARE
    ) -> float:
        """In two runs if the guess is good, and with none above the bound."""

        def score(load: float) -> float:
            return self.score(deployment, min(load, self.bound), share)

        start, stride = min(guess or self.bound, self.bound), 1 + 1.9 * precision
        return find(score, start, self.bound, precision, stride, share)

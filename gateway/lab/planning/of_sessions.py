"""Trials of a number of live sessions, in a closed loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import ceil
from statistics import fmean

from gateway.lab.goodput import GOODPUT_SHARE, LATEST_FIRST_TOKEN, Verdict
from gateway.lab.outcomes import UNFINISHED, Outcome, attainment
from gateway.lab.planning.trials import Check, Coarse, Trials, who_pays
from gateway.lab.simulation.closed_loop import ClosedLoop
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.turns import Window
from gateway.lab.workloads.base import Recorded, Request, Session
from gateway.lab.workloads.sessions import fitted

# Runs are timed in rounds, each a mean turn and its pause. A few sessions get more rounds.
_WARM_UP, _ROUNDS, _TURNS, _MOST_ROUNDS = 10, 20, 700, 100
# In a shorter run, a policy could pass by leaving sessions to wait.
_SHORTEST = 3 * LATEST_FIRST_TOKEN
# A check is this many times as long.
_LONGER = 3
_MOST_LIVE, _MOST_BACKENDS = 64, 16


@dataclass
class _Loops(Coarse):
    """Its rates are numbers of live sessions, so that the same searches tune it."""

    judged: Callable[[Deployment, int], Verdict] = field(kw_only=True)
    most: float = field(kw_only=True)
    _verdicts: dict[tuple[Deployment, int], Verdict] = field(default_factory=dict, init=False)

    def bound(self) -> float:
        return self.most

    def score(self, deployment: Deployment, rate: float, share: float = GOODPUT_SHARE) -> float:
        if rate < 1:
            return 0.0
        if (key := (deployment, ceil(rate))) not in self._verdicts:
            self._verdicts[key] = self.judged(*key)
        return self._verdicts[key].score(share)


@dataclass
class OfSessions(Trials):
    sessions: Sequence[Session] = field(kw_only=True)

    @cached_property
    def _fitted(self) -> list[Session]:
        return fitted(self.sessions, min(self.profile.max_model_len, self.profile.kv_tokens))

    @cached_property
    def sample(self) -> list[Request]:
        return list(islice((turn for session in self._fitted for turn in session.turns), 4000))

    @cached_property
    def _round(self) -> float:
        step = self.profile.step_seconds
        return fmean([t.at + t.output * step(4, 4, 0, 4 * t.prompt) for t in self.sample])

    @cached_property
    def _workload(self) -> Recorded:
        return Recorded("turns", self.sample, real_times=False)

    @cached_property
    def _bound(self) -> float:
        """The sessions whose turns would fill one backend's time, even at their slowest."""
        slowest = [t.at + min(t.slo.ttft + t.output * t.slo.tpot, 3600) for t in self.sample]
        return fmean(slowest) * self._workload.bound([self.profile])

    def rough_goodput(self) -> float:
        by_time = 0.7 * self._round * self._workload.bound([self.profile])
        tokens = max(self.profile.kv_tokens, self.offload.tokens if self.offload else 0)
        # Some sessions are always away for long enough to do without their place in the cache.
        return min(by_time, 1.3 * tokens / fmean([t.prompt for t in self.sample]))

    def most_backends(self, each: float) -> int:
        return min(max(ceil(_MOST_LIVE / each), 2), _MOST_BACKENDS)

    def experiment(self, backends: int) -> Experiment:
        def judged(deployment: Deployment, live: int) -> Verdict:
            self.on_run(f"{deployment.policy} with {live} sessions")
            return _judge(self._run(deployment, backends, live, 1, self.seed)[0])

        fleet = [self.profile] * backends
        return _Loops(self._workload, fleet, judged=judged, most=backends * self._bound)

    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        live = ceil(load)
        self.on_run(f"checking {backends} backends with {live} sessions")
        outcomes, window = self._run(deployment, backends, live, _LONGER, self.seed + 1)
        ended, verdict = [o for o in outcomes if o.error != UNFINISHED], _judge(outcomes)
        extent = f"{len(ended):,} turns in {window.seconds / 60:,.0f} minutes"
        paying = who_pays(ended) | {"turns_per_s": len(ended) / window.seconds}
        return Check(
            backends, live, extent, len(ended), verdict.attainment, paying, verdict.starved
        )

    def rate(self, check: Check) -> float:
        return check.who_pays["turns_per_s"] * self.load / check.load

    def warnings(self) -> list[str]:
        return ClosedLoop(self.sessions, [self.profile], 1).warnings()

    def _run(
        self, deployment: Deployment, backends: int, live: int, length: int, seed: int
    ) -> tuple[list[Outcome], Window]:
        """The turns that outlasted the warm-up."""
        rounds = length * min(max(_ROUNDS, _TURNS / live), _MOST_ROUNDS)
        window = Window(_WARM_UP * self._round, max(rounds * self._round, _SHORTEST))
        fleet = [self.profile] * backends
        loop = ClosedLoop(self._fitted, fleet, live, window, seed, offload=self.offload)
        simulator = loop.simulator(deployment)
        simulator.least_wait = self.least_wait
        run = loop.run(simulator)
        return [o for o in run.outcomes if o.ended > window.warm_up], window


def _judge(outcomes: list[Outcome]) -> Verdict:
    """A session that is kept waiting sends no more turns, so attainment alone would hide it."""
    starved = any(
        min(o.ttft, o.ended - o.arrived) > max(LATEST_FIRST_TOKEN, 2 * o.ttft_slo) for o in outcomes
    )
    share = attainment([o for o in outcomes if o.error != UNFINISHED])
    return Verdict(share, starved, queue_grows=False, too_short=False)

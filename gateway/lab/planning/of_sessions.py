"""The runs of a plan for a number of live sessions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil
from statistics import fmean

from gateway.lab.goodput import LATEST_FIRST_TOKEN
from gateway.lab.planning.demand import Check, Demand, who_pays
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.base import Request, Session
from gateway.lab.workloads.sessions import fitted

# Runs are timed in rounds, each a mean turn and its pause. A few sessions get more rounds.
_WARM_UP, _ROUNDS, _TURNS, _MOST_ROUNDS = 10, 20, 700, 100
# In a shorter run, a policy could pass by leaving sessions to wait.
_SHORTEST = 3 * LATEST_FIRST_TOKEN
# A check is this many times as long.
_LONGER = 3
_MOST_LIVE, _MOST_BACKENDS = 64, 16


@dataclass
class _InRounds(ClosedLoop):
    round_seconds: float = field(kw_only=True)

    def seconds(self, live: float, length: int) -> float:
        rounds = length * min(max(_ROUNDS, _TURNS / live), _MOST_ROUNDS)
        return max(rounds * self.round_seconds, _SHORTEST)


@dataclass
class OfSessions(Demand):
    sessions: Sequence[Session] = field(kw_only=True)

    @cached_property
    def traffic(self) -> _InRounds:
        sessions = fitted(self.sessions, min(self.profile.max_model_len, self.profile.kv_tokens))
        step, turns = self.profile.step_seconds, ClosedLoop(sessions).turns.rows
        seconds = fmean([t.at + t.output * step(4, 4, 0, 4 * t.prompt) for t in turns])
        return _InRounds(sessions, Window(_WARM_UP * seconds), round_seconds=seconds)

    @property
    def sample(self) -> Sequence[Request]:
        return self.traffic.turns.rows

    def first_guess(self) -> float:
        by_time = 0.7 * self.traffic.round_seconds * self.traffic.turns.bound([self.profile])
        tokens = max(self.profile.kv_tokens, self.offload.tokens if self.offload else 0)
        # Some sessions are always away for long enough to do without their place in the cache.
        return min(by_time, 1.3 * tokens / fmean([t.prompt for t in self.sample]))

    def most_backends(self, each: float) -> int:
        return min(max(ceil(_MOST_LIVE / each), 2), _MOST_BACKENDS)

    def check(self, deployment: Deployment, backends: int, load: float) -> Check:
        live, traffic = ceil(load), self.traffic
        run = replace(self.trial(backends), seed=self.seed + 1).run(deployment, live, _LONGER)
        ended, verdict = traffic.counted(run.outcomes), traffic.judge(run.outcomes)
        seconds = traffic.seconds(live, _LONGER)
        extent = f"{len(ended):,} turns in {seconds / 60:,.0f} minutes"
        paying = who_pays(ended) | {"turns_per_s": len(ended) / seconds}
        return Check(
            backends, live, extent, len(ended), verdict.attainment, paying, verdict.starved
        )

    def rate(self, check: Check) -> float:
        return check.who_pays["turns_per_s"] * self.load / check.load

    def warnings(self) -> list[str]:
        return Trial(ClosedLoop(self.sessions), [self.profile]).warnings()

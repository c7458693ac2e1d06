"""What clients send in a run, and which part of the run counts.

The *load* of an open loop is its requests a second, and of a closed loop its live sessions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from math import ceil, inf
from statistics import fmean
from typing import Any, ClassVar

from gateway.lab.goodput import Verdict, is_starved, judge, steady
from gateway.lab.hardware.profile import Profile
from gateway.lab.outcomes import UNFINISHED, Outcome, attainment, percentile, spread, summarise
from gateway.lab.workloads.base import Recorded, Request, Session, Workload
from gateway.lab.workloads.sessions import LONGEST_THINK, Loop, cut_warnings, fitted


@dataclass(frozen=True)
class Script:
    """The requests of one run. A closed loop has only its first ones, and an end."""

    requests: Sequence[Request]
    until: float = inf
    after: Callable[[Request], list[Request]] = lambda request: []
    has_ended: Callable[[str], bool] = lambda session: False


class Traffic(ABC):
    unit: ClassVar[str]

    @abstractmethod
    def script(self, load: float, seed: int, length: int = 1, longest: float = inf) -> Script:
        """`length` times as long as usual, for servers whose context is `longest`."""

    @abstractmethod
    def judge(self, outcomes: Sequence[Outcome]) -> Verdict: ...

    @abstractmethod
    def report(self, outcomes: Sequence[Outcome], load: float) -> dict[str, Any]: ...

    @abstractmethod
    def warnings(self, longest: float) -> list[str]: ...

    @abstractmethod
    def typical(self, seed: int) -> Sequence[Request]: ...

    @abstractmethod
    def bound(self, fleet: Sequence[Profile], seed: int) -> float:
        """The load at which the GPUs would be full with no waste at all."""

    def playable(self, load: float) -> float:
        return load


@dataclass
class OpenLoop(Traffic):
    """Requests arrive at a rate, whatever has become of earlier ones."""

    unit = "requests/s"
    workload: Workload
    count: int = 4000
    # In place of `count`: as many as arrive in this many seconds.
    duration: float | None = None
    # Played in place of a sample.
    recorded: Sequence[Request] = ()

    def count_at(self, rate: float) -> int:
        return max(round(rate * self.duration), 1) if self.duration else self.count

    def script(self, load: float, seed: int, length: int = 1, longest: float = inf) -> Script:
        count = length * self.count_at(load)
        return Script(self.recorded or self.workload.sample(load, count, seed))

    def judge(self, outcomes: Sequence[Outcome]) -> Verdict:
        return judge(outcomes)

    def report(self, outcomes: Sequence[Outcome], load: float) -> dict[str, Any]:
        """Of the whole run, and of what would last."""
        ended = [o for o in outcomes if o.error != UNFINISHED]
        verdict = judge(ended)
        lasting = {"attainment": attainment(steady(ended)), "queue_grows": verdict.queue_grows}
        lasting |= {"settled": verdict.settled, "too_short": verdict.too_short}
        return {"rate": load} | summarise(ended) | {"lasting": lasting}

    def warnings(self, longest: float) -> list[str]:
        if self.recorded or not (self.workload.natural_rate and self.workload.sessions()):
            return []
        return [
            "At a rate, a turn does not wait for the one before, which overstates an overload. "
            "With --as-recorded or --sessions it does."
        ]

    def typical(self, seed: int) -> Sequence[Request]:
        return self.workload.sample(1.0, 200, seed)

    def bound(self, fleet: Sequence[Profile], seed: int) -> float:
        return self.workload.bound(fleet, self.count, seed)


@dataclass(frozen=True, slots=True)
class Window:
    warm_up: float = 600.0
    seconds: float = 2400.0

    @property
    def end(self) -> float:
        return self.warm_up + self.seconds


@dataclass
class ClosedLoop(Traffic):
    """A number of sessions stay alive, and each turn waits for the one before."""

    unit = "sessions"
    sessions: Sequence[Session]
    window: Window = field(default_factory=Window)
    longest_think: float = LONGEST_THINK

    @cached_property
    def turns(self) -> Recorded:
        """Its first turns, as if they were a trace."""
        turns = (turn for session in self.sessions for turn in session.turns)
        return Recorded("turns", list(islice(turns, 4000)), real_times=False)

    def seconds(self, live: float, length: int) -> float:
        return length * self.window.seconds

    def script(self, load: float, seed: int, length: int = 1, longest: float = inf) -> Script:
        sessions, warm_up = fitted(self.sessions, longest, self.longest_think), self.window.warm_up
        loop = Loop(sessions, ceil(load), seed, ramp=warm_up / 2)
        until = warm_up + self.seconds(load, length)
        return Script(loop.start(), until, loop.after, loop.has_ended)

    def counted(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """The turns that ended after the warm-up."""
        return [o for o in outcomes if o.ended > self.window.warm_up and o.error != UNFINISHED]

    def judge(self, outcomes: Sequence[Outcome]) -> Verdict:
        """A session that is kept waiting sends no more turns, so attainment alone would hide it."""
        starved = any(is_starved(o) for o in outcomes if o.ended > self.window.warm_up)
        share = attainment(self.counted(outcomes))
        return Verdict(share, starved, queue_grows=False, too_short=False)

    def report(self, outcomes: Sequence[Outcome], load: float) -> dict[str, Any]:
        """Waits are of every turn that waited after the warm-up, with or without a token so far.

        Otherwise a policy could hide a turn by never serving it.
        """
        start, seconds, ended = self.window.warm_up, self.window.seconds, self.counted(outcomes)
        served = [o for o in ended if not o.error]
        waited = [o for o in outcomes if o.arrived + o.wait > start]
        lost = sum([min(o.wait, o.arrived + o.wait - start) for o in waited])
        return summarise(ended) | {
            "sessions": load,
            "seconds": seconds,
            "turns": len(ended),
            "turns_per_s": len(served) / seconds,
            "turns_in_slo_per_s": sum([o.met for o in ended]) / seconds,
            "mean_prompt": fmean([o.request.prompt for o in served]) if served else None,
            "ttft_s": spread([o.wait for o in waited]),
            "worst_lateness_s": max([0.0, *(o.wait - o.ttft_slo for o in waited)]),
            "new_session_wait_s": percentile([o.wait for o in waited if not o.request.turn], 0.5),
            "lost_minutes_per_hour": 60 * lost / seconds / load,
            "still_waiting": sum([o.error == UNFINISHED and o.ttft == inf for o in outcomes]),
        }

    def warnings(self, longest: float) -> list[str]:
        return cut_warnings(self.sessions, longest)

    def typical(self, seed: int) -> Sequence[Request]:
        return self.turns.sample(1.0, 200, seed)

    def bound(self, fleet: Sequence[Profile], seed: int) -> float:
        """With every turn as slow as its SLOs allow."""
        slowest = [t.at + min(t.slo.ttft + t.output * t.slo.tpot, 3600) for t in self.turns.rows]
        return fmean(slowest) * self.turns.bound(fleet)

    def playable(self, load: float) -> float:
        return ceil(load)

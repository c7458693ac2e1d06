"""A request by its sizes alone, and the ways of arranging such requests in time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf
from random import Random
from statistics import fmean

from gateway.errors import UsageError
from gateway.lab.hardware.profile import Profile
from gateway.scheduling.types import Slo

# A run of tokens: a name that stands for it and everything before it, and its length.
Segment = tuple[int, int]
# The length of a tool call, where a workload does not give it.
TOOL_CALL_TOKENS = 60
NO_SLO_GIVEN = Slo("chat", 1.0, 0.1, auto_ttft=True, auto_tpot=True)


@dataclass(frozen=True, slots=True)
class Request:
    prompt: int
    output: int
    # Its arrival; or, if it `follows` an earlier request, the pause after that one ends.
    at: float = 0.0
    follows: int | None = None
    # It is judged by these times. One that is marked `auto` is not told to the gateway.
    slo: Slo = NO_SLO_GIVEN
    # What its prompt shares with other requests, and the name under which its answer recurs.
    segments: tuple[Segment, ...] = ()
    answer_segment: int | None = None
    # It offers tools, and its answer ends with a call of this length.
    tool_call_tokens: int = 0
    # Its client asks for a stream; its prompt has an image; its answer follows a JSON schema.
    streamed: bool = True
    has_media: bool = False
    has_schema: bool = False
    # Each phase has to meet its SLOs by itself.
    phase: int = 0
    tenant: str = ""
    # Its client hangs up if it has had no token after this long.
    patience: float = inf
    # Its session, its place there from 0, and the tokens that it adds (`None` is all of them).
    session: str = ""
    turn: int = 0
    added: int | None = None
    # From its arrival to its end, when it was recorded.
    took: float = 0.0

    @property
    def allowance(self) -> float:
        """What `ttft_per_1k` adds to its TTFT SLO."""
        return self.slo.ttft_per_1k * (self.prompt if self.added is None else self.added) / 1000


@dataclass(frozen=True)
class Session:
    """Each turn's `at` is the think time since the answer before it."""

    turns: tuple[Request, ...]
    # Each runs beside its parent, from its first turn's `at` after so many of the parent's turns.
    subagents: "tuple[tuple[int, Session], ...]" = ()

    @cached_property
    def segment_names(self) -> set[int]:
        own = {name for turn in self.turns for name, _ in turn.segments}
        return own.union(*(subagent.segment_names for _, subagent in self.subagents))

    def changed(self, change: Callable[[Request], Request]) -> "Session":
        subagents = tuple((after, sub.changed(change)) for after, sub in self.subagents)
        return Session(tuple(map(change, self.turns)), subagents)


class Workload(ABC):
    name: str
    # Requests a second as recorded, where the workload has times of its own.
    natural_rate: float | None = None
    # How many requests a trace has. A run may play only a stretch of them.
    length: int | None = None

    @abstractmethod
    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        """The same seed gives the same requests at every rate."""

    def sessions(self) -> Sequence[Session]:
        """For a closed loop; none if its requests are independent."""
        return ()

    def as_recorded(self) -> list[Request]:
        """All of it, at its own times; but a turn waits for the one before, and then thinks."""
        raise UsageError(f"argument --as-recorded: {self.name} has no arrival times")

    def typical_context(self) -> int:
        """The mean tokens of a request that is halfway through its answer."""
        return round(fmean([r.prompt + r.output / 2 for r in self.sample(1.0, 4000, 0)]))

    def least_seconds(self, profile: Profile, count: int = 4000, seed: int = 0) -> float:
        """The mean GPU time of a request at best, with every repeated prefix cached."""
        seconds = [
            profile.least_seconds(r.prompt, r.output, min(cached, r.prompt - 1))
            for r, cached in with_cached_tokens(self.sample(1.0, count, seed))
        ]
        return fmean(seconds)

    def bound(self, fleet: Sequence[Profile], count: int = 4000, seed: int = 0) -> float:
        """The rate at which the fleet's GPUs would be fully used with no waste at all."""
        each = {p: 1 / self.least_seconds(p, count, seed) for p in set(fleet)}
        return sum(each[p] for p in fleet)


def with_tools(request: Request) -> Request:
    tokens = request.tool_call_tokens or min(request.output, TOOL_CALL_TOKENS)
    return replace(request, tool_call_tokens=tokens)


def untold(request: Request) -> Request:
    """As it would be sent to a gateway with no settings."""
    return replace(request, slo=replace(request.slo, auto_ttft=True, auto_tpot=True))


def with_cached_tokens(requests: Sequence[Request]) -> Iterator[tuple[Request, int]]:
    """What each would find in a cache that loses nothing."""
    seen: set[int | None] = set()
    for request in requests:
        yield request, sum(length for name, length in request.segments if name in seen)
        seen.update([name for name, _ in request.segments], [request.answer_segment])


def poisson(requests: Sequence[Request], rate: float, random: Random) -> list[Request]:
    """Random arrivals, scaled so that the run's mean rate is exactly `rate`."""
    gaps = [random.expovariate(1.0) for _ in requests]
    scale = len(gaps) / sum(gaps) / rate
    now, timed = 0.0, []
    for request, gap in zip(requests, gaps, strict=True):
        timed.append(replace(request, at=now))
        now += gap * scale
    return timed


class Drawn(Workload):
    """Independent requests, arriving at random."""

    def __init__(self, name: str, draw: Callable[[Random], Request]) -> None:
        self.name, self.draw = name, draw

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        random = Random(seed)
        return poisson([self.draw(random) for _ in range(count)], rate, random)


class Recorded(Workload):
    """A stretch of a trace in its own order, at its own times (scaled) or at random ones."""

    def __init__(self, name: str, rows: Sequence[Request], real_times: bool) -> None:
        self.name, self.rows, self.real_times = name, rows, real_times
        self.length = len(rows)
        if rows[-1].at > rows[0].at:
            self.natural_rate = (len(rows) - 1) / (rows[-1].at - rows[0].at)

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        """Seed 0 starts at the trace's first row. A short trace gives what it has, unless it is
        only a table of lengths: then its rows are drawn again.
        """
        random = Random(seed)
        if count > len(self.rows) and not (self.natural_rate or self.rows[0].segments):
            return poisson(random.choices(self.rows, k=count), rate, random)
        start = random.randint(0, max(len(self.rows) - count, 0)) if seed else 0
        rows = self.rows[start : start + count]
        span = rows[-1].at - rows[0].at
        if not self.real_times or not span:
            return poisson(rows, rate, random)
        scale = (len(rows) - 1) / span / rate
        return [replace(row, at=(row.at - rows[0].at) * scale) for row in rows]

    def as_recorded(self) -> list[Request]:
        return list(self.rows) if self.natural_rate else super().as_recorded()


def mix(name: str, parts: Sequence[tuple[float, Drawn]]) -> Drawn:
    shares, workloads = zip(*parts, strict=True)

    def draw(random: Random) -> Request:
        chosen: Drawn = random.choices(workloads, shares)[0]
        return chosen.draw(random)

    return Drawn(name, draw)


class Shifting(Workload):
    """Workloads in turn, each at the same share of its own bound on `profile`."""

    def __init__(self, name: str, phases: Sequence[Workload], profile: Profile) -> None:
        self.name, self._phases = name, phases
        self._costs = [phase.least_seconds(profile) for phase in phases]

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        requests: list[Request] = []
        start, each = 0.0, max(count // len(self._phases), 1)
        for index, (phase, cost) in enumerate(zip(self._phases, self._costs, strict=True)):
            phase_rate = rate * fmean(self._costs) / cost
            sample = phase.sample(phase_rate, each, seed * len(self._phases) + index)
            requests += [replace(r, at=start + r.at, phase=index) for r in sample]
            start += each / phase_rate
        return requests


class Adjusted(Workload):
    """Another workload with a change made to each request, such as another SLO."""

    def __init__(self, workload: Workload, change: Callable[[Request], Request]) -> None:
        self.name, self.natural_rate = workload.name, workload.natural_rate
        self._workload, self._change, self.length = workload, change, workload.length

    def sample(self, rate: float, count: int, seed: int) -> list[Request]:
        return [self._change(r) for r in self._workload.sample(rate, count, seed)]

    def as_recorded(self) -> list[Request]:
        return [self._change(r) for r in self._workload.as_recorded()]

    def sessions(self) -> Sequence[Session]:
        return [session.changed(self._change) for session in self._workload.sessions()]

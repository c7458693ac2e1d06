"""One request as the scheduler sees it: a frozen description, and what has become of it."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.predict.outputs import NONE_YET, OutputLengths
from gateway.scheduling.spec import JobSpec
from gateway.scheduling.types import Slo


class Stage(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    LANDING = "landing"  # sent on to its decoder, which has not answered yet
    DECODING = "decoding"
    DONE = "done"


@dataclass(slots=True)
class Turn:
    """A job's place in its session."""

    # An opaque id: its client's, or one that was found by its prefix.
    session: str = ""
    # Whether it continues an earlier turn, and the backend on which that one ended.
    is_later: bool = False
    home: str = ""
    # How many of its prefix's marks that one had.
    repeated_marks: int = 0
    # Its session is likely to come back for its context.
    is_expected_back: bool = False
    # The tokens that it adds to its session, and the time that those add to its TTFT SLO.
    added_tokens: int = 0
    allowance: float = 0.0


@dataclass(slots=True)
class CacheHit:
    """What a job's first prefill found cached: predicted, until its backend has reported."""

    tokens: int = 0
    is_reported: bool = False
    was_pulled: bool = False
    # Why it was cold, if it was: new, evicted, elsewhere or backend_gone.
    why_cold: str = ""
    # By cache: its count of changes, and the hit that it then predicted. A waiting job asks often.
    predicted: dict[object, tuple[int, int]] = field(default_factory=dict)


@dataclass(slots=True)
class Wait:
    """A job's standing in the queue."""

    # The last moment at which its prefill can start and still meet the TTFT SLO.
    latest_start: float = inf
    # From then on, if it is late, it may go first.
    overdue_at: float = inf
    # From then on it starts whatever that costs the others.
    longest_until: float = inf
    passed_over_until: float = -inf
    demoted: bool = False
    # It is late, and would have to compute most of a large context wherever it went.
    is_cold: bool = False
    # What last kept it there: queue, gate, room or warm_contexts.
    held_by: str = ""
    # The seconds for which each of those, or no_backend, kept it there; and when one last did.
    held_for: dict[str, float] = field(default_factory=dict)
    last_held: float = -inf

    def mostly_held_by(self, waited: float) -> str:
        """What kept it in the queue for the greatest part of that many seconds."""
        held = {reason: seconds for reason, seconds in self.held_for.items() if reason != "queue"}
        held["queue"] = waited - sum(held.values())
        return max(held, key=held.__getitem__)


@dataclass(slots=True)
class Slicing:
    """A prefill that goes in slices: their backend, and the tokens that they have left there."""

    may_go_on: bool
    backend: str = ""
    tokens: int = 0


class Job:
    """Anyone may read it, but only `scheduling/` writes it."""

    __slots__ = (
        *("id", "arrived", "spec", "slo", "owner", "turn", "hit", "wait", "slicing", "stage"),
        *("backend", "eligible", "failed_on", "movable", "last_moved", "started", "paused"),
        *("completed", "prompt_tokens", "generated", "first_token", "last_token", "stall"),
        *("peers", "could_meet_slo", "prepaid", "deadline", "pace", "first_step"),
    )

    def __init__(
        self, id: int, arrived: float, spec: JobSpec, eligible: Container[str] | None = None
    ) -> None:
        self.id, self.arrived, self.spec = id, arrived, spec
        # The replica that relays it, if that is not this one.
        self.owner = ""
        self.turn, self.hit, self.wait = Turn(spec.session), CacheHit(), Wait()
        self.slicing = Slicing(spec.can_slice)
        self.set_slo(spec.slo, 0.0)

        # Where it is, and where it may go. With `None`, every backend is eligible.
        self.stage, self.backend, self.eligible = Stage.QUEUED, "", eligible
        self.failed_on: list[str] = []
        self.movable, self.last_moved = spec.can_move, -inf

        # How far it has come. It is paused while its client does not read.
        self.started = self.paused = self.completed = False
        self.prompt_tokens, self.generated = spec.prompt_tokens, 0
        self.first_token: float | None = None
        self.last_token = self.stall = 0.0
        # Its backend's count of steps when it began to decode there.
        self.first_step = 0.0

        # The lengths of earlier answers with the same SLO.
        self.peers: OutputLengths = NONE_YET
        # False if even a backend with nothing else to do would have missed.
        self.could_meet_slo = True
        # The output tokens that its tenant was charged when it started.
        self.prepaid: float | None = None

    def set_slo(self, slo: Slo, allowance: float) -> None:
        self.slo, self.turn.allowance = slo, allowance
        # When its first token is due, and the time that the gate allows for each later one.
        self.deadline = self.arrived + slo.ttft + allowance
        self.pace = slo.tpot * tuned.PACE_MARGIN

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def length(self) -> int:
        """The tokens of each of its sequences, which get theirs side by side."""
        return -(-self.generated // self.spec.sequences)

    @property
    def ttft_slo(self) -> float:
        return self.slo.ttft + self.turn.allowance

    @property
    def ttft(self) -> float | None:
        return None if self.first_token is None else self.first_token - self.arrived

    @property
    def tpot(self) -> float | None:
        if self.first_token is None or self.length < 2:
            return None
        return (self.last_token - self.first_token) / (self.length - 1)

    @property
    def met_ttft(self) -> bool:
        return self.first_token is not None and self.first_token <= self.deadline

    @property
    def met_tpot(self) -> bool:
        return (self.tpot or 0.0) <= self.slo.tpot

    @property
    def met_slo(self) -> bool:
        if self.spec.streamed:
            return self.met_ttft and self.met_tpot
        return self.last_token <= self._due(self.length)

    def is_late(self, now: float) -> bool:
        """Whether a client that leaves now had been failed already."""
        if self.started and not self.spec.observed:
            # Nothing shows how far it has come, so it is taken for a typical answer of its class.
            return now > self._due(self.peers.remaining(0, 0.5))
        if self.first_token is None:
            return now > self.deadline
        began_late = self.spec.streamed and not self.met_ttft
        return began_late or (not self.paused and now > self._due(self.length + 1))

    def _due(self, tokens: int) -> float:
        """When that many tokens are out, if both SLOs are used in full."""
        return self.deadline + (self.slo.tpot * (tokens - 1) if tokens > 1 else 0.0)

    def ttft_slack(self, now: float) -> float:
        if self.first_token is not None:
            return self.deadline - self.first_token
        if self.stage is Stage.QUEUED:
            return min(self.wait.latest_start, self.deadline) - now
        return self.deadline - now

    def tpot_slack(self, now: float) -> float:
        """The time that this stream has banked by running ahead of its TPOT SLO."""
        if self.first_token is None or self.slo.tpot == inf:
            return inf
        since = self.first_token if self.spec.streamed else self.deadline
        return self.pace * (self.length - 1) - (now - since)

    def still_to_bank(self, step: float, quantile: float) -> float:
        """The slack that it will yet gain at this step, if it is as long as all but `quantile`."""
        return (self.pace - step) * self.peers.remaining(max(self.generated, 1), quantile)

    def is_warm_with(self, cached: int) -> bool:
        """Whether that is most of what its session had before it, or all but a few blocks."""
        had = self.prompt_tokens - self.turn.added_tokens
        return cached >= min(tuned.WARM * had, had - tuned.TIE_TOKENS)

    def note_hold(self, reason: str, now: float) -> None:
        """While nobody looks at it, it is only behind others, so a look counts for little time."""
        if not self.started:
            wait = self.wait
            seconds = min(now - max(wait.last_held, self.arrived), 2 * tuned.SLOWEST_LOOK)
            wait.held_for[reason], wait.last_held = wait.held_for.get(reason, 0.0) + seconds, now

    def may_use(self, backend: str) -> bool:
        return self.eligible is None or backend in self.eligible

"""One request as the scheduler sees it, and its TTFT and TPOT slack."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.predict.outputs import NONE_YET, OutputLengths
from gateway.scheduling.types import PrefixMark, Slo


class Stage(StrEnum):
    QUEUED = "queued"
    PREFILLING = "prefilling"
    LANDING = "landing"  # sent on to its decoder, which has not answered yet
    DECODING = "decoding"
    DONE = "done"


@dataclass(slots=True, eq=False)
class Job:
    """It has no output length, because a gateway cannot know one."""

    id: int
    arrived: float
    prompt_tokens: int
    slo: Slo
    prefix: Sequence[PrefixMark] = ()
    # The backends that serve its model; `None` means all.
    eligible: Container[str] | None = None
    can_hand_off: bool = True
    # False when a hand-off must drop the prefiller's token, so the transfer counts toward TTFT.
    keeps_first_token: bool = True
    movable: bool = True
    # Its prefill may be sent in slices.
    can_slice: bool = False
    # Its prefix may be fetched from another backend.
    can_pull: bool = False
    # False when the answer comes in one piece, so that its tokens cannot be timed.
    observed: bool = True
    # What the engine counts it as: its prompts times its choices.
    sequences: int = 1
    model: str = ""
    # Its model is a LoRA adapter.
    is_adapter: bool = False
    tenant: str = ""
    # It continues something that only its one eligible backend has, so a drain cannot bar it.
    bound: bool = False
    # The replica that relays it, if that is not this one.
    owner: str = ""
    # An opaque id. Unless its client has named its session, the scheduler finds it by its prefix.
    session: str = ""
    is_named: bool = False

    # Whether it continues an earlier turn, and the backend on which that one ended.
    is_later_turn: bool = False
    home: str = ""
    # Its session is likely to come back for its context.
    is_expected_back: bool = False
    # The tokens that it adds to its session, and the time that those add to its TTFT SLO.
    added_tokens: int = 0
    allowance: float = 0.0
    # The tokens that its first prefill found cached: predicted, until its backend has reported.
    cached: int = 0
    cached_is_reported: bool = False
    was_pulled: bool = False
    # By cache: its count of changes, and the hit that it then predicted. A waiting job asks often.
    matches: dict[object, tuple[int, int]] = field(default_factory=dict)
    # Why that prefill was cold, if it was: new, evicted, elsewhere or backend_gone.
    cold: str = ""
    # What last kept it in the queue: queue, gate, room or warm_contexts.
    held_by: str = ""
    # The seconds for which each of those, or no_backend, kept it there; and when one last did.
    held_for: dict[str, float] = field(default_factory=dict)
    last_held: float = -inf
    # The lengths of earlier answers with the same SLO.
    peers: OutputLengths = NONE_YET
    stage: Stage = Stage.QUEUED
    backend: str = ""
    generated: int = 0
    first_token: float | None = None
    last_token: float = 0.0
    stall: float = 0.0
    started: bool = False
    # False if even a backend with nothing else to do would have missed.
    could_meet_slo: bool = True
    demoted: bool = False
    # It is late, and would have to compute most of a large context wherever it went.
    is_cold: bool = False
    # Its client is not reading, so its pace says nothing about its backend.
    paused: bool = False
    failed_on: list[str] = field(default_factory=list)
    last_moved: float = -inf
    # The last moment at which its prefill can start and still meet the TTFT SLO.
    latest_start: float = inf
    # From then on, if it is late, it may go first.
    overdue_at: float = inf
    # While its prefill goes in slices: their backend, and the tokens that they have left there.
    sliced_on: str = ""
    sliced: int = 0
    passed_over_until: float = -inf
    # The output tokens that its tenant was charged when it started.
    prepaid: float | None = None
    completed: bool = False

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def length(self) -> int:
        """The tokens of each of its sequences, which get theirs side by side."""
        return -(-self.generated // self.sequences)

    @property
    def ttft_slo(self) -> float:
        return self.slo.ttft + self.allowance

    @property
    def deadline(self) -> float:
        return self.arrived + self.slo.ttft + self.allowance

    @property
    def pace(self) -> float:
        return self.slo.tpot * tuned.PACE_MARGIN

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
        if self.observed:
            return self.met_ttft and self.met_tpot
        # Only the end was seen, so the two SLOs are judged as one sum.
        return self.last_token <= self._due(self.length)

    def is_late(self, now: float) -> bool:
        """Whether a client that leaves now had been failed already."""
        if self.started and not self.observed:
            # Nothing shows how far it has come, so it is taken for a typical answer of its class.
            return now > self._due(self.peers.remaining(0, 0.5))
        if self.first_token is None:
            return now > self.deadline
        return not self.met_ttft or (not self.paused and now > self._due(self.length + 1))

    def _due(self, tokens: int) -> float:
        """When that many tokens are out, if both SLOs are used in full."""
        return self.deadline + (self.slo.tpot * (tokens - 1) if tokens > 1 else 0.0)

    def ttft_slack(self, now: float) -> float:
        if self.first_token is not None:
            return self.deadline - self.first_token
        if self.stage is Stage.QUEUED:
            return min(self.latest_start, self.deadline) - now
        return self.deadline - now

    def tpot_slack(self, now: float) -> float:
        """The time that this stream has banked by running ahead of its TPOT SLO."""
        if self.first_token is None or self.slo.tpot == inf:
            return inf
        return self.pace * (self.length - 1) - (now - self.first_token)

    def still_to_bank(self, step: float, quantile: float) -> float:
        """The slack that it will yet gain at this step, if it is as long as all but `quantile`."""
        return (self.pace - step) * self.peers.remaining(max(self.generated, 1), quantile)

    def is_warm_with(self, cached: int) -> bool:
        """Whether that is most of what its session had before it, or all but a few blocks."""
        had = self.prompt_tokens - self.added_tokens
        return cached >= min(tuned.WARM * had, had - tuned.TIE_TOKENS)

    def note_hold(self, reason: str, now: float) -> None:
        """While nobody looks at it, it is only behind others, so a look counts for little time."""
        if not self.started:
            seconds = min(now - max(self.last_held, self.arrived), 2 * tuned.SLOWEST_LOOK)
            self.held_for[reason], self.last_held = self.held_for.get(reason, 0.0) + seconds, now

    def mostly_held_by(self, waited: float) -> str:
        """What kept it in the queue for the greatest part of that many seconds."""
        held = {reason: seconds for reason, seconds in self.held_for.items() if reason != "queue"}
        held["queue"] = waited - sum(held.values())
        return max(held, key=held.__getitem__)

    def may_use(self, backend: str) -> bool:
        return self.eligible is None or backend in self.eligible

"""Sessions: a turn is known by its prefix, which extends the prompt of an earlier request."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.types import PrefixMark

MOST_MARKS = 65_536
_PAUSES_KEPT = 256
# A session counts as live for this long after its last turn.
_LIVE = 300.0


@dataclass(slots=True)
class _Turn:
    session: str
    last_mark: int
    # The tokens of its session's first prompt, which may all be shared with other sessions.
    first_tokens: int
    backend: str = ""
    answer: int = 0
    ended: float = inf


class Sessions:
    def __init__(self) -> None:
        # By a mark near the end of its prompt, mixed with its tenant and its client's own id.
        self._turns: OrderedDict[int, _Turn] = OrderedDict()
        self._running: dict[Job, _Turn] = {}
        # Of each live session: when it was last heard of, the backend that has it, and its tokens.
        self._live: OrderedDict[str, tuple[float, str, int]] = OrderedDict()
        self.on_backend: Counter[str] = Counter()
        self.tokens_on: Counter[str] = Counter()
        self._pauses: deque[float] = deque()
        self._sorted_pauses: list[float] = []
        # Decaying sums of the prompt tokens that continued a session, and of all.
        self._continued = self._asked = 0.0

    @property
    def are_most_traffic(self) -> bool:
        return self._continued > self._asked / 2

    @property
    def context(self) -> int:
        """The tokens of a live session, on average."""
        return self.tokens_on.total() // max(len(self._live), 1)

    def pause(self, quantile: float) -> float:
        """How long sessions have taken between an answer and their next turn."""
        pauses = self._sorted_pauses
        return pauses[int(quantile * len(pauses))] if pauses else 0.0

    def live(self, now: float) -> int:
        live = self._live
        while live and (next(iter(live.values()))[0] < now - _LIVE or len(live) > MOST_MARKS):
            self._end(next(iter(live)))
        return len(live)

    def arrived(self, job: Job, now: float) -> None:
        """Sets its session, its home, and what it adds."""
        scope = hash((job.spec.tenant, job.spec.session))
        earlier, continued = self._earlier_turn(job.spec.prefix, scope, now)
        if not job.turn.session:
            new = hash((job.id, now, *job.spec.prefix[-1:])) % 2**64
            job.turn.session = earlier.session if earlier else f"{new:016x}"
        job.turn.added_tokens = max(job.prompt_tokens - continued, 0)
        if earlier:
            job.turn.home, job.turn.is_later = earlier.backend, True
        self._heard_of(job, job.turn.home, now)
        if job.spec.prefix:
            first = (
                earlier.first_tokens if earlier else 0 if job.spec.session else job.prompt_tokens
            )
            turn = self._running[job] = _Turn(
                job.turn.session, job.spec.prefix[-1][0], first, job.turn.home
            )
            self._remember(turn, job.spec.prefix, scope)

    def finished(self, job: Job, now: float) -> None:
        # Only what was served counts, or a flood that waits would end the sessions' protection.
        if job.generated and not job.slo.is_batch:
            keep = 1 - 1 / tuned.SESSION_MEMORY
            continued = job.prompt_tokens - job.turn.added_tokens if job.turn.is_later else 0
            self._continued = keep * self._continued + continued
            self._asked = keep * self._asked + job.prompt_tokens
        if turn := self._running.pop(job, None):
            turn.backend, turn.answer, turn.ended = job.backend or job.turn.home, job.generated, now
            self._heard_of(job, turn.backend, now)

    def _heard_of(self, job: Job, backend: str, now: float) -> None:
        """A lone request that nobody named is not counted as a session."""
        if job.turn.is_later or job.spec.session:
            if job.turn.session in self._live:
                self._end(job.turn.session)
            self._live[job.turn.session] = now, backend, job.context
            self.on_backend[backend] += 1
            self.tokens_on[backend] += job.context
            self.live(now)

    def _end(self, session: str) -> None:
        _, backend, tokens = self._live.pop(session)
        self.tokens_on[backend] -= tokens
        self.on_backend[backend] -= 1
        if not self.on_backend[backend]:
            del self.on_backend[backend], self.tokens_on[backend]

    def _earlier_turn(
        self, prefix: Sequence[PrefixMark], scope: int, now: float
    ) -> tuple[_Turn | None, int]:
        """The turn that this prompt continues, and the tokens that it takes from there."""
        turns = self._turns
        for mark, tokens in reversed(prefix):
            if turn := turns.get(mark ^ scope):
                if turn.ended < inf:
                    self._saw_pause(now - turn.ended)
                    turn.ended = inf
                return turn, min(tokens + turn.answer * (mark == turn.last_mark), prefix[-1][1])
        return None, 0

    def _remember(self, turn: _Turn, prefix: Sequence[PrefixMark], scope: int) -> None:
        """Its last mark, and ever fewer before it, since a client may rewrite its last messages."""
        turns, back = self._turns, 1
        while back <= len(prefix) and (back == 1 or prefix[-back][1] > turn.first_tokens):
            turns[key := prefix[-back][0] ^ scope] = turn
            turns.move_to_end(key)
            back *= 2
        while len(turns) > MOST_MARKS:
            turns.popitem(last=False)

    def _saw_pause(self, seconds: float) -> None:
        if len(self._pauses) == _PAUSES_KEPT:
            del self._sorted_pauses[bisect_left(self._sorted_pauses, self._pauses.popleft())]
        self._pauses.append(seconds)
        insort(self._sorted_pauses, seconds)

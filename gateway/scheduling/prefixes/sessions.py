"""Sessions: a turn is known by its prefix, which extends the prompt of an earlier request."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict, deque
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.prefixes.index import MOST_MARKS, PrefixIndex, Seen

_PAUSES_KEPT = 256
# A session counts as live for this long after its last turn.
_LIVE = 300.0


class RecentShare:
    """The part over the whole, in about so many of the latest samples."""

    def __init__(self, samples: int) -> None:
        self._keep, self._part, self._whole = 1 - 1 / samples, 0.0, 0.0

    def add(self, part: float, whole: float) -> None:
        self._part, self._whole = self._keep * self._part + part, self._keep * self._whole + whole

    def exceeds(self, share: float) -> bool:
        return self._part > share * self._whole


class Sessions:
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._running: dict[Job, Seen] = {}
        # Of each live session: when it was last heard of, the backend that has it, and its tokens.
        self._live: OrderedDict[str, tuple[float, str, int]] = OrderedDict()
        self.on_backend: Counter[str] = Counter()
        self.tokens_on: Counter[str] = Counter()
        self._pauses: deque[float] = deque()
        self._sorted_pauses: list[float] = []
        # Of prompt tokens: those that continued a session.
        self._continued = RecentShare(tuned.SESSION_MEMORY)
        # The prompt of a recent later turn, on average.
        self.turn_tokens = 0

    @property
    def are_most_traffic(self) -> bool:
        return self._continued.exceeds(1 / 2)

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
        """Finds its place in its session."""
        turn, prefix, named = job.turn, job.spec.prefix, job.spec.session
        scope = hash((job.spec.tenant, named))
        earlier, turn.repeated_marks = self._index.earlier_turn(prefix, scope)
        turn.added_tokens, first_tokens = job.prompt_tokens, 0 if named else job.prompt_tokens
        if earlier:
            mark, tokens = prefix[turn.repeated_marks - 1]
            repeated = min(tokens + earlier.answer * (mark == earlier.last_mark), prefix[-1][1])
            turn.added_tokens = max(job.prompt_tokens - repeated, 0)
            turn.session, turn.home = turn.session or earlier.session, earlier.home
            turn.is_later, first_tokens = True, earlier.first_tokens
            if earlier.ended < inf:
                self._saw_pause(now - earlier.ended)
                earlier.ended = inf
        elif not turn.session:
            turn.session = f"{hash((job.id, now, *prefix[-1:])) % 2**64:016x}"
        is_likely = turn.is_later or bool(named) or self.are_most_traffic
        turn.is_expected_back = is_likely and not job.slo.is_batch
        self._heard_of(job, turn.home, now)
        if prefix:
            seen = self._running[job] = Seen(turn.session, prefix[-1][0], first_tokens, turn.home)
            # A flood of batch work would push the live sessions out of the index.
            if named or not job.slo.is_batch:
                self._index.add_end(prefix, scope, seen)

    def started(self, job: Job) -> None:
        """Only a large fleet needs this, since a small one asks each backend's cache."""
        if seen := self._running.get(job):
            seen.started_on = job.backend
            self._index.add_start(job.spec.prefix, seen)

    def finished(self, job: Job, now: float) -> None:
        # Only what was served counts, or a flood that waits would end the sessions' protection.
        if job.generated and not job.slo.is_batch:
            continued = job.prompt_tokens - job.turn.added_tokens if job.turn.is_later else 0
            self._continued.add(continued, job.prompt_tokens)
            if job.turn.is_later:
                change = job.prompt_tokens - self.turn_tokens
                self.turn_tokens += change // (tuned.SESSION_MEMORY if self.turn_tokens else 1)
        if seen := self._running.pop(job, None):
            seen.home, seen.answer, seen.ended = job.backend or job.turn.home, job.generated, now
            self._heard_of(job, seen.home, now)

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

    def _saw_pause(self, seconds: float) -> None:
        if len(self._pauses) == _PAUSES_KEPT:
            del self._sorted_pauses[bisect_left(self._sorted_pauses, self._pauses.popleft())]
        self._pauses.append(seconds)
        insort(self._sorted_pauses, seconds)

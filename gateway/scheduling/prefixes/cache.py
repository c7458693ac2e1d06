"""Which prompt prefixes one backend probably still has in its KV cache.

vLLM's cache is an LRU. What a running request uses cannot be evicted. When the request ends, its
KV goes to the back of the line, hits included, and is later evicted from its last token backwards.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from math import inf
from operator import itemgetter

from gateway.scheduling.job import Job
from gateway.scheduling.prefixes.checkpoints import Checkpoints, Hits
from gateway.scheduling.types import PrefixMark

# For one backend, and for a fleet, whose backends get equal parts. A mark takes about 200 bytes.
MOST_MARKS, MOST_FLEET_MARKS = 32_768, 2**20
# A report that is this many tokens off is a surprise, and changes the cache's size by this factor.
_SURPRISE, _RESIZE = 256, 1.1
_SMALLEST_SHARE = 0.02
# A miss after this many hits in a row may have any cause. So many also undo one step of shrinking.
_HITS_IN_A_ROW = 20
_HASH = itemgetter(0)


@dataclass(slots=True, eq=False)
class _Context:
    """The KV that one request was the last to use: its tokens from `start` to `end`."""

    marks: Sequence[PrefixMark]
    end: int
    start: int = 0
    # Of its prompt when it came: the tokens that were taken to be cached, and those that had been.
    found: int = 0
    once_had: int = 0
    hits: Hits = 0, 0, 0
    answer: int = 0
    ended: float = inf
    is_expected_back: bool = False
    is_evicted: bool = False

    @property
    def tokens(self) -> int:
        return self.end - self.start


class PrefixCache:
    def __init__(self) -> None:
        self._stated = self._on_gpu = inf
        self._changes = 0
        self._checkpoints = Checkpoints()
        # As of so many changes: contexts that ended before this are only in the offload tier.
        self._offloaded_before = -1, -inf
        # When a context that is expected back last ended.
        self._last_expected = -inf
        self._most_marks = MOST_MARKS
        self.clear()

    def clear(self) -> None:
        self._changes += 1
        self.size = self._stated
        self._hits_since_miss = _HITS_IN_A_ROW
        self._owners: dict[int, _Context] = {}
        self._checkpoints.marks.clear()
        self._running: dict[Job, _Context] = {}
        # Oldest first. The evicted are remembered for a while: a hit there shows a larger cache.
        self._idle: OrderedDict[_Context, None] = OrderedDict()
        self._evicted: OrderedDict[_Context, None] = OrderedDict()
        self._tokens = self._evicted_tokens = self._marks = 0

    def set_size(self, on_gpu: float, tier: int = 0) -> None:
        self._on_gpu = on_gpu
        if (tokens := max(on_gpu, tier)) != self._stated:
            self.size = self._stated = tokens
            self._fit()

    def set_fleet_size(self, backends: int) -> None:
        if (most := min(MOST_MARKS, MOST_FLEET_MARKS // backends)) != self._most_marks:
            self._most_marks = most
            self._fit()

    def __len__(self) -> int:
        return len(self._owners)

    def match(self, job: Job) -> int:
        """The number of its leading tokens that should hit the cache."""
        if own := self._running.get(job):
            return own.found
        known = job.hit.predicted.get(self)
        if known is None or known[0] != self._changes:
            known = job.hit.predicted[self] = (
                self._changes,
                self._match(job.spec.prefix, evicted_too=False),
            )
        return known[1]

    def to_load(self, job: Job) -> int:
        """Of its hit, the tokens that have to come back from the offload tier."""
        if self.size <= self._on_gpu:
            return 0
        _, last = self._deepest(job.spec.prefix, evicted_too=False)
        return max(self.match(job) - last.start, 0) if last and self._is_offloaded(last) else 0

    def _is_offloaded(self, context: _Context) -> bool:
        if self.size <= self._on_gpu:
            return False
        if self._offloaded_before[0] != self._changes:
            room, since = self._on_gpu - sum([c.tokens for c in self._running.values()]), inf
            for newer in reversed(self._idle):
                if (room := room - newer.tokens) < 0:
                    break
                since = newer.ended
            self._offloaded_before = self._changes, since
        return context.ended < self._offloaded_before[1]

    def _deepest(
        self, prefix: Sequence[PrefixMark], evicted_too: bool
    ) -> tuple[int, _Context | None]:
        """How many of its marks are cached, and the owner of the last."""
        # Marks are chained and used together, so those still cached are a leading run.
        low, high, last = 0, len(prefix), None
        while low < high:
            middle = (low + high) // 2 if low else 0
            if (owner := self._owners.get(prefix[middle][0])) and (
                evicted_too or not owner.is_evicted
            ):
                low, last = middle + 1, owner
            else:
                high = middle
        return low, last

    def _match(self, prefix: Sequence[PrefixMark], evicted_too: bool) -> int:
        count, last = self._deepest(prefix, evicted_too)
        if last is None:
            return 0
        mark, tokens = prefix[count - 1]
        if kind := self._checkpoints.kind:
            tokens = self._checkpoints.hits(prefix[:count])[kind]
        elif mark == last.marks[-1][0] and not self._is_offloaded(last):
            # A prompt that extends an earlier one usually goes on with that one's answer, which
            # an offload tier does not keep.
            tokens = min(tokens + last.answer, prefix[-1][1])
        if self._tokens > self.size and last is next(iter(self._idle), None):
            return min(tokens, int(last.end - (self._tokens - self.size)))
        return tokens

    def room(self, since: float) -> float:
        """What can be written without evicting a context that is expected and ended `since`."""
        if self._last_expected < since:
            return inf
        kept = newer = 0
        for context in reversed(self._idle):
            if context.ended < since:
                break
            newer += context.tokens
            kept = newer if context.is_expected_back else kept
        running = sum([c.tokens for c in self._running.values()])
        return self._largest_size - kept - running if kept else inf

    @property
    def _largest_size(self) -> float:
        """Misses can have other causes than a lack of room, so nobody waits because of them."""
        return max(self.size, self._stated) if self._stated < inf else self.size

    def hold(self, job: Job) -> None:
        prefix = job.spec.prefix
        context, count = _Context(prefix, job.context), self._deepest(prefix, evicted_too=False)[0]
        # Taking over an earlier turn's marks forgets its checkpoints.
        checkpoints = self._checkpoints.left_by(prefix, count)
        if prefix and prefix[0][0] in self._owners:
            context.found = self.match(job)
            context.once_had = self._match(prefix, evicted_too=True)
            if count:
                context.hits = self._checkpoints.hits(prefix[:count])
            self._take_shared(prefix)
        self._checkpoints.marks |= checkpoints
        self._running[job] = context
        self._add(context)

    def release(self, job: Job, now: float, is_expected_back: bool) -> None:
        if context := self._running.pop(job, None):
            grown = max(job.context - context.end, 0)
            context.end, self._tokens = context.end + grown, self._tokens + grown
            context.answer, context.ended = job.generated, now
            context.is_expected_back = is_expected_back
            if is_expected_back:
                self._last_expected = max(self._last_expected, now)
            self._idle[context] = None
            self._fit()

    def correct(self, job: Job, reported: int) -> None:
        """Other traffic makes the cache smaller than it is said to be, and a CPU tier larger."""
        if not (context := self._running.get(job)):
            return
        most = self._checkpoints.saw(context.hits, reported)
        found, once_had = min(context.found, most), min(context.once_had, most)
        if found - reported > max(found / 2, _SURPRISE):
            self._missed()
        elif once_had - found > _SURPRISE and reported > (found + once_had) / 2:
            self.size *= _RESIZE
        elif found > _SURPRISE:
            self._hits_since_miss += 1
            if self.size < self._stated and not self._hits_since_miss % _HITS_IN_A_ROW:
                self.size = min(self.size * _RESIZE, self._stated)
        context.found = context.once_had = reported
        context.hits = 0, 0, 0
        self._fit()

    def _missed(self) -> None:
        if self._hits_since_miss < _HITS_IN_A_ROW:
            least = _SMALLEST_SHARE * self._stated if self._stated < inf else 0.0
            self.size = max((self.size if self.size < inf else self._tokens) / _RESIZE, least)
        self._hits_since_miss = 0

    def newest(self, count: int) -> list[int]:
        contexts = *self._running.values(), *reversed(self._idle)
        return list(islice((mark for context in contexts for mark, _ in context.marks), count))

    def learn_from(self, newest: list[int]) -> None:
        """Takes another replica's marks, if it has seen far more than we have."""
        if len(newest) > 2 * len(self._owners):
            newest = newest[: self._most_marks // 2]
            marks = [(mark, 0) for mark in newest if mark not in self._owners]
            context = _Context(marks, 0, ended=-inf)
            self._idle[context] = None
            self._idle.move_to_end(context, last=False)
            self._add(context)

    def _add(self, context: _Context) -> None:
        self._owners.update(zip(map(_HASH, context.marks), repeat(context)))
        self._tokens += context.tokens
        self._marks += len(context.marks) + 1
        self._fit()

    def _take_shared(self, prefix: Sequence[PrefixMark]) -> None:
        """What a new request shares with earlier ones is counted once, as its own."""
        owners = map(self._owners.get, map(_HASH, prefix))
        for owner, (mark, tokens) in dict(zip(owners, prefix, strict=True)).items():
            if owner is None or not owner.end:
                continue
            is_continued = mark == owner.marks[-1][0] and owner.ended < inf
            taken = (
                owner.tokens if is_continued else min(max(tokens - owner.start, 0), owner.tokens)
            )
            owner.start += taken
            if owner.is_evicted:
                self._evicted_tokens -= taken
            else:
                self._tokens -= taken
            if is_continued:
                self._forget(owner)
            elif owner.tokens < owner.end / 2:
                owner.is_expected_back = False  # Its session has gone on another way.

    def _fit(self) -> None:
        idle, evicted = self._idle, self._evicted
        self._changes += 1
        while evicted and self._tokens < self.size:
            self._move(next(reversed(evicted)), is_evicted=False)
        while idle and self._tokens - (oldest := next(iter(idle))).tokens >= self.size:
            self._move(oldest, is_evicted=True)
        while evicted and self._evicted_tokens > self._largest_size:
            self._forget(next(iter(evicted)))
        while self._marks > self._most_marks and (evicted or idle):
            self._forget(next(iter(evicted or idle)))

    def _move(self, context: _Context, is_evicted: bool) -> None:
        context.is_evicted = is_evicted
        tokens = context.tokens if is_evicted else -context.tokens
        self._tokens -= tokens
        self._evicted_tokens += tokens
        if is_evicted:
            self._evicted[context] = self._idle.pop(context)
        else:
            self._idle[context] = self._evicted.pop(context)
            self._idle.move_to_end(context, last=False)

    def _forget(self, context: _Context) -> None:
        if context.is_evicted:
            del self._evicted[context]
            self._evicted_tokens -= context.tokens
        else:
            del self._idle[context]
            self._tokens -= context.tokens
        self._marks -= len(context.marks) + 1
        owners, checkpoints = self._owners, self._checkpoints.marks
        for mark, _ in context.marks:
            if owners.get(mark) is context:
                del owners[mark]
                checkpoints.pop(mark, None)

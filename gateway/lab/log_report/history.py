"""Works out from a request log what each backend was doing when, in milliseconds.

A stream gets one token in each of its backend's steps, and the log shows what else that backend
had meanwhile. So each stream's time is a sum of a profile's costs, as is the time of each prefill
that met no other.
"""

from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from gateway.lab.hardware.least_squares import Floats
from gateway.lab.hardware.profile import A100
from gateway.lab.log_report.lines import FullLine

# From outside, a step's fixed cost cannot be split; this is the usual overhead over weights.
OVERHEAD = 0.25
_SHORTEST_STREAM = 8
# A new sequence waits for the running step, and for the one that is planned already.
_STEPS_TO_JOIN, _STEPS_TO_LAND = 1.5, 3
# First tokens that are this close came from one step.
_SAME_STEP = 2.0
# A misplaced slice misleads about every stream beside it at once, so their errors do not cancel.
_SLICES_DOUBT = 10.0


class Costs(NamedTuple):
    """As in a `Profile`, and by default of its usual proportions."""

    weights: float = A100.weights_ms
    token: float = A100.token_ms
    # For each token, but never hidden behind the reading of the weights.
    all_reduce: float = A100.token_ms / 10
    sequence: float = A100.sequence_ms
    prefill_attention: float = A100.prefill_attention_ms
    decode_attention: float = A100.decode_attention_ms
    # What a prefill in the same step adds to that.
    mixed_attention: float = A100.decode_attention_ms / 2
    reach: float = A100.reach_ms


class Times(NamedTuple):
    """Each has a row for each time that was measured."""

    took: Floats
    # How much of each of the `Costs` it holds.
    work: Floats
    # The variance that comes of prefills which may have run inside it or outside.
    doubt: Floats
    backend: NDArray[numpy.int64]


class History:
    """An answer that moved is put down to its last backend."""

    def __init__(self, lines: list[FullLine], start: float, end: float, chunk: int) -> None:
        lines = sorted(lines, key=lambda line: line.timestamp + line.queue_ms / 1000)
        numbers: dict[str, int] = {}
        ends = [[numbers.setdefault(x.legs[i], len(numbers)) for i in (0, -1)] for x in lines]
        self.backends = len(numbers)
        self._prefiller, self._decoder = numpy.array(ends).T
        times = [(x.timestamp, x.queue_ms, x.ttft_ms, x.duration_ms, x.status) for x in lines]
        at, queue, ttft, duration, status = numpy.array(times, float).T
        sizes = [(x.input_tokens, x.cached_tokens, max(x.output_tokens, 1)) for x in lines]
        prompt, cached, output = numpy.array(sizes, float).T
        calls = numpy.array([line.legs.count(line.legs[0]) for line in lines])
        self._sent, self._first, self._end = 1000 * (at - start) + (queue, ttft, duration)
        self._is_whole = (status == 200) & (self._sent >= 0) & (self._end <= 1000 * (end - start))
        self._fresh = numpy.maximum(prompt - cached, 1)
        self._attention = self._fresh * (cached + self._fresh / 2)
        self._output, self._context = output, prompt + output / 2
        self._reach = numpy.array([A100.reach_seconds(x.input_tokens) for x in lines])
        self._reach /= A100.reach_seconds(0)
        # Each slice of a prefill is a call of its own.
        self._is_sliced, self._chunk = calls > 1, chunk
        self._chunks = numpy.maximum(numpy.ceil(self._fresh / chunk), calls)

    def times(self, costs: Floats, slowness: Floats) -> Times:
        """The costs so far place the prefills whose ends were not seen."""
        known = Costs(*costs)
        alone = self._fresh * (known.token + known.all_reduce) + known.weights
        alone = (alone + self._attention * known.prefill_attention) * slowness[self._prefiller]
        reached = self._sent + self._reach * known.reach * slowness[self._prefiller]
        began, first, is_lone = self._prefills(alone)
        running = numpy.minimum(numpy.maximum(began, reached), first)
        is_seen, has_moved = ~numpy.isnan(self._first), self._prefiller != self._decoder
        # Of an answer in one piece, only the end is seen.
        is_stream = (self._output >= _SHORTEST_STREAM) & (is_seen | ~has_moved)
        since = numpy.where(is_seen, first, running)
        steps = self._output - 1 + _STEPS_TO_LAND * has_moved + self._chunks * ~is_seen
        parts = []
        for backend in range(self.backends):
            decoded, prefilled = self._decoder == backend, self._prefiller == backend
            streams = self._streams(decoded, first)
            prefills = self._added_to_steps(prefilled, running, first, streams, costs)
            load = _Load(
                backend, costs, streams, prefills, self._doubts(prefilled, began, first, alone)
            )
            these = self._is_whole & is_stream & decoded
            parts.append(load.times(since[these], self._end[these], steps[these]))
            these = self._is_whole & is_lone & is_seen & prefilled
            parts.append(
                load.times(began[these], first[these], self._chunks[these], self._reach[these])
            )
        return Times(*map(numpy.concatenate, zip(*parts, strict=True)))

    def _prefills(self, expected: Floats) -> tuple[Floats, Floats, NDArray[numpy.bool_]]:
        """When each began and ended, and whether it met no other. A backend takes them in turn."""
        began, first, is_lone = self._sent.copy(), self._first.copy(), ~self._is_sliced
        free_at, busy_until = numpy.full((2, self.backends), -numpy.inf)
        latest = [0] * self.backends
        for index, backend in enumerate(self._prefiller.tolist()):
            if self._sent[index] < busy_until[backend]:
                is_lone[index] = is_lone[latest[backend]] = False
            turn = max(self._sent[index], free_at[backend])
            if numpy.isnan(first[index]):
                first[index] = min(turn + expected[index], self._end[index])
            if not self._is_sliced[index] and turn <= first[index]:
                began[index], free_at[backend] = turn, first[index]
            if first[index] > busy_until[backend]:
                busy_until[backend], latest[backend] = first[index], index
        return began, first, is_lone

    def _streams(self, here: NDArray[numpy.bool_], first: Floats) -> "_Spread":
        """Of sequences and of their KV tokens, each times the time that they were there."""
        begins, ends = first[here], self._end[here]
        lasted = numpy.maximum(ends - begins, 0)
        return _Spread(begins, ends, [lasted, lasted * self._context[here]])

    def _added_to_steps(
        self,
        here: NDArray[numpy.bool_],
        began: Floats,
        first: Floats,
        streams: "_Spread",
        costs: Floats,
    ) -> "_Spread":
        begins, ends, chunks = began[here], first[here], self._chunks[here]
        beside, context = streams.mean(begins, ends)
        full, bare = _dense(beside + self._fresh[here] / chunks, costs), _dense(beside, costs)
        others = self._fresh[here], self._attention[here], chunks * context
        return _Spread(begins, ends, [*(chunks * (full - bare)), *others])

    def _doubts(
        self, here: NDArray[numpy.bool_], began: Floats, first: Floats, alone: Floats
    ) -> "_Spread":
        """Slices ran at unknown times, and a prefill that waited began in another's last step."""
        slack = numpy.clip(1 - alone / numpy.maximum(first - self._sent, 1), 0, 1)
        shared = numpy.minimum(self._chunk / self._fresh, 1) * (began > self._sent)
        variance = (alone * numpy.where(self._is_sliced, _SLICES_DOUBT * slack, shared) / 2) ** 2
        ends = numpy.where(self._is_sliced, first, began + _SAME_STEP)
        amounts = variance * numpy.maximum(ends - self._sent, 0)
        return _Spread(self._sent[here], ends[here], [amounts[here]])


class _Load(NamedTuple):
    backend: int
    costs: Floats
    streams: "_Spread"
    prefills: "_Spread"
    doubts: "_Spread"

    def times(
        self, begins: Floats, ends: Floats, steps: Floats, reach: Floats | None = None
    ) -> Times:
        """Spans with a `reach` are of prefills, from when they were sent."""
        sequences, context = self.streams.mean(begins, ends)
        weights, arithmetic, tokens, attention, mixed = self.prefills.within(begins, ends)
        if reach is not None:
            steps = steps + _STEPS_TO_JOIN * numpy.minimum(sequences, 1)
        dense = steps * _dense(sequences, self.costs)
        amounts = {
            "weights": dense[0] + weights + OVERHEAD * steps,
            "token": dense[1] + arithmetic,
            "all_reduce": steps * sequences + tokens,
            "sequence": steps * sequences,
            "prefill_attention": attention,
            "decode_attention": steps * context,
            "mixed_attention": mixed,
            "reach": numpy.zeros(len(steps)) if reach is None else reach,
        }
        work = numpy.column_stack([amounts[name] for name in Costs._fields])
        (doubt,) = self.doubts.mean(begins, begins + 1) + self.doubts.mean(ends, ends + 1)
        kept = (ends > begins) & (work @ self.costs > 0)
        backends = numpy.full(kept.sum(), self.backend)
        return Times((ends - begins)[kept], work[kept], doubt[kept], backends)


def _dense(tokens: Floats, costs: Floats) -> Floats:
    """A step's dense layers, as so much of the weights' cost and so much of a token's."""
    known = Costs(*costs)
    weights, arithmetic = known.weights, known.token * tokens
    whole = numpy.hypot(weights, arithmetic)
    return numpy.array([weights / whole, tokens * arithmetic / whole])


class _Spread:
    """Some kinds of amount, each spread evenly over its own span of time."""

    _INSTANT = 0.01

    def __init__(self, begins: Floats, ends: Floats, amounts: list[Floats]) -> None:
        ends = numpy.maximum(ends, begins + self._INSTANT)
        times, rates = numpy.concatenate([[0.0], begins, ends]), amounts / (ends - begins)
        order = times.argsort()
        changes = numpy.hstack([numpy.zeros((len(amounts), 1)), rates, -rates])[:, order]
        self._times = times[order]
        gained = changes.cumsum(axis=1) * numpy.diff(self._times, append=self._times[-1])
        self._so_far = gained.cumsum(axis=1) - gained

    def within(self, begins: Floats, ends: Floats) -> Floats:
        at_ends = [numpy.interp([begins, ends], self._times, each) for each in self._so_far]
        return numpy.array([after - before for before, after in at_ends])

    def mean(self, begins: Floats, ends: Floats) -> Floats:
        lengths = numpy.maximum(ends - begins, self._INSTANT)
        return numpy.maximum(self.within(begins, ends) / lengths, 0)

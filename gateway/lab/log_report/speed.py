"""Fits the backends' speed to the times in a request log.

A stream gets one token in each of its backend's steps, and the log shows what else that backend
was doing meanwhile. So each stream's time is a sum of the profile's costs, as is the time of each
prefill that had its backend to itself. The times here are in milliseconds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from gateway.lab.hardware.least_squares import Floats, least_squares
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.log_report.lines import FullLine

FEWEST_TIMES = 20
_ROUNDS = 16
# From outside, a step's fixed cost cannot be split; this is the usual overhead over weights.
_OVERHEAD = 0.25


class _Costs(NamedTuple):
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
    # A request's way to its backend and back.
    trip: float = 5.0


_USUAL = numpy.array(_Costs())
# What the usual proportions weigh against one typical time. They settle what the log leaves open.
_PRIOR = 0.05
# A time that is off by this share counts half.
_OUTLIER = 0.15
_SHORTEST_STREAM = 8
_STEPS_TO_LAND = 2
# Backends are taken to be alike, unless one is this many times as slow as another.
_UNLIKE = 1.25


@dataclass(frozen=True)
class Speed:
    # One for each backend that served, the quickest first.
    profiles: list[Profile]
    # The median share by which a logged time differs from the fitted one.
    error: float


def fit_speed(lines: Sequence[FullLine], start: float, end: float, chunk: int) -> Speed | None:
    """`lines` are all that were running between `start` and `end`. None if they are too few."""
    served = [line for line in lines if line.legs and line.input_tokens]
    if len(served) < FEWEST_TIMES:
        return None
    history = _History(served, start, end, chunk)
    costs, slowness = _USUAL, numpy.ones(history.backends)
    for done in range(_ROUNDS):
        work, took, backends = history.times(costs, slowness, is_guess=not done)
        if len(took) < FEWEST_TIMES:
            return None
        own = took / slowness[backends]
        # The first round finds only the scale, since the hardware may be a hundred times slower.
        costs = _refit(work, own, costs) if done else costs * numpy.median(own / (work @ costs))
        if done > 1:
            slowness = _slowness(took / (work @ costs), backends, history.backends)
    error = numpy.median(abs(took / slowness[backends] / (work @ costs) - 1))
    profile = _profile(_Costs(*costs.tolist()))
    return Speed([profile.slowed(factor) for factor in sorted(slowness.tolist())], float(error))


def _profile(costs: _Costs) -> Profile:
    return replace(
        A100,
        name="fitted",
        overhead_ms=_OVERHEAD * costs.weights,
        weights_ms=costs.weights,
        token_ms=costs.token,
        all_reduce_ms=costs.all_reduce,
        sequence_ms=costs.sequence,
        prefill_attention_ms=costs.prefill_attention,
        decode_attention_ms=costs.decode_attention,
        mixed_step_factor=1 + costs.mixed_attention / costs.decode_attention,
    )


def _refit(work: Floats, took: Floats, costs: Floats) -> Floats:
    expected = work @ costs
    # A long stream says more than a short one, but not in proportion.
    weight = 1 / numpy.sqrt(expected * numpy.median(expected))
    weight /= numpy.hypot(1, (took / expected - 1) / _OUTLIER)
    usual = _USUAL * numpy.median(expected / (work @ _USUAL))
    x = numpy.vstack([work * usual * weight[:, None], _PRIOR * numpy.eye(len(usual))])
    y = numpy.concatenate([took * weight, numpy.full(len(usual), _PRIOR)])
    fitted: Floats = numpy.maximum(usual * least_squares(x, y), usual / 1e4)
    return fitted


def _slowness(ratios: Floats, backends: NDArray[numpy.int64], count: int) -> Floats:
    each = [ratios[backends == backend] for backend in range(count)]
    medians = numpy.array([numpy.median(r if len(r) >= FEWEST_TIMES else ratios) for r in each])
    return medians if medians.max() > _UNLIKE * medians.min() else numpy.ones(count)


class _History:
    """What each backend was doing when. An answer that moved is put down to its last backend."""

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
        # Each slice of a prefill is a call of its own.
        self._is_sliced = calls > 1
        self._chunks = numpy.maximum(numpy.ceil(self._fresh / chunk), calls)

    def times(
        self, costs: Floats, slowness: Floats, is_guess: bool
    ) -> tuple[Floats, Floats, NDArray[numpy.int64]]:
        """For each time that was measured: how much of each cost it holds, it, and its backend."""
        known = _Costs(*costs)
        alone = self._fresh * (known.token + known.all_reduce) + known.weights
        alone += self._attention * known.prefill_attention
        began, first, is_lone = self._prefills(alone * slowness[self._prefiller] * (not is_guess))
        is_seen, has_moved = ~numpy.isnan(self._first), self._prefiller != self._decoder
        # Of an answer in one piece, only the end is seen.
        is_stream = (self._output >= _SHORTEST_STREAM) & (is_seen | ~has_moved)
        since = numpy.where(is_seen, first, began)
        steps = self._output - 1 + _STEPS_TO_LAND * has_moved + self._chunks * ~is_seen
        parts = []
        for backend in range(self.backends):
            load = _Load(self, backend, began, first, costs)
            chosen = self._is_whole & is_stream & (self._decoder == backend)
            streams = load.work(since[chosen], self._end[chosen], steps[chosen], is_prefill=False)
            chosen = self._is_whole & is_lone & is_seen & (self._prefiller == backend)
            prefills = load.work(
                began[chosen], first[chosen], self._chunks[chosen], is_prefill=True
            )
            parts += [(*part, numpy.full(len(part[1]), backend)) for part in (streams, prefills)]
        work, took, backends = map(numpy.concatenate, zip(*parts, strict=True))
        return work, took, backends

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

    def streams_on(self, backend: int, first: Floats) -> "_Spread":
        """Of sequences and of their KV tokens, each times the time that they were there."""
        here = self._decoder == backend
        begins, ends = first[here], self._end[here]
        lasted = numpy.maximum(ends - begins, 0)
        return _Spread(begins, ends, [lasted, lasted * self._context[here]])

    def prefills_on(
        self, backend: int, began: Floats, first: Floats, streams: "_Spread", costs: Floats
    ) -> "_Spread":
        """Of what they add to the steps that they are in, by the costs that they add to."""
        here = self._prefiller == backend
        begins, ends, chunks = began[here], first[here], self._chunks[here]
        beside, context = streams.mean(begins, ends)
        full, bare = _dense(beside + self._fresh[here] / chunks, costs), _dense(beside, costs)
        others = self._fresh[here], self._attention[here], chunks * context
        return _Spread(begins, ends, [*(chunks * (full - bare)), *others])


class _Load:
    def __init__(
        self, history: _History, backend: int, began: Floats, first: Floats, costs: Floats
    ) -> None:
        self._costs, self._streams = costs, history.streams_on(backend, first)
        self._prefills = history.prefills_on(backend, began, first, self._streams, costs)

    def work(
        self, begins: Floats, ends: Floats, steps: Floats, is_prefill: bool
    ) -> tuple[Floats, Floats]:
        """For spans of so many steps: how much of each cost they hold, and their lengths."""
        sequences, context = self._streams.mean(begins, ends)
        weights, arithmetic, tokens, attention, mixed = self._prefills.within(begins, ends)
        if is_prefill:
            steps = steps + numpy.minimum(sequences, 1) / 2  # It waits for the running step.
        dense = steps * _dense(sequences, self._costs)
        amounts = {
            "weights": dense[0] + weights + _OVERHEAD * steps,
            "token": dense[1] + arithmetic,
            "all_reduce": steps * sequences + tokens,
            "sequence": steps * sequences,
            "prefill_attention": attention,
            "decode_attention": steps * context,
            "mixed_attention": mixed,
            "trip": numpy.full(len(steps), float(is_prefill)),
        }
        work = numpy.column_stack([amounts[name] for name in _Costs._fields])
        is_sound = (ends > begins) & (work @ self._costs > 0)
        return work[is_sound], (ends - begins)[is_sound]


def _dense(tokens: Floats, costs: Floats) -> Floats:
    """A step's dense layers, as so much of the weights' cost and so much of a token's."""
    known = _Costs(*costs)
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

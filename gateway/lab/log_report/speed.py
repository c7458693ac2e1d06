"""Fits the backends' speed to the times in a request log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy
from numpy.typing import NDArray

from gateway.lab.hardware.least_squares import Floats, least_squares
from gateway.lab.hardware.profile import A100, Profile
from gateway.lab.log_report.history import OVERHEAD, Costs, History, Times
from gateway.lab.log_report.lines import FullLine

FEWEST_TIMES = 20
_ROUNDS = 16
_USUAL = numpy.array(Costs())
# The usual proportions settle what the log leaves open. A cost may well be this many times off.
_PRIOR_SPREAD = 2.0
# The share of any time that no costs explain.
_NOISE = 0.01
# A time that is this many times as far off as a typical one counts half.
_OUTLIER = 3.0
# A backend is of another kind if it is this many times as slow as the next quicker one.
_UNLIKE = 1.15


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
    history = History(served, start, end, chunk)
    costs, slowness = _USUAL, numpy.ones(history.backends)
    for done in range(_ROUNDS):
        times = history.times(costs, slowness if done else 0 * slowness)
        if len(times.took) < FEWEST_TIMES:
            return None
        if done:
            costs = _refit(times, slowness[times.backend], costs)
        else:
            # First only the scale, since the hardware may be a hundred times slower.
            costs = costs * numpy.median(times.took / (times.work @ costs))
        ratios = times.took / (times.work @ costs)
        if done > 1:
            slowness = _slowness(ratios, times.backend, history.backends)
    error = numpy.median(abs(ratios / slowness[times.backend] - 1))
    profile = _profile(Costs(*costs.tolist()))
    return Speed([profile.slowed(factor) for factor in sorted(slowness.tolist())], float(error))


def _profile(costs: Costs) -> Profile:
    return replace(
        A100,
        name="fitted",
        overhead_ms=OVERHEAD * costs.weights,
        weights_ms=costs.weights,
        token_ms=costs.token,
        all_reduce_ms=costs.all_reduce,
        sequence_ms=costs.sequence,
        prefill_attention_ms=costs.prefill_attention,
        decode_attention_ms=costs.decode_attention,
        reach_ms=costs.reach,
        mixed_step_factor=1 + costs.mixed_attention / costs.decode_attention,
    )


def _refit(times: Times, slowness: Floats, costs: Floats) -> Floats:
    work = times.work * slowness[:, None]
    expected, step = work @ costs, Costs(*costs).weights
    spread = numpy.sqrt((_NOISE * expected) ** 2 + step**2 + times.doubt)
    off = abs(times.took - expected) / spread
    typical = max(float(numpy.median(off)), 0.1)
    weight = 1 / (spread * typical * numpy.hypot(1, off / typical / _OUTLIER))
    usual = _USUAL * numpy.median(expected / (work @ _USUAL))
    x = numpy.vstack([work * usual * weight[:, None], numpy.eye(len(usual)) / _PRIOR_SPREAD])
    y = numpy.concatenate([times.took * weight, numpy.full(len(usual), 1 / _PRIOR_SPREAD)])
    fitted: Floats = numpy.maximum(usual * least_squares(x, y), usual / 1e4)
    return fitted


def _slowness(ratios: Floats, backends: NDArray[numpy.int64], count: int) -> Floats:
    each = [ratios[backends == backend] for backend in range(count)]
    medians = numpy.array([numpy.median(r if len(r) >= FEWEST_TIMES else ratios) for r in each])
    ranked = medians.argsort()
    gaps = numpy.flatnonzero(medians[ranked[1:]] > _UNLIKE * medians[ranked[:-1]])
    for kind in numpy.split(ranked, gaps + 1):
        medians[kind] = medians[kind].mean()
    medians /= medians.min()
    return medians

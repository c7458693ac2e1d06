"""Counts the steps of a lone prefill, from how much it slowed a neighbour's steps."""

from itertools import accumulate
from math import ceil, log2
from statistics import fmean, median

# A step with a full chunk is slowed by at least this share of what a typical one is.
_LEAST_SHARE = 1 / 3
# Full steps grow with the context, but slowly. A first one under this share of the rest was late.
_LIKE_THE_NEXT = 0.7
# How far over the true size an estimate may be.
_ERROR = 1.1


def count_steps(delays: list[float]) -> tuple[float, float]:
    """Returns the steps, with the last in proportion to its part of a chunk, and their delay.

    Bare steps go on while a prompt is sent and queued, and any of them may come late. So only
    the one unbroken run of slowed steps counts.
    """
    start, end = _slowed_run(delays, _LEAST_SHARE * _typical(delays))
    while end - start > 1 and delays[start] < _LIKE_THE_NEXT * median(
        delays[start + 1 : max(end - 1, start + 2)][:3]
    ):
        start += 1
    *full, last = delays[start:end]
    # A last step with few tokens is too quick to be part of the run.
    rest = max([0.0, *delays[end : end + 1]])
    delay = sum(full) + last + rest
    if (step := fmean(full[-3:] or [last])) <= 0:
        return 1.0, delay
    return len(full) + min(last / step, 1.0) + min(rest / step, 1.0), delay


def usual_size_for(tokens: int) -> int:
    """A prompt that fitted one step shows only a lower bound, and people choose powers of two."""
    return 1 << max(ceil(log2(tokens / _ERROR)), 0)


def _typical(delays: list[float]) -> float:
    """Half of all the delay is in steps that were slowed no more than this."""
    slowed = sorted(max(delay, 0.0) for delay in delays)
    half = sum(slowed) / 2
    return next(d for d, total in zip(slowed, accumulate(slowed), strict=True) if total >= half)


def _slowed_run(delays: list[float], least: float) -> tuple[int, int]:
    """The start and end of the run whose delays exceed `least` by the most in all."""
    best, start, total = (0.0, 0, 1), 0, 0.0
    for index, delay in enumerate(delays):
        if total <= 0:
            start, total = index, 0.0
        total += delay - least
        best = max(best, (total, start, index + 1))
    return best[1:]

"""Finds the highest rate at which enough requests meet their SLOs."""

from collections.abc import Generator
from math import sqrt

from gateway.lab.outcomes import GOODPUT_SHARE

_MOST_RUNS = 16


def search(
    guess: float, precision: float = 0.01, stride: float = 1.04
) -> Generator[float, float, float]:
    """Yields rates to try, is sent the score of each, and returns the goodput (0 if none)."""
    passed: tuple[float, float] | None = None
    failed: tuple[float, float] | None = None
    rate = guess
    for _ in range(_MOST_RUNS):
        score = yield rate
        if score >= GOODPUT_SHARE:
            passed = rate, score
        else:
            failed = rate, score
        if passed and failed:
            if failed[0] / passed[0] <= 1 + 2 * precision:
                between = (passed[1] - GOODPUT_SHARE) / (passed[1] - failed[1])
                return passed[0] + between * (failed[0] - passed[0])
            rate = sqrt(passed[0] * failed[0])
        else:
            if not 1 / 100 < rate / guess < 100:
                break
            rate = rate * stride if passed else rate / stride
            stride = min(stride * stride, 3.0)
    return passed[0] if passed else 0.0

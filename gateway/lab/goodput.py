"""Goodput: the highest rate that can be kept up with enough requests in their SLOs.

`simulate`, `plan`, `bench --sweep` and the suite all judge a run with `judge`, and repeat it at
each of `LENGTHS` until its verdict is final.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import sqrt
from statistics import fmean

from gateway.lab.outcomes import Outcome, attainment, percentile

GOODPUT_SHARE, STRICT_SHARE = 0.9, 0.99
LENGTHS = (1, 2, 4)
# The first arrivals find an empty fleet, and the last have nobody behind them.
WARM_UP, COOL_DOWN = 0.2, 0.1
# A policy may not buy attainment by leaving its misses unserved.
LATEST_FIRST_TOKEN = 60.0
# The queue grows if it keeps more than this share of the tokens that arrive.
_GROWTH = 0.01
_MOST_RUNS = 16


@dataclass(frozen=True)
class Verdict:
    # Of the requests between warm-up and cool-down, in the worst phase.
    attainment: float
    starved: bool
    queue_grows: bool
    # The warm-up was shorter than many a request, so the fleet was still filling after it.
    too_short: bool

    @property
    def settled(self) -> bool:
        return not (self.queue_grows or self.too_short)

    def is_final(self, share: float = GOODPUT_SHARE) -> bool:
        """A longer run could not change it."""
        return self.settled or self.starved or self.attainment < share

    def score(self, share: float = GOODPUT_SHARE) -> float:
        """Its attainment, but short of `share` if that could not last."""
        fails = self.starved or self.queue_grows
        return min(self.attainment, _just_short_of(share)) if fails else self.attainment


def _just_short_of(share: float) -> float:
    return share - (1 - share) / 10


def judge(outcomes: Sequence[Outcome]) -> Verdict:
    phases = _judged_phases(outcomes)
    if not phases:
        return Verdict(0.0, False, False, True)
    # A workload in phases has no level to settle at, and a longer run would be another workload.
    is_steady = len(phases) == 1
    served = [o for o in outcomes if not o.error]
    lifetime = percentile([o.end_to_end for o in served], 0.9) or 0.0
    warm_up = phases[0][0].arrived - min(o.arrived for o in outcomes)
    return Verdict(
        attainment=min(attainment(phase) for phase in phases),
        starved=any(map(is_starved, served)),
        queue_grows=is_steady and _queue_grows(outcomes, phases[0]),
        too_short=is_steady and warm_up < lifetime,
    )


def is_starved(outcome: Outcome) -> bool:
    return outcome.wait > max(LATEST_FIRST_TOKEN, 2 * outcome.ttft_slo)


def steady(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those between warm-up and cool-down, in the order of their arrival."""
    return [outcome for phase in _judged_phases(outcomes) for outcome in phase]


def _judged_phases(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    by_phase: dict[int, list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda o: o.arrived):
        by_phase.setdefault(outcome.request.phase, []).append(outcome)
    phases = list(by_phase.values())
    if phases:
        first, last = int(WARM_UP * len(phases[0])), int(COOL_DOWN * len(phases[-1]))
        del phases[-1][len(phases[-1]) - last :], phases[0][:first]
    return phases


def _queue_grows(outcomes: Sequence[Outcome], judged: list[Outcome]) -> bool:
    """A queue that has settled keeps coming back down, however high a burst takes it.

    So this compares the least unfinished work in the first third of the time, and in the last.
    Work is counted in requests of the mean size.
    """
    size = fmean([o.tokens for o in judged])
    changes = sorted(
        (time, sign * o.tokens / size)
        for o in outcomes
        for time, sign in ((o.arrived, 1), (o.ended, -1))
    )
    levels = list(zip(changes, accumulate(change for _, change in changes), strict=True))
    start, end = judged[0].arrived, judged[-1].arrived
    third = (end - start) / 3
    early, late = (
        min([level for (time, _), level in levels if since <= time <= until])
        for since, until in ((start, start + third), (end - third, end))
    )
    chance = 2 * sqrt(max(early, 1.0))
    return late - early > chance + _GROWTH * len(judged) * 2 / 3


def search(
    guess: float, precision: float = 0.01, stride: float = 1.04, share: float = GOODPUT_SHARE
) -> Generator[float, float, float]:
    """Yields rates to try, is sent the score of each, and returns the goodput (0 if none)."""
    passed: tuple[float, float] | None = None
    failed: tuple[float, float] | None = None
    rate = guess
    for _ in range(_MOST_RUNS):
        score = yield rate
        if score >= share:
            passed = rate, score
        else:
            failed = rate, score
        if passed and failed:
            if failed[0] / passed[0] <= 1 + 2 * precision:
                between = (passed[1] - share) / (passed[1] - failed[1])
                if failed[1] == _just_short_of(share):
                    between = 0.5  # It could not last, which says nothing of how nearly it did.
                return passed[0] + between * (failed[0] - passed[0])
            rate = sqrt(passed[0] * failed[0])
        else:
            if not 1 / 100 < rate / guess < 100:
                break
            rate = rate * stride if passed else rate / stride
            stride = min(stride * stride, 3.0)
    return passed[0] if passed else 0.0


def find(
    score: Callable[[float], float],
    guess: float,
    most: float,
    precision: float,
    stride: float,
    share: float = GOODPUT_SHARE,
) -> float:
    """Carries out a `search`, which ends as soon as `most` has passed."""
    rates = search(guess, precision, stride, share)
    try:
        rate = next(rates)
        while (result := score(rate)) < share or rate < most:
            rate = rates.send(result)
    except StopIteration as found:
        return min(float(found.value), most)
    return most

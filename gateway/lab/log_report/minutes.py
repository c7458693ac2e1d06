"""The traffic minute by minute, from which its busiest stretch is found."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf

import numpy

from gateway.errors import UsageError
from gateway.lab.hardware.least_squares import Floats
from gateway.lab.log_report.lines import Line

MOST_DAYS = 1500
BUSIEST_MINUTES = 10
# A replay starts this much earlier, to fill queues and caches, and its load goes on this long.
_LEAD_IN, _LEAD_OUT = 240.0, 60.0
_DAY = 1440
# What is kept of each minute. Batch work fills idle time, so it is only among the requests.
REQUESTS, COUNTED, MET, TOKENS = range(4)
_COLUMNS = 4


@dataclass(frozen=True)
class Stretch:
    """Requests are replayed from `first` to `last`, and judged from `start` to `end`."""

    first: float
    start: float
    end: float
    last: float
    peak: float

    def shortened(self) -> "Stretch":
        times = self.first, self.start, self.end, self.last
        first, start, end, last = (self.peak + 0.8 * (time - self.peak) for time in times)
        return Stretch(first, start, end, last, self.peak)


class Minutes:
    def __init__(self) -> None:
        self.first, self.last = inf, -inf
        self._days: dict[int, array[int]] = {}

    def add(self, lines: Sequence[Line]) -> None:
        if not lines:
            return
        times = [line.timestamp for line in lines]
        self.first, self.last = min(self.first, min(times)), max(self.last, max(times))
        for line in lines:
            day, minute = divmod(int(line.timestamp) // 60, _DAY)
            counts, at = self._days.get(day) or self._new_day(day), minute * _COLUMNS
            counts[at + REQUESTS] += 1
            if not line.is_batch:
                counts[at + COUNTED] += line.outcome != "left"
                counts[at + MET] += line.outcome == "met"
                counts[at + TOKENS] += line.input_tokens - line.cached_tokens + line.output_tokens

    def days(self) -> Iterator[tuple[int, Floats]]:
        """Each day's first minute since 1970, and a row for each of its minutes."""
        return ((day * _DAY, self._rows(day)) for day in sorted(self._days))

    def busiest(self, most_requests: int) -> Stretch:
        """In which the most tokens were computed. It is shortened to about that many requests."""
        best, minute = -inf, 0
        for day in sorted(self._days):
            tokens = self._around(day)[_DAY : 2 * _DAY + BUSIEST_MINUTES - 1, TOKENS]
            sums = numpy.convolve(tokens, numpy.ones(BUSIEST_MINUTES), "valid")
            sums[tokens[:_DAY] <= 0] = -1
            if sums.max() > best:
                best, minute = sums.max(), day * _DAY + int(sums.argmax())
        day, at = divmod(minute, _DAY)
        rows, midnight = self._around(day), (day - 1) * _DAY * 60
        peak = minute + int(rows[_DAY + at :, TOKENS][:BUSIEST_MINUTES].argmax()) + 0.5
        start = max(60.0 * minute, self.first)
        end = max(min(60.0 * (minute + BUSIEST_MINUTES), self.last + 0.001), start)
        peak = min(max(60 * peak, start), end)
        stretch = Stretch(start - _LEAD_IN, start, end, end + _LEAD_OUT, peak)
        edges = midnight + 60.0 * numpy.arange(1, len(rows) + 1)
        so_far = numpy.cumsum(rows[:, REQUESTS])
        while numpy.ptp(numpy.interp([stretch.first, stretch.last], edges, so_far)) > most_requests:
            stretch = stretch.shortened()
        return stretch

    def _around(self, day: int) -> Floats:
        return numpy.concatenate([self._rows(each) for each in (day - 1, day, day + 1)])

    def _rows(self, day: int) -> Floats:
        counts = self._days.get(day) or [0] * (_DAY * _COLUMNS)
        return numpy.array(counts, numpy.float64).reshape(_DAY, _COLUMNS)

    def _new_day(self, day: int) -> "array[int]":
        if len(self._days) >= MOST_DAYS:
            raise UsageError(f"a report is of at most {MOST_DAYS:,} days; use --since")
        return self._days.setdefault(day, array("q", [0]) * (_DAY * _COLUMNS))

"""Finds the requests that have been read before, as from a file and its copy, in 8 bytes each."""

from collections.abc import Sequence
from itertools import compress

import numpy
from numpy.typing import NDArray

from gateway.errors import UsageError
from gateway.lab.log_report.lines import AnyLine

MOST_REQUESTS = 200_000_000
# Merging takes a copy, so the longest runs are left as they are.
_LONGEST_MERGED = 2_000_000


class Repeats:
    def __init__(self) -> None:
        # Sorted runs of hashes, the longest first.
        self._runs: list[NDArray[numpy.int64]] = []

    def new(self, lines: Sequence[AnyLine]) -> list[AnyLine]:
        """A client may use one id for many requests, so their times count too."""
        keys = [hash((line.request_id, line.timestamp, line.duration_ms)) for line in lines]
        hashes, places = numpy.unique(numpy.array(keys, numpy.int64), return_index=True)
        for run in self._runs:
            unknown = run.take(run.searchsorted(hashes), mode="clip") != hashes
            hashes, places = hashes[unknown], places[unknown]
        if len(hashes):
            self._remember(hashes)
        is_new = numpy.zeros(len(lines), bool)
        is_new[places] = True
        return list(compress(lines, is_new.tolist()))

    def _remember(self, hashes: NDArray[numpy.int64]) -> None:
        runs = self._runs
        while runs and len(runs[-1]) <= min(2 * len(hashes), _LONGEST_MERGED):
            hashes = numpy.concatenate((runs.pop(), hashes))
            hashes.sort(kind="stable")
        runs.append(hashes)
        if sum(map(len, runs)) > MOST_REQUESTS:
            raise UsageError(f"a report is of at most {MOST_REQUESTS:,} requests; use --since")

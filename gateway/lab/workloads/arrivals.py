"""Finds when a trace's requests arrived, and says what it had to assume."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from gateway.errors import UsageError
from gateway.lab.workloads.blocks import MOONCAKE_BLOCK
from gateway.lab.workloads.columns import find_columns, unit_in
from gateway.lab.workloads.numbers import Numbers
from gateway.lab.workloads.tables import Table, normalise
from gateway.lab.workloads.times import TICKS, BadTime, could_be_serial_dates, read_times, unix_unit

NO_COLUMN = "none"
# Columns that only formats in seconds have: Qwen-Bailian, BurstGPT, Vidur, and our own log.
_IN_SECONDS = {"parentchatid", "logtype", "arrivedat", "sloclass"}
# In milliseconds, a shorter mean step would be over 100 requests a second.
_LEAST_MOONCAKE_STEP = 10
_LONGEST_SPREAD = 5.0


@dataclass(frozen=True)
class Clock:
    """What the user has said of a trace's times."""

    column: str | None = None
    unit: str | None = None


class Arrivals:
    """Collects the rows' times, which can only be read together."""

    def __init__(self, table: Table, numbers: Numbers, clock: Clock) -> None:
        self._table, self._numbers, self._clock = table, numbers, clock
        self._named = normalise(clock.column or "")
        self._places: list[int] = []
        self._cells: list[Any] = []
        self._used: set[str] = set()

    def add(self, place: int, values: dict[str, Any], columns: Sequence[str]) -> None:
        """`columns` are those whose names say that they hold times."""
        column = self._named or next(iter(columns), "")
        cell = values.get(column)
        if column == "time" and "date" in values and str(cell)[1:3].count(":"):
            cell = f"{values['date']} {cell}"
            self._used.add("date")
        if column and column in values:
            self._used.add(column)
        self._places.append(place)
        self._cells.append(cell)

    def seconds(self, has_ids: bool, block: int | None) -> list[float]:
        """Since the first arrival. A trace with hash_ids shows its format by their `block`."""
        if not self._used:
            self._explain_no_times()
            return [0.0] * len(self._cells)
        self._table.require_one_of_each(self._used)
        try:
            times, are_dates = read_times(self._cells, self._numbers)
        except BadTime as error:
            hint = f" (in {self._name}; --time-column takes another, or {NO_COLUMN})"
            raise self._table.error(self._places[error.index], f"{error}{hint}") from None
        if are_dates and self._clock.unit:
            raise UsageError(f"argument --time-unit: {self._name} holds dates, which need none")
        first, ticks = min(times), TICKS["s" if are_dates else self._unit(times, has_ids, block)]
        seconds = [(time - first) / ticks for time in times]
        self._warn_of_other_columns()
        self._warn_if_coarse(seconds)
        return seconds

    @property
    def _name(self) -> str:
        return self._table.spelt(sorted(self._used))

    def _unit(self, times: list[float], has_ids: bool, block: int | None) -> str:
        named = {unit_in(column, self._table.spellings[column]) for column in self._used}
        if len(named) > 1:
            raise UsageError(f"{self._table.path}: {self._name} are in different units; keep one")
        if unit := self._clock.unit or named.pop() or unix_unit(times):
            return unit
        span = max(times) - min(times)
        if not span or _IN_SECONDS & self._table.spellings.keys():
            return "s"
        if could_be_serial_dates(times):
            raise self._ask(f"{times[0]} could be a spreadsheet's date or seconds", "days or s")
        if not has_ids:
            return self._assume("s", span)
        if block != MOONCAKE_BLOCK or span / (len(set(times)) - 1) < _LEAST_MOONCAKE_STEP:
            raise self._ask("traces with hash_ids come in seconds and in milliseconds", "s or ms")
        return "ms" if all(map(float.is_integer, times)) else self._assume("ms", span)

    def _ask(self, why: str, units: str) -> UsageError:
        return UsageError(
            f"{self._table.path}: the unit of {self._name} is not clear, since {why}; "
            f"give --time-unit {units}"
        )

    def _assume(self, unit: str, span: float) -> str:
        rate = (len(self._cells) - 1) / span * TICKS[unit]
        self._table.warn(
            f"took {self._name} to be in {unit}, which makes {rate:.3g} requests/s; "
            "--time-unit names its unit"
        )
        return unit

    def _explain_no_times(self) -> None:
        spellings = self._table.spellings
        if self._named not in ("", NO_COLUMN):
            raise UsageError(
                f"argument --time-column: {self._table.path} has no {self._clock.column!r:.60}, "
                f"only {self._table.spelt(spellings)}"
            )
        if self._clock.unit:
            raise UsageError(f"argument --time-unit: {self._table.path} has no column of times")
        columns = find_columns(spellings)
        counts = "", "hashids", "pdratio", columns.input, columns.output
        others = [name for name in spellings if name not in counts and "token" not in name]
        if others and not self._named:
            self._table.warn(
                "found no arrival times, so requests arrive at random; "
                f"if they are in {self._table.spelt(others, ' or ')}, give --time-column"
            )

    def _warn_of_other_columns(self) -> None:
        others = [n for n in find_columns(self._table.spellings).times if n not in self._used]
        if others and not self._named:
            self._table.warn(
                f"took the arrival times from {self._name}, not from "
                f"{self._table.spelt(others, ' or ')}; --time-column chooses"
            )

    def _warn_if_coarse(self, seconds: list[float]) -> None:
        """A spreadsheet saves a time as it shows it, which is often without its seconds."""
        steps = sorted(set(seconds))
        if len(steps) == 1 < len(seconds):
            self._table.warn(f"{self._name} never changes, so requests arrive at random")
        elif len(steps) < len(seconds) and all(b - a > 59 for a, b in pairwise(steps)):
            self._table.warn(
                f"{self._name} moves only by a minute or more, so requests arrive in bursts; "
                "--arrivals poisson spreads them"
            )


def spread(times: Sequence[float]) -> list[float]:
    """Mooncake's clock moves in steps of seconds; spreads each step's requests over it."""
    steps = [(time, len(list(step))) for time, step in groupby(times)]
    lengths = [min(b - a, _LONGEST_SPREAD) for (a, _), (b, _) in pairwise(steps)] or [0.0]
    return [
        time + length * index / count
        for (time, count), length in zip(steps, [*lengths, lengths[-1]], strict=False)
        for index in range(count)
    ]

"""Reads a trace's column of arrival times: dates, or numbers in some unit."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from math import isfinite
from typing import Any

from gateway.lab.workloads.numbers import Numbers

# How many of each make a second. Spreadsheets count dates in days.
TICKS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "days": 1 / 86_400}

_DATE = re.compile(
    r"(?P<day>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][a-z]{3,9}[- ]\d{4}|[a-z]{3,9} \d\d?,? \d{4})"
    r"(?:[\sT_,@]+(?P<hour>\d\d?)(?P<rest>[\d:.,]*)\s*(?P<half>[AP]M)?\s*(?P<zone>.*))?",
    re.IGNORECASE,
)
_ORDERS = (
    *("%Y-%m-%d", "%m-%d-%Y", "%d-%m-%Y", "%m-%d-%y", "%d-%m-%y", "%y-%m-%d"),
    *("%b-%d-%Y", "%B-%d-%Y", "%d-%b-%Y", "%d-%B-%Y"),
)
# A spreadsheet's numbers for the dates of 2009 to 2050.
_SERIAL_DATES = 40_000, 55_000


class BadTime(ValueError):
    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def read_times(cells: Sequence[Any], numbers: Numbers) -> tuple[list[float], bool]:
    """Their values, and whether they were dates, which become Unix seconds."""
    times, dates = list[float](), list[int]()
    orders: Sequence[str] = _ORDERS
    for index, cell in enumerate(cells):
        text = str(cell).strip()
        if date := _DATE.fullmatch(text):
            dates.append(index)
            # One order of day, month and year has to fit them all.
            orders = [order for order in orders if _day(date["day"], order)]
            if not orders:
                raise _not_a_time(index, cell)
        try:
            times.append(0.0 if date else numbers.time(cell))
        except ValueError as error:
            raise BadTime(index, str(error)) from None
        if not isfinite(times[-1]):
            raise _not_a_time(index, cell)
    if dates:
        _require_unix_seconds(times, cells, set(dates))
        for index, moment in zip(dates, _moments(cells, dates, orders), strict=True):
            times[index] = moment
    return times, bool(dates)


def unix_unit(times: Sequence[float]) -> str | None:
    """Unix times of 2001 to 2096 show their unit by their size."""
    first, last = min(times), max(times)
    return next((u for u in ("s", "ms", "us", "ns") if _is_unix(first, last, TICKS[u])), None)


def could_be_serial_dates(times: Sequence[float]) -> bool:
    first, last = min(times), max(times)
    return _SERIAL_DATES[0] <= first < last <= min(_SERIAL_DATES[1], first + 366)


def _is_unix(first: float, last: float, ticks: float) -> bool:
    return 1e9 <= first / ticks <= last / ticks < 4e9


def _require_unix_seconds(times: list[float], cells: Sequence[Any], dates: set[int]) -> None:
    for index, time in enumerate(times):
        if index not in dates and not _is_unix(time, time, 1):
            raise BadTime(index, f"{cells[index]!r:.40} is a number, but other times are dates")


def _moments(cells: Sequence[Any], dates: list[int], orders: Sequence[str]) -> list[float]:
    """Only the time between them matters, so 01/02/2024 is in doubt only beside another day."""
    moments, *others = ([_moment(cells, index, order) for index in dates] for order in orders)
    for other in others:
        for index, one, another in zip(dates, moments, other, strict=True):
            if abs((one - moments[0]) - (another - other[0])) > 1:
                raise BadTime(
                    index,
                    f"{cells[index]!r:.40} is ambiguous: its day or its month could come first; "
                    "write dates like 2024-01-31",
                )
    return moments


@lru_cache(maxsize=4096)
def _day(text: str, order: str) -> str | None:
    with suppress(ValueError):
        return datetime.strptime(re.sub(r"[/., ]+", "-", text), order).date().isoformat()
    return None


def _moment(cells: Sequence[Any], index: int, order: str) -> float:
    with suppress(ValueError, OverflowError):
        if date := _DATE.fullmatch(str(cells[index]).strip()):
            hour = int(date["hour"] or 0)
            if date["half"]:
                hour = hour % 12 + 12 * (date["half"].upper() == "PM")
            zone = re.sub(r"UTC|GMT|\s", "", (date["zone"] or "").upper())
            clock = f"{hour:02}{date['rest'] or ':00'}{zone}"
            moment = datetime.fromisoformat(f"{_day(date['day'], order)} {clock}")
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise _not_a_time(index, cells[index])


def _not_a_time(index: int, cell: Any) -> BadTime:
    if cell in (None, ""):
        return BadTime(index, "a time is missing")
    return BadTime(index, f"a time must be a number or like 2024-01-31 12:00:00, not {cell!r:.40}")

"""Recognises a request trace by its column names: Azure, Mooncake, BurstGPT, Vidur, or our log."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from math import inf, isfinite
from pathlib import Path
from typing import Any

from gateway.errors import UsageError
from gateway.lab.workloads.base import Request, Segment
from gateway.lab.workloads.numbers import Numbers
from gateway.lab.workloads.request_logs import Line, linked, read_prefix
from gateway.lab.workloads.tables import Table, normalise, read_text
from gateway.scheduling.types import Slo

MAX_TOKENS = 10_000_000
MOONCAKE_BLOCK = 512

_INPUT = (
    *("inputtokens", "prompttokens", "contexttokens", "inputlength", "requesttokens"),
    *("numprefilltokens", "inputtoks", "inputlen", "promptlength", "promptlen", "isl", "input"),
)
_OUTPUT = (
    *("outputtokens", "completiontokens", "generatedtokens", "outputlength", "responsetokens"),
    *("numdecodetokens", "outputtoks", "outputlen", "osl", "output"),
)
_TIME = ("timestamp", "arrivaltime", "arrivedat", "time")
_WHOLE = re.compile(r"[0-9]{1,40}(\.0)?")


def read_trace(path: Path, text: str | None = None) -> list[Request]:
    """The trace's requests by arrival. Rows with no tokens are failed requests, and left out."""
    lines: list[Line] = []
    in_steps, table = False, Table(path, read_text(path) if text is None else text, _is_header)
    numbers = Numbers(
        lambda: _cells(table, _INPUT, _OUTPUT), lambda: _cells(table, _TIME), table.separator
    )
    for number, values in table:
        if "action" in values and "version" in values:
            continue  # An admin's, in our own log.
        try:
            line = _line(values, numbers)
        except ValueError as error:
            raise table.error(number, error) from None
        in_steps |= "hashids" in values
        if line.request.prompt and line.request.output:
            lines.append(line)
    table.warn_of_torn_lines()
    if not lines:
        raise UsageError(f"{path} has no request with both input and output tokens")
    requests = linked(sorted(lines, key=lambda line: line.request.at))
    requests = _spread(requests) if in_steps else requests
    first, ticks = requests[0].at, _ticks_per_second(requests[0].at, requests[-1].at)
    return [replace(r, at=(r.at - first) / ticks) for r in requests]


def starts_with_a_request(text: str) -> bool:
    """Whether the first object in that JSON has counts of tokens."""
    try:
        values, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return False
    return _is_header([normalise(key) for key in values])


def _column(names: Iterable[str], aliases: tuple[str, ...]) -> str | None:
    return next((alias for alias in aliases if alias in names), None)


def _cells(table: Table, *columns: tuple[str, ...]) -> Iterator[str]:
    for _, values in table:
        cells = (values.get(_column(values, aliases) or "") for aliases in columns)
        yield from (cell.strip() for cell in cells if isinstance(cell, str))


def _is_header(names: list[str]) -> bool:
    return bool(_column(names, _INPUT) and _column(names, _OUTPUT))


def _line(values: dict[str, Any], numbers: Numbers) -> Line:
    line = Line(_request(values, numbers))
    if "sloclass" in values and (values.get("session") or values.get("prefix")):
        took = _seconds(values.get("durationms") or 0, numbers) / 1000
        line.request = replace(line.request, took=max(took, 0.0))
        line.session = str(values.get("session") or "")
        line.prefix = read_prefix(values.get("prefix") or [])
        if str(values.get("cachedisreported")).lower() == "true":
            line.cached = _count(values.get("cachedtokens"), "cached", numbers)
    return line


def _request(values: dict[str, Any], numbers: Numbers) -> Request:
    prompt = _count(values.get(_column(values, _INPUT) or ""), "input", numbers)
    output = _count(values.get(_column(values, _OUTPUT) or ""), "output", numbers)
    column = _column(values, _TIME)
    at = _seconds(values[column], numbers) if column else 0.0
    if "hashids" in values:
        return Request(prompt, output, at / 1000, segments=_segments(values["hashids"], prompt))
    if "sloclass" in values:
        if values.get("version", 1) not in (1, "1"):
            raise ValueError(f"request log version {values['version']!r} needs a newer gateway")
        ttft, tpot = (
            _seconds(values.get(k) or 0, numbers) / 1000 or inf for k in ("ttftsloms", "tpotsloms")
        )
        slo = Slo(str(values["sloclass"]), ttft, tpot, chosen=True)
        return Request(prompt, output, at, slo=slo, tenant=str(values.get("tenant") or ""))
    return Request(prompt, output, at)


def _count(value: Any, what: str, numbers: Numbers) -> int:
    if value is None or value == "":
        raise ValueError(f"the number of {what} tokens is missing")
    number = numbers.count(value)
    if not 0 <= number <= MAX_TOKENS or not number.is_integer():
        raise ValueError(
            f"{what} tokens must be a whole number from 0 to {MAX_TOKENS:,}, not {value!r:.40}"
        )
    return int(number)


def _seconds(value: Any, numbers: Numbers) -> float:
    text = str(value).strip()
    if re.match(r"\d{4}[-/.]\d\d[-/.]\d\d", text):
        with suppress(ValueError, OverflowError):
            date, time = re.sub(r"[/.]", "-", text[:10]), text[10:].removesuffix(" UTC")
            moment = datetime.fromisoformat(date + time)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    elif isfinite(seconds := numbers.time(value)):
        return seconds
    raise ValueError(f"a time must be plain seconds or like 2024-01-31 12:00:00, not {value!r:.40}")


def _ticks_per_second(first: float, last: float) -> float:
    """Unix times of 2001 to 2096 show by their size if they are in ms, µs or ns."""
    return next((n for n in (1e3, 1e6, 1e9) if 1e9 <= first / n <= last / n < 4e9), 1.0)


def _segments(hash_ids: Any, prompt: int) -> tuple[Segment, ...]:
    if not isinstance(hash_ids, list) or not all(_WHOLE.fullmatch(str(i)) for i in hash_ids):
        raise ValueError("hash_ids must be a list of whole numbers")
    names = [int(str(i).removesuffix(".0")) for i in hash_ids]
    starts = range(0, prompt, MOONCAKE_BLOCK)
    pairs = zip(names, starts, strict=False)
    return tuple((name, min(MOONCAKE_BLOCK, prompt - start)) for name, start in pairs)


def _spread(requests: list[Request]) -> list[Request]:
    """Mooncake's clock moves in steps of seconds; spreads each step's requests over it."""
    steps = [list(step) for _, step in groupby(requests, key=lambda r: r.at)]
    spread, length = [], 0.0
    for index, step in enumerate(steps):
        if index + 1 < len(steps):
            length = min(steps[index + 1][0].at - step[0].at, 5.0)
        spread += [replace(r, at=r.at + length * i / len(step)) for i, r in enumerate(step)]
    return spread

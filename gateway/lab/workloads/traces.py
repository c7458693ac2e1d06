"""Reads a trace of requests, whose format its column names show."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf, isfinite
from pathlib import Path
from typing import Any

from gateway.errors import UsageError
from gateway.lab.workloads.arrivals import Arrivals, Clock, spread
from gateway.lab.workloads.base import Request
from gateway.lab.workloads.blocks import MOONCAKE_BLOCK, block_size, read_ids, segments_of
from gateway.lab.workloads.columns import (
    CACHED,
    REQUESTS_IN_A_ROW,
    Columns,
    find_columns,
    is_header,
)
from gateway.lab.workloads.numbers import Numbers
from gateway.lab.workloads.request_logs import Line, linked, logged_slo, of_its_kind, read_prefix
from gateway.lab.workloads.tables import Table, normalise, read_text

MAX_TOKENS = 10_000_000
_EMPTY = (None, "")

_find_columns = lru_cache(maxsize=64)(find_columns)


@dataclass(slots=True)
class _Row:
    line: Line
    ids: Sequence[int]
    cached: int


def read_trace(path: Path, text: str | None = None, clock: Clock | None = None) -> list[Request]:
    """The trace's requests by arrival. What is left out or assumed is logged."""
    table = Table(path, read_text(path) if text is None else text, is_header)
    clock = clock or Clock()
    numbers = Numbers(lambda: _counts(table), lambda: _times(table, clock), table.separator)
    arrivals = Arrivals(table, numbers, clock)
    rows = _rows(table, numbers, arrivals)
    _add_cached_tokens(table, rows)
    has_ids = "hashids" in table.spellings
    block = _add_shared_prefixes(table, rows) if has_ids else None
    lines = [row.line for row in rows]
    for line, at in zip(lines, arrivals.seconds(has_ids, block), strict=True):
        line.request = replace(line.request, at=at)
    requests = linked(sorted(lines, key=lambda line: line.request.at))
    if block == MOONCAKE_BLOCK:
        times = spread([request.at for request in requests])
        requests = [replace(request, at=at) for request, at in zip(requests, times, strict=True)]
    table.warn_of_rows_left_out()
    return requests


def starts_with_a_request(text: str) -> bool:
    """Whether the first object in that JSON has counts of tokens."""
    try:
        values, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return False
    return is_header([normalise(key) for key in values])


def _counts(table: Table) -> Iterator[str]:
    for _, values in table:
        columns = _find_columns(tuple(values))
        cells = values.get(columns.input), values.get(columns.output)
        yield from (cell.strip() for cell in cells if isinstance(cell, str))


def _times(table: Table, clock: Clock) -> Iterator[str]:
    for _, values in table:
        names = [normalise(clock.column)] if clock.column else _find_columns(tuple(values)).times
        if names and isinstance(cell := values.get(names[0]), str):
            yield cell.strip()


def _rows(table: Table, numbers: Numbers, arrivals: Arrivals) -> list[_Row]:
    rows, used = [], set()
    for place, values in table:
        if "action" in values and "version" in values and not values.get("sloclass"):
            continue  # An admin's, in our own log.
        columns = _find_columns(tuple(values))
        used |= {columns.input, columns.output}
        try:
            row = _row(values, columns, numbers)
        except ValueError as error:
            raise table.error(place, error) from None
        if not (row and row.line.request.prompt + row.cached):
            table.leave_out(place, "with no input tokens")
        elif not row.line.request.output:
            table.leave_out(place, "with no output tokens")
        else:
            rows.append(row)
            arrivals.add(place, values, columns.times)
    table.require_one_of_each(used)
    if not rows:
        raise UsageError(f"{table.path} has no request with both input and output tokens")
    return rows


def _row(values: dict[str, Any], columns: Columns, numbers: Numbers) -> _Row | None:
    """None for a failed request, whose counts are both empty."""
    if not (columns.input and columns.output):
        what = "output" if columns.input else "input"
        raise ValueError(f"the number of {what} tokens is missing: it has no {what}_tokens")
    if values[columns.input] in _EMPTY and values[columns.output] in _EMPTY:
        return None
    for name in REQUESTS_IN_A_ROW:
        if name in values and numbers.count(values[name]) > 1:
            raise ValueError("it is the sum of several requests, but a trace has a row for each")
    prompt = _count(values[columns.input], "input", numbers)
    request = Request(prompt, _count(values[columns.output], "output", numbers))
    line = _logged(request, values, numbers) if "sloclass" in values else Line(request)
    ids = () if values.get("hashids") in _EMPTY else read_ids(values["hashids"])
    parts = [values[name] for name in CACHED if values.get(name) and columns.input == "inputtokens"]
    return _Row(line, ids, sum([_count(part, "cached", numbers) for part in parts]))


def _logged(request: Request, values: dict[str, Any], numbers: Numbers) -> Line:
    """A line of the gateway's own request log."""
    if values.get("version", 1) not in (1, "1"):
        raise ValueError(f"request log version {values['version']!r} needs a newer gateway")
    ttft, tpot = (_seconds(values.get(key), numbers) or inf for key in ("ttftsloms", "tpotsloms"))
    slo = logged_slo(str(values["sloclass"]), ttft, tpot)
    line = Line(
        replace(of_its_kind(request, values), slo=slo, tenant=str(values.get("tenant") or ""))
    )
    if values.get("session") or values.get("prefix"):
        took = _seconds(values.get("durationms"), numbers)
        line.request = replace(line.request, took=max(took, 0.0))
        line.session = str(values.get("session") or "")
        line.prefix = read_prefix(values.get("prefix") or [])
        if str(values.get("cachedisreported")).lower() == "true":
            line.cached = _count(values.get("cachedtokens"), "cached", numbers)
    return line


def _count(value: Any, what: str, numbers: Numbers) -> int:
    if value in _EMPTY:
        raise ValueError(f"the number of {what} tokens is missing")
    number = numbers.count(value)
    if not 0 <= number <= MAX_TOKENS or not number.is_integer():
        raise ValueError(
            f"{what} tokens must be a whole number from 0 to {MAX_TOKENS:,}, not {value!r:.40}"
        )
    return int(number)


def _seconds(milliseconds: Any, numbers: Numbers) -> float:
    if not isfinite(number := numbers.time(milliseconds or 0)):
        raise ValueError(f"a time in milliseconds must be a number, not {milliseconds!r:.40}")
    return number / 1000


def _add_cached_tokens(table: Table, rows: list[_Row]) -> None:
    """An input that is ever less than its cached part cannot include that part."""
    if any(row.cached > row.line.request.prompt for row in rows):
        for row in rows:
            prompt = row.line.request.prompt + row.cached
            row.line.request = replace(row.line.request, prompt=prompt)
    elif any(row.cached for row in rows):
        table.warn("took the input tokens to include those read from the cache or written to it")


def _add_shared_prefixes(table: Table, rows: list[_Row]) -> int | None:
    """Returns the size of a block."""
    prompts = [(row.line.request.prompt, row.ids) for row in rows]
    if not (block := block_size(prompts)):
        mean = sum([tokens for tokens, ids in prompts if ids]) / sum([len(i) for _, i in prompts])
        table.warn(
            f"its hash_ids stand for blocks of uneven size, {mean:.0f} tokens on average, "
            "so the lengths of shared prefixes are estimates"
        )
    for row, segments in zip(rows, segments_of(prompts, block), strict=True):
        row.line.request = replace(row.line.request, segments=segments)
    return block

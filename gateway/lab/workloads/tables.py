"""Reads a file of records, CSV or JSON, however it was saved."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gateway.config.reading import decode
from gateway.errors import UsageError

MAX_BYTES = 512 * 2**20
_SEPARATORS = ",;\t| "
_TITLE_LINES = 20
_MOST_NAMED = 12
_NOT_TEXT = {
    b"PK\x03\x04": "is a workbook or a zip file; save or unpack it as CSV",
    b"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV",
    b"PAR1": "is a Parquet file; convert it to CSV or JSON",
    b"version https://git-lfs": "is only a pointer to a file in Git LFS; run git lfs pull",
}

# A spreadsheet's cell that failed, in any language: #DIV/0!, #NAME?, #WERT! or #N/A.
_FAILED_CELL = re.compile(r"#[^\sa-z#]+[!?]|#N/?[A-Z]")
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_TOTALS = ("total", "totals", "grand total", "sum")
_TORN = "that were written only in part"
_OUR_LOG = '{"version":1,"timestamp":'

# A line's or an item's number, and its values by normalised column name.
Record = tuple[int, dict[str, Any]]

log = logging.getLogger(__name__)
# An export may have a column with each whole prompt.
csv.field_size_limit(MAX_BYTES)


class Table:
    """It can be gone through more than once."""

    def __init__(self, path: Path, text: str, is_header: Callable[[list[str]], bool]) -> None:
        self.path = path
        self._items = _json_items(path, text) if _ARRAY.match(text) else None
        self._lines = [] if self._items is not None else io.StringIO(text).readlines()
        # Each column that has been seen, by its normalised name.
        self.spellings: dict[str, str] = {}
        self._left_out: dict[str, set[int]] = {}
        self._given_twice: set[str] = set()
        head = [line for _, line in _first_lines(self._lines)]
        is_json = self._items is not None or any(line.lstrip().startswith("{") for line in head)
        self._header = None if is_json else _find_header(path, self._lines, is_header)
        self.separator = self._header[1] if self._header else None

    def __iter__(self) -> Iterator[Record]:
        if self._header:
            return self._csv_records(*self._header)
        objects = self._json_lines() if self._items is None else enumerate(self._items, 1)
        return (self._record(number, values) for number, values in objects)

    def error(self, number: int, problem: object) -> UsageError:
        return UsageError(f"{self.path}, {self._place(number)}: {problem}")

    def warn(self, message: str) -> None:
        log.warning("%s: %s", self.path, message)

    def leave_out(self, number: int, why: str) -> None:
        self._left_out.setdefault(why, set()).add(number)

    def warn_of_rows_left_out(self) -> None:
        for why, numbers in self._left_out.items():
            self.warn(f"left out rows {why}: {len(numbers):,}, from {self._place(min(numbers))} on")

    def spelt(self, names: Iterable[str], between: str = ", ") -> str:
        shown = [f"{self.spellings[name]!r:.40}" for name in names]
        return between.join(shown[:_MOST_NAMED] + ["others"] * (len(shown) > _MOST_NAMED))

    def require_one_of_each(self, names: set[str]) -> None:
        if twice := sorted(names & self._given_twice):
            raise UsageError(f"{self.path} has two columns named {self.spelt(twice)}; remove one")

    def _place(self, number: int) -> str:
        return f"{'line' if self._items is None else 'item'} {number}"

    def _record(self, number: int, values: Any) -> Record:
        if not isinstance(values, dict):
            raise self.error(number, "not a JSON object")
        record = {normalise(key): value for key, value in values.items()}
        if not record.keys() <= self.spellings.keys():
            self.spellings |= {normalise(key): key for key in values}
        return number, record

    def _json_lines(self) -> Iterator[tuple[int, Any]]:
        started = False
        for number, line in enumerate(self._lines, 1):
            line = line.strip().lstrip("\ufeff")
            is_title = not started and not line.startswith("{") and not _ARRAY.match(line)
            if not line or line.startswith("#") or is_title:
                if line.endswith("}") and '":' in line:
                    self.leave_out(number, "that start with #" if line[0] == "#" else _TORN)
                continue
            started = True
            try:
                yield number, msgspec.json.decode(line, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                # A full disk can tear a line of the request log, which the gateway has counted.
                if line == "{" or not _OUR_LOG.startswith(line[: len(_OUR_LOG)]):
                    forms = "write one object on each line, or one array of objects"
                    raise self.error(number, f"not a JSON object ({error}); {forms}") from None
                self.leave_out(number, _TORN)

    def _csv_records(self, start: int, separator: str, header: list[str]) -> Iterator[Record]:
        names = [normalise(cell) for cell in header]
        self.spellings = dict(zip(names, header, strict=True))
        repeats = len(self.spellings) < len(names)
        for number, cells in self._csv_rows(start, separator):
            if cells[0].startswith("#") and _is_comment(cells, len(names)):
                if len(cells) == len(names):
                    self.leave_out(number, "that start with #")
            elif cells[0].lower().rstrip(":") in _TOTALS:
                self.leave_out(number, "of totals")
            elif any(cells[len(names) :]):
                raise self.error(number, f"{len(cells)} values, {len(names)} columns")
            # Files joined end to end repeat their header.
            elif normalise(cells[0][:100]) != names[0] or list(map(normalise, cells)) != names:
                values = dict(zip(names, cells, strict=False))
                if repeats:
                    pairs = zip(names, cells, strict=False)
                    self._given_twice |= {name for name, cell in pairs if values[name] != cell}
                yield number, values

    def _csv_rows(self, start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
        """Those that are not empty, each with the number of its first line."""
        reader = csv.reader(self._lines[start:], delimiter=separator, skipinitialspace=True)
        first = start
        try:
            for row in reader:
                end = start + reader.line_num
                if end - first > 1:
                    # A stray quote would make one cell of the rows that follow it.
                    next(csv.reader(self._lines[first:end], reader.dialect, strict=True))
                if any(cells := [cell.strip() for cell in row]):
                    yield first + 1, cells
                first = end
        except csv.Error as error:
            raise self.error(first + 1, f"a quote is not closed ({error})") from None


@lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    """A name with no Latin letter or digit stays as it is."""
    return re.sub(r"[^a-z0-9]", "", re.sub("[\u00b5\u03bc]", "u", name.lower())) or name.strip()


def _is_comment(cells: list[str], columns: int) -> bool:
    # A date that does not fit its cell is saved as ####.
    overflowed = not cells[0].strip("#") and len(cells) == columns and cells[-1][:1].isdigit()
    return not (_FAILED_CELL.fullmatch(cells[0]) or (overflowed and len(cells[0]) > 2))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = _read_at_most(file)
        if data.startswith(b"\x1f\x8b"):
            data = _read_at_most(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; use a part of it")
    for start, problem in _NOT_TEXT.items():
        if data.startswith(start):
            raise UsageError(f"{path} {problem}")
    # Only ASCII matters in a trace, so text in another code page does no harm.
    return decode(data).rstrip("\x1a")


def _read_at_most(file: io.BufferedIOBase) -> bytes:
    """In pieces, because asking for the limit at once would reserve that much memory."""
    pieces = iter(lambda: file.read(2**20), b"")
    return b"".join(islice(pieces, (MAX_BYTES >> 20) + 1))


def _json_items(path: Path, text: str) -> list[Any]:
    try:
        return list(json.loads(text))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: not a JSON array ({error.msg})") from None
    except (RecursionError, ValueError):
        raise UsageError(f"{path} is nested too deeply, or has too long a number") from None


def _first_lines(lines: list[str]) -> list[tuple[int, str]]:
    filled = [(i, line) for i, line in enumerate(lines[: 10 * _TITLE_LINES]) if line.strip()]
    return filled[:_TITLE_LINES]


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """The index of the first data line, the separator and the column names."""
    headless, filled = None, _first_lines(lines)
    if not any(map(str.strip, lines)):
        raise UsageError(f"{path} is empty")
    for index, line in filled:
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            names = [normalise(cell) for cell in cells]
            if is_header(names):
                return index + 1, separator, [cell.strip() for cell in cells]
            if index == filled[0][0] and len(cells) == 2 and all(n.isdigit() for n in names):
                headless = headless or (index, separator, ["input", "output"])
    if headless:
        return headless
    raise UsageError(
        f"{path}: found no columns of token counts; name them input_tokens and output_tokens"
    )

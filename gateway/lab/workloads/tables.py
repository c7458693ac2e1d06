"""Reads a file of records, CSV or JSON, however it was saved."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gateway.errors import UsageError

MAX_BYTES = 512 * 2**20
_SEPARATORS = ",;\t| "
_TITLE_LINES = 20

# A spreadsheet's cell that failed, in any language: #DIV/0!, #NAME?, #WERT! or #N/A.
_FAILED_CELL = re.compile(r"#[^\sa-z#]+[!?]|#N/?[A-Z]")
_ARRAY = re.compile(r"\s*\[\s*[{\]]")
_OUR_LOG = '{"version":1,"timestamp":'

# A line's or an item's number, and its values by normalised column name.
Record = tuple[int, dict[str, Any]]

log = logging.getLogger(__name__)


class Table:
    """It can be gone through more than once."""

    def __init__(self, path: Path, text: str, is_header: Callable[[list[str]], bool]) -> None:
        self._path = path
        self._items = _json_items(path, text) if _ARRAY.match(text) else None
        self._lines = [] if self._items is not None else io.StringIO(text, newline=None).readlines()
        self._torn: set[int] = set()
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
        unit = "line" if self._items is None else "item"
        return UsageError(f"{self._path}, {unit} {number}: {problem}")

    def warn_of_torn_lines(self) -> None:
        if torn := self._torn:
            message = "%s: left out lines that were written only in part: %d, from line %d on"
            log.warning(message, self._path, len(torn), min(torn))

    def _record(self, number: int, values: Any) -> Record:
        if not isinstance(values, dict):
            raise self.error(number, "not a JSON object")
        return number, {normalise(key): value for key, value in values.items()}

    def _json_lines(self) -> Iterator[tuple[int, Any]]:
        started = False
        for number, line in enumerate(self._lines, 1):
            line = line.strip().lstrip("\ufeff")
            is_title = not started and not line.startswith("{") and not _ARRAY.match(line)
            if not line or line.startswith("#") or is_title:
                continue
            started = True
            try:
                yield number, msgspec.json.decode(line, type=dict[str, Any])
            except (msgspec.DecodeError, RecursionError) as error:
                # A full disk can tear a line of the request log, which the gateway has counted.
                if line == "{" or not _OUR_LOG.startswith(line[: len(_OUR_LOG)]):
                    forms = "write one object on each line, or one array of objects"
                    raise self.error(number, f"not a JSON object ({error}); {forms}") from None
                self._torn.add(number)

    def _csv_records(self, start: int, separator: str, names: list[str]) -> Iterator[Record]:
        reader = csv.reader(self._lines[start:], delimiter=separator, skipinitialspace=True)
        try:
            for row in reader:
                number, cells = start + reader.line_num, [cell.strip() for cell in row]
                if not any(cells) or (cells[0].startswith("#") and _is_comment(cells, len(names))):
                    continue
                if any(cells[len(names) :]):
                    raise self.error(number, f"{len(cells)} values, {len(names)} columns")
                # Files joined end to end repeat their header.
                if cells[-1][:1].isdigit() or [normalise(cell) for cell in cells] != names:
                    yield number, dict(zip(names, cells, strict=False))
        except csv.Error as error:
            raise self.error(start + reader.line_num, error) from None


def normalise(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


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
    # Only ASCII matters in a trace, so text in another code page does no harm.
    return data.decode(json.detect_encoding(data), errors="replace").rstrip("\x1a")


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
    for index, line in filled:
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            names = [normalise(cell) for cell in cells]
            if is_header(names):
                return index + 1, separator, names
            if index == filled[0][0] and len(cells) == 2 and all(n.isdigit() for n in names):
                headless = headless or (index, separator, ["input", "output"])
    if headless:
        return headless
    raise UsageError(
        f"{path}: found no columns of token counts; name them input_tokens and output_tokens"
    )

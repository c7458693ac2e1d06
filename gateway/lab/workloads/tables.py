"""Reads a file of records, CSV or JSON lines, however it was saved."""

import codecs
import csv
import gzip
import io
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

# A line number, and the values on that line by normalised column name.
Record = tuple[int, dict[str, Any]]


def normalise(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def read_records(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Record]:
    lines = io.StringIO(_read_text(path), newline=None).readlines()
    head = [line.lstrip() for line in lines[: 10 * _TITLE_LINES] if line.strip()][:_TITLE_LINES]
    if any(line.startswith("{") for line in head):
        return _json_records(path, lines)
    return _csv_records(path, lines, is_header)


def _read_text(path: Path) -> str:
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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Only ASCII matters in a trace, so text in another code page does no harm.
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace").rstrip("\x1a")


def _read_at_most(file: io.BufferedIOBase) -> bytes:
    """In pieces, because asking for the limit at once would reserve that much memory."""
    pieces = iter(lambda: file.read(2**20), b"")
    return b"".join(islice(pieces, (MAX_BYTES >> 20) + 1))


def _json_records(path: Path, lines: list[str]) -> Iterator[Record]:
    started = False
    for number, line in enumerate(lines, 1):
        line = line.strip().lstrip("\ufeff")
        if not line or line.startswith("#") or not (started or line.startswith("{")):
            continue
        started = True
        try:
            values = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: not a JSON object ({error})") from None
        yield number, {normalise(key): value for key, value in values.items()}


def _csv_records(
    path: Path, lines: list[str], is_header: Callable[[list[str]], bool]
) -> Iterator[Record]:
    start, separator, names = _find_header(path, lines, is_header)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            number, cells = start + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#"):
                continue
            if any(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {number}: {len(cells)} values, {len(names)} columns"
                )
            # Files joined end to end repeat their header.
            if cells[-1][:1].isdigit() or [normalise(cell) for cell in cells] != names:
                yield number, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path}, line {start + reader.line_num}: {error}") from None


def _find_header(
    path: Path, lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """The index of the first data line, the separator and the column names."""
    headless = None
    filled = [(i, line) for i, line in enumerate(lines[: 10 * _TITLE_LINES]) if line.strip()]
    for index, line in filled[:_TITLE_LINES]:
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

"""Reads log files of any size in blocks, once for the totals and again for one stretch."""

import codecs
import gzip
import io
import json
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

from gateway.errors import UsageError
from gateway.lab.log_report.lines import FOREIGN, FullLine, Line, Parser
from gateway.lab.log_report.repeats import Repeats

REPEATED, OUTSIDE = "repeated", "outside_period"
_BLOCK = 2**20
_OTHER_PACKINGS = {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"PK\x03\x04": "zip",
}

# It is told what is being done, and the share of that which is done.
Progress = Callable[[str, float], None]


@dataclass
class LogFile:
    path: Path
    raw: io.BufferedIOBase
    size: int
    # By the number of each block that has requests: the first arrival in it, and the last end.
    spans: dict[int, tuple[float, float]] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    # Why it could not be read to its end.
    problem: str | None = None

    def blocks(self) -> Iterator[str]:
        """Whole lines. A line of more than a block is cut, and so left out."""
        pieces, size, skipping = list[str](), 0, False
        for piece in self._text():
            if skipping:
                _, newline, piece = piece.partition("\n")
                skipping = not newline
            pieces.append(piece)
            if (size := size + len(piece)) >= _BLOCK:
                block, newline, rest = "".join(pieces).rpartition("\n")
                if not newline:
                    block, rest, skipping = rest[:100], "", True
                yield block
                pieces, size = [rest], len(rest)
        yield "".join(pieces)

    def _text(self) -> Iterator[str]:
        self.raw.seek(0)
        is_packed = self.raw.read(2) == b"\x1f\x8b"
        self.raw.seek(0)
        file = gzip.GzipFile(fileobj=self.raw, mode="rb") if is_packed else self.raw
        try:
            data = file.read(4)
            # After a crash a file may begin with zeros, which would look like UTF-32.
            encoding = json.detect_encoding(data) if any(data) else "utf-8"
            characters = codecs.getincrementaldecoder(encoding)("replace")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
            while data:
                yield decoder.decode(data)
                data = file.read1(_BLOCK // 8)
        except (OSError, EOFError, zlib.error) as error:
            self.problem = str(error)


class LogFiles:
    """They stay open, so that a rotation between the two readings changes nothing."""

    def __init__(self, paths: Sequence[Path], progress: Progress) -> None:
        self.files: list[LogFile] = []
        self.named_again = 0
        # The first line that was not understood, and why.
        self.first_fault: str | None = None
        self._progress, known = progress, set()
        with ExitStack() as opened:
            for path in paths:
                try:
                    stat = path.stat()
                    if (stat.st_dev, stat.st_ino) in known:
                        self.named_again += 1
                    else:
                        known.add((stat.st_dev, stat.st_ino))
                        self.files.append(_open(path, opened))
                except OSError as error:
                    hint = "; name the files in it" * isinstance(error, IsADirectoryError)
                    raise UsageError(f"cannot read {path}: {error.strerror}{hint}") from None
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def read(self, since: float, until: float) -> Iterator[list[Line]]:
        """Each request that arrived in the period, once."""
        parser, repeats = Parser(Line), Repeats()
        done, total = 0, sum([file.size for file in self.files])
        for file in self.files:
            line_number = 1
            for number, block in enumerate(file.blocks()):
                lines, left_out = parser.parse(texts := block.split("\n"))
                if left_out[FOREIGN] and not self.first_fault:
                    place, why = parser.first_fault(texts)
                    self.first_fault = f"{file.path}, line {line_number + place}: {why}"
                line_number += len(texts)
                if lines:
                    first = min([line.timestamp for line in lines])
                    file.spans[number] = first, max([line.ended for line in lines])
                within = [line for line in lines if since <= line.timestamp < until]
                new = repeats.new(within)
                file.left_out += left_out
                file.left_out += {
                    OUTSIDE: len(lines) - len(within),
                    REPEATED: len(within) - len(new),
                }
                yield new
                self._progress("reading", (done + file.raw.tell()) / max(total, 1))
            done += file.size

    def running_in(self, start: float, end: float) -> Iterator[FullLine]:
        """The requests that were under way at some time between those. Call `read` first."""
        parser, repeats = Parser(FullLine), Repeats()
        for index, file in enumerate(self.files):
            wanted = {n for n, (first, last) in file.spans.items() if first < end and last >= start}
            count = max(wanted, default=-1) + 1
            for number, block in enumerate(islice(file.blocks(), count)):
                if number in wanted:
                    lines, _ = parser.parse(block.split("\n"))
                    yield from repeats.new(
                        [x for x in lines if x.timestamp < end and x.ended >= start]
                    )
                done = (index + number / count) / len(self.files)
                self._progress("reading the busiest stretch", done)

    def without_requests(self) -> list[LogFile]:
        """Those that seem to be something else than request logs."""
        return [file for file in self.files if not file.spans and file.left_out[FOREIGN]]


def _open(path: Path, opened: ExitStack) -> LogFile:
    raw: io.BufferedIOBase = opened.enter_context(path.open("rb"))
    if path.is_char_device():
        raise UsageError(f"{path} is a device, not a request log")
    if not raw.seekable():
        pipe, raw = raw, opened.enter_context(TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, raw)
    size = raw.seek(0, os.SEEK_END)
    raw.seek(0)
    head = raw.read(8)
    for start, packing in _OTHER_PACKINGS.items():
        if head.startswith(start):
            raise UsageError(f"{path} is packed with {packing}; unpack it, or pack it with gzip")
    return LogFile(path, raw, size)

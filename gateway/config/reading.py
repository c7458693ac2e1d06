"""Reads the files that settings come from, and notes which they were, for reloading."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from stat import S_ISREG

from gateway.errors import UsageError

MAX_FILE_BYTES = 2**20

Stamp = tuple[int, int, int] | None
Stamps = dict[Path, Stamp]

_noted: ContextVar[Stamps | None] = ContextVar("noted", default=None)


def read_text(path: Path, most: int = MAX_FILE_BYTES) -> str:
    note(path)
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"cannot read {path!s:.300}: {reason}") from None
    if len(data) > most:
        limit = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
        raise UsageError(f"{path} is over the limit of {limit}")
    return decode(data)


def decode(data: bytes) -> str:
    """Every kind of line end becomes a line feed."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


@contextmanager
def noting_files(stamps: Stamps) -> Iterator[None]:
    """Each file is stamped before it is read, so that no change can slip in between."""
    token = _noted.set(stamps)
    try:
        yield
    finally:
        _noted.reset(token)


def note(path: Path) -> None:
    if (stamps := _noted.get()) is not None:
        stamps.setdefault(path, stamp(path))


def stamp(path: Path) -> Stamp:
    """Kubernetes swaps a symbolic link, which shows as another inode. A pipe has no stamp."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return (stat.st_ino, stat.st_mtime_ns, stat.st_size) if S_ISREG(stat.st_mode) else None

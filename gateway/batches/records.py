"""What the store holds, and where. A new field needs a default; any other change, a new `ROOT`."""

import re
from hashlib import sha256
from secrets import token_hex
from time import time
from typing import Literal, Self

from msgspec import Struct, field

Ending = Literal["completed", "failed", "expired", "cancelled"]
Kind = Literal["output", "error"]
KINDS: tuple[Kind, Kind] = ("output", "error")

# Only an id of one of these shapes ever becomes part of a path.
FILE_ID = re.compile(r"file-[0-9a-f]{32}(-output|-error)?")
BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")


def now() -> float:
    return time()


def new_id(prefix: str) -> str:
    """Ids sort by their age."""
    return f"{prefix}{int(now() * 1e6):014x}{token_hex(9)}"


def place(tenant: str, *parts: str) -> str:
    """By a hash, since some file systems take `Team` and `team` for one name."""
    return "/".join(("tenants", sha256(tenant.encode()).hexdigest()[:32], *parts))


class File(Struct, frozen=True):
    id: str
    tenant: str
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int
    created_at: int
    expires_at: int
    # Its content is so many parts from each of these turns. An upload is turn 0.
    parts: dict[int, int]


def part_path(tenant: str, file_id: str, turn: int, number: int) -> str:
    return place(tenant, "data", file_id, f"{turn}-{number}")


class Batch(Struct, frozen=True):
    """What its client asked for."""

    id: str
    tenant: str
    # As the request log shows it: its name, or the start of its hash.
    key: str | None
    endpoint: str
    input: File
    completion_window: str
    created_at: int
    expires_at: int
    keep_results: int
    metadata: dict[str, str] | None = None

    def file_id(self, kind: Kind) -> str:
        return f"file-{self.id.removeprefix('batch_')}-{kind}"

    def uses(self, file_id: str) -> bool:
        return file_id in (self.input.id, *map(self.file_id, KINDS))


class Usage(Struct):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0

    def add(self, other: Self) -> None:
        self.input += other.input
        self.cached += other.cached
        self.output += other.output
        self.reasoning += other.reasoning


class Progress(Struct):
    """Of a turn: one replica's stretch of work on a batch. It counts only what has been saved."""

    # It changes for as long as that replica is alive.
    beat: int = 0
    given_up: bool = False
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    usage: Usage = field(default_factory=Usage)
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    # The code of the refusal that its requests are waiting out.
    held_by: str | None = None


class PartHead(Struct):
    """The first line of a part of the results. Each later line is one request's."""

    requests: list[int]
    bytes: int
    usage: Usage
    # Set if these were never answered, because the batch ended in this way.
    stopped: Ending | None = None


class Problem(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class End(Struct, frozen=True):
    """It can be written only once, so a batch has one set of results whoever else has run it."""

    status: Ending
    at: int
    progress: Progress
    files: dict[Kind, File]
    problems: list[Problem]
    cancelling_at: int | None = None

"""A batch's results, saved in parts as they come. Those parts are its output and error files.

Each turn numbers its own parts, so none can overwrite another's. A turn inherits those of earlier
turns that answer no request twice, and only what one turn has inherited and written is published.
"""

import asyncio
import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

import msgspec

from gateway.batches.objects import Objects
from gateway.batches.records import (
    KINDS,
    Batch,
    Ending,
    File,
    Kind,
    PartHead,
    Usage,
    now,
    part_path,
    place,
)

PART_BYTES = 2**20
# So many indexes fit in a head of this size.
_MOST_IN_A_PART, _HEAD_BYTES = 2000, 16 * 1024
_NOT_RUN = {
    "expired": "This request could not be executed before the completion window expired.",
    "cancelled": "This request was not executed, because the batch was cancelled.",
}


@dataclass(slots=True)
class _Part:
    kind: Kind
    head: PartHead
    lines: list[bytes] = field(default_factory=list)


class Results:
    def __init__(self, objects: Objects, batch: Batch, turn: int, total: int) -> None:
        self._objects, self._batch, self._turn = objects, batch, turn
        # For each request, whether it has a result, saved or not.
        self.has = bytearray(total)
        self.missing, self.unsaved_bytes = total, 0
        self.stopped: Ending | None = None
        # These count what has been saved.
        self.counts, self.usage = dict.fromkeys(KINDS, 0), Usage()
        self._bytes = dict.fromkeys(KINDS, 0)
        self._parts: dict[Kind, dict[int, int]] = {kind: {} for kind in KINDS}
        self._open: dict[Kind, _Part] = {}
        self._closed: deque[_Part] = deque()

    async def inherit(self) -> None:
        """The latest turn goes first, since an earlier one may have written on after a pause."""
        batch = self._batch
        turns: set[tuple[int, Kind]] = set()
        for kind in KINDS:
            for each in await self._objects.under(place(batch.tenant, "data", batch.file_id(kind))):
                if (turn := each.name.removesuffix("-0")).isdecimal():
                    turns.add((int(turn), kind))
        for number, kind in sorted(turns, reverse=True):
            while head := await self._next_head(kind, number):
                if any(self.has[index] for index in head.requests):
                    break
                for index in head.requests:
                    self.has[index] = True
                self.missing -= len(head.requests)
                self._count(kind, number, head)

    def add_answer(
        self, index: int, custom_id: str, request_id: str, status: int, data: bytes
    ) -> None:
        if (body := _in_one_line(data)) is None:
            return self._add_error(index, custom_id, "invalid_response", "The answer is not JSON.")
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        line = _line(custom_id, response, None)
        head = self._add("output" if status == 200 else "error", index, line)
        if status == 200:
            head.usage.add(_usage_in(body))

    def add_not_run(self, index: int, custom_id: str, why: Ending) -> None:
        self._add_error(index, custom_id, f"batch_{why}", _NOT_RUN[why], why)

    async def save(self) -> None:
        """A write that failed may yet have landed, so a part never changes once it is tried."""
        self._closed += self._open.values()
        self._open = {}
        while self._closed:
            kind, head = (part := self._closed[0]).kind, part.head
            data = b"".join([msgspec.json.encode(head), b"\n", *part.lines])
            await self._objects.write(self._next_path(kind, self._turn), data)
            self._closed.popleft()
            self.unsaved_bytes -= head.bytes
            self._count(kind, self._turn, head)
            await asyncio.sleep(0)

    def files(self) -> Iterator[tuple[Kind, File]]:
        batch, moment = self._batch, int(now())
        for kind in KINDS:
            if self.counts[kind]:
                names = batch.file_id(kind), batch.tenant, f"{batch.id}_{kind}.jsonl"
                times = moment, moment + batch.keep_results
                yield (
                    kind,
                    File(*names, "batch_output", self._bytes[kind], *times, self._parts[kind]),
                )

    def _add_error(
        self, index: int, custom_id: str, code: str, message: str, stopped: Ending | None = None
    ) -> None:
        head = self._add("error", index, _line(custom_id, None, {"code": code, "message": message}))
        head.stopped = stopped or head.stopped

    def _add(self, kind: Kind, index: int, line: bytes) -> PartHead:
        assert not self.has[index]
        self.has[index] = True
        self.missing -= 1
        part = self._open.get(kind) or _Part(kind, PartHead([], 0, Usage()))
        self._open[kind] = part
        part.lines.append(line)
        part.head.requests.append(index)
        part.head.bytes += len(line)
        self.unsaved_bytes += len(line)
        if part.head.bytes >= PART_BYTES or len(part.lines) == _MOST_IN_A_PART:
            self._closed.append(self._open.pop(kind))
        return part.head

    def _count(self, kind: Kind, turn: int, head: PartHead) -> None:
        self._parts[kind][turn] = self._parts[kind].get(turn, 0) + 1
        self.counts[kind] += len(head.requests)
        self._bytes[kind] += head.bytes
        self.usage.add(head.usage)
        self.stopped = self.stopped or head.stopped

    def _next_path(self, kind: Kind, turn: int) -> str:
        batch = self._batch
        return part_path(batch.tenant, batch.file_id(kind), turn, self._parts[kind].get(turn, 0))

    async def _next_head(self, kind: Kind, turn: int) -> PartHead | None:
        start = await self._objects.read_start(self._next_path(kind, turn), _HEAD_BYTES)
        try:
            return msgspec.json.decode((start or b"").partition(b"\n")[0], type=PartHead)
        except ValueError:  # It is missing or damaged, so the requests from here on run again.
            return None


def _line(custom_id: str, response: Any, error: Any) -> bytes:
    # Only the standard library writes half of a surrogate pair back as it came.
    names = {"id": f"batch_req_{token_hex(16)}", "custom_id": msgspec.Raw(json.dumps(custom_id))}
    return msgspec.json.encode(names | {"response": response, "error": error}) + b"\n"


def _in_one_line(data: bytes) -> bytes | None:
    """In ASCII, since scripts split a file with `splitlines`, which also splits at U+2028."""
    try:
        if data.isascii():
            return msgspec.json.format(data, indent=-1)
    except (ValueError, RecursionError):
        pass  # It may have a NaN, which vLLM can write.
    try:
        return json.dumps(json.loads(data), separators=(",", ":")).encode()
    except (ValueError, RecursionError):
        return None


class _Answer(msgspec.Struct):
    usage: dict[str, Any] | None = None


def _usage_in(body: bytes) -> Usage:
    try:
        usage = msgspec.json.decode(body, type=_Answer).usage or {}
    except (ValueError, RecursionError):
        return Usage()

    def count(names: tuple[str, str], detail: str = "") -> int:
        for name in names:
            value = usage.get(f"{name}_details" if detail else name)
            if detail and isinstance(value, dict):
                value = value.get(detail)
            if type(value) is int:
                return value
        return 0

    read, written = ("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")
    cached, reasoning = count(read, "cached_tokens"), count(written, "reasoning_tokens")
    return Usage(count(read), cached, count(written), reasoning)

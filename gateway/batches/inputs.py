"""Checks a batch's input file, and puts its requests in order. Only their places are kept."""

import asyncio
import json
from array import array
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from heapq import merge
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from gateway.apis import SCHEDULED, Api
from gateway.apis.body import Body
from gateway.apis.fields import read_json, split_fields
from gateway.backends.faults import MALFORMED
from gateway.batches.files import PART_BYTES, ContentLost, Files
from gateway.batches.records import Batch, Problem, part_path
from gateway.errors import Refusal
from gateway.prompts.text import prompt_text

MOST_REQUESTS, MOST_PROBLEMS, LONGEST_NAME = 50_000, 100, 512
# The streams get a turn after this many bytes, of which each line counts for at least the second.
_SLICE_BYTES, _LINE_BYTES = 64 * 1024, 2048
# Prompts are told apart by blocks of about 64 tokens.
_BLOCK, _MOST_BLOCKS = 256, 4096
_SORTED_AT_ONCE = 1000
# A result is one whole answer.
_DROPPED = ("stream", "stream_options", "background")


class BadInput(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = list(problems)


class Request(NamedTuple):
    custom_id: str
    model: str | None
    fields: dict[str, msgspec.Raw]


class Line(NamedTuple):
    number: int
    start: int
    data: bytes


@dataclass
class Plan:
    """A request is known by its index among the lines that are not empty."""

    model: str | None = None
    first_line: int = 0
    starts: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("Q"))
    order: "array[int]" = field(default_factory=lambda: array("I"))


async def lines_of(files: Files, batch: Batch, longest: float) -> AsyncIterator[Line]:
    """Those that are not empty."""
    number = start = size = worked = 0
    pieces: list[bytes] = []
    async for part in _with_a_last_newline(files.content(batch.input)):
        if not (start or size) and part.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise _bad("invalid_json_line", "The file is UTF-16. Save it as UTF-8.", line=1)
        at = 0
        while at < len(part):
            end = part.find(b"\n", at) + 1 or len(part)
            pieces.append(part[at:end])
            size, worked, at = size + end - at, worked + max(end - at, _LINE_BYTES), end
            if size > longest:
                message = f"The line is over the limit of {longest} bytes."
                raise _bad("request_too_large", message, line=number + 1)
            if pieces[-1].endswith(b"\n"):
                data, pieces, number = b"".join(pieces).rstrip(), [], number + 1
                if data and data != BOM_UTF8:
                    yield Line(number, start, data)
                start, size = start + size, 0
            if worked > _SLICE_BYTES:
                worked = 0
                await asyncio.sleep(0)


async def _with_a_last_newline(parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    async for part in parts:
        yield part
    yield b"\n"


def read_request(data: bytes, endpoint: str) -> Request:
    """No message quotes the line, so a batch's record holds no prompt."""
    try:
        fields = split_fields(data)
    except Refusal as refusal:
        raise _bad("invalid_json_line", refusal.message.replace("The body", "The line")) from None
    for name in ("custom_id", "method", "url", "body"):
        if name not in fields:
            raise _bad("missing_required_parameter", f"The line has no {name}.", name)
    # It is given back just as it came, even with half of a surrogate pair.
    custom_id = _text(fields["custom_id"], "custom_id", json.loads)
    if _text(fields["method"], "method").strip().upper() != "POST":
        raise _bad("invalid_method", "method must be POST.", "method")
    if _text(fields["url"], "url").strip().strip("/") != endpoint[1:]:
        raise _bad("mismatched_endpoint", f"url must be the batch's endpoint, {endpoint}.", "url")
    try:
        body = split_fields(bytes(fields["body"]))
    except Refusal as refusal:
        raise _bad("invalid_request", refusal.message, "body") from None
    for name in _DROPPED:
        body.pop(name, None)
    model = _text(body["model"], "body.model") if "model" in body else None
    return Request(custom_id, model, body)


def _text(raw: msgspec.Raw, name: str, read: Callable[[bytes], str] = read_json) -> str:
    # An escaped character takes up to twelve bytes.
    if len(raw) <= 12 * LONGEST_NAME + 2 and (data := bytes(raw)).startswith(b'"'):
        text = read(data)
        if 0 < len(text) <= LONGEST_NAME:
            return text
    raise _bad("invalid_value", f"{name} must be a string of 1 to {LONGEST_NAME} characters.", name)


async def make_plan(files: Files, batch: Batch, longest_line: float) -> Plan:
    plan, api, keys = Plan(), SCHEDULED[batch.endpoint], []
    problems: list[Problem] = []
    seen: dict[bytes, int] = {}
    async for line in lines_of(files, batch, longest_line):
        if len(plan.starts) == MOST_REQUESTS:
            message = f"The file is over the limit of {MOST_REQUESTS} requests."
            problems.append(Problem("too_many_tasks", message, line=line.number))
            break
        try:
            request = read_request(line.data, batch.endpoint)
            if not plan.first_line:
                plan.model, plan.first_line = request.model, line.number
            _require_fit(request, line.number, plan, seen)
        except BadInput as bad:
            problems.append(msgspec.structs.replace(bad.problems[0], line=line.number))
            if len(problems) == MOST_PROBLEMS:
                break
            continue
        plan.starts.append(line.start)
        plan.sizes.append(len(line.data))
        if len(line.data) > _SLICE_BYTES:
            await asyncio.sleep(0)
        keys.append(_sort_key(api, request.fields))
    if problems or not keys:
        raise BadInput(*problems or [Problem("empty_file", "The file has no requests.")])
    plan.order = await _in_order(keys)
    return plan


def _require_fit(request: Request, line: int, plan: Plan, seen: dict[bytes, int]) -> None:
    name = blake2b(request.custom_id.encode(errors="surrogatepass"), digest_size=15).digest()
    if (first := seen.setdefault(name, line)) != line:
        raise _bad("duplicate_custom_id", f"Line {first} has the same custom_id.", "custom_id")
    if request.model != plan.model:
        message = f"A batch has one model, and line {plan.first_line} names another."
        raise _bad("mismatched_model", message, "body.model")


def _sort_key(api: Api, fields: dict[str, Any]) -> bytes:
    """Two bytes for each block of its prompt, so prompts that begin alike have keys that do."""
    text = b""
    # It will be told what is wrong when it runs.
    with suppress(Refusal, *MALFORMED):
        prompt = prompt_text(Body(api, fields))
        text = array("I", prompt.ids).tobytes() if prompt.ids else b"\n".join(prompt.pieces)
    starts = range(0, len(text), _BLOCK)[:_MOST_BLOCKS]
    return array("H", [crc32(text[at : at + _BLOCK]) & 0xFFFF for at in starts]).tobytes()


async def _in_order(keys: list[bytes]) -> "array[int]":
    """One sort of them all would hold up the streams."""
    runs, order = [], array("I")
    for start in range(0, len(keys), _SORTED_AT_ONCE):
        runs.append(sorted(range(len(keys))[start : start + _SORTED_AT_ONCE], key=keys.__getitem__))
        await asyncio.sleep(0)
    for index in merge(*runs, key=keys.__getitem__):
        order.append(index)
        if len(order) % _SORTED_AT_ONCE == 0:
            await asyncio.sleep(0)
    return order


async def read_lines(files: Files, batch: Batch, plan: Plan, wanted: Sequence[int]) -> list[bytes]:
    by_part: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index in wanted:
        for part, start, end in _pieces(plan.starts[index], plan.sizes[index]):
            by_part[part].append((index, start, end))
    parts, file = sorted(by_part), batch.input
    reads = [
        files.objects.read_ranges(
            part_path(file.tenant, file.id, 0, part), [piece[1:] for piece in by_part[part]]
        )
        for part in parts
    ]
    lines: defaultdict[int, list[bytes]] = defaultdict(list)
    for part, pieces in zip(parts, await asyncio.gather(*reads), strict=True):
        if pieces is None:
            raise ContentLost
        for (index, *_), piece in zip(by_part[part], pieces, strict=True):
            lines[index].append(piece)
    return [b"".join(lines[index]) for index in wanted]


def _pieces(start: int, size: int) -> Iterator[tuple[int, int, int]]:
    for part in range(start // PART_BYTES, (start + size - 1) // PART_BYTES + 1):
        base = part * PART_BYTES
        yield part, max(start - base, 0), min(start + size - base, PART_BYTES)


def _bad(code: str, message: str, param: str | None = None, line: int | None = None) -> BadInput:
    return BadInput(Problem(code, message, param, line))

"""Files and batches as OpenAI's API asks for them and shows them."""

import re
from math import ceil
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from gateway.batches.queue import Entry
from gateway.batches.records import KINDS, End, Ending, File, Problem
from gateway.config.batches import BatchSettings
from gateway.config.values import parse_duration
from gateway.errors import bad_request

Json = dict[str, Any]

LONGEST_WINDOW = 7 * 86400
_NO_KEY = Problem(
    "key_not_valid",
    "The batch waits, because the key that created it may no longer send batch work. "
    "Cancel it to get what has been finished.",
)


class Expiry(Struct):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=30 * 86400)]


_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class Asked(Struct):
    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(max_length=32)]
    metadata: _Metadata | None = None
    output_expires_after: Expiry | None = None


ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")


def read_asked(data: bytes) -> Asked:
    try:
        asked = msgspec.json.decode(data.decode("utf-8-sig"), type=Asked)
    except (ValueError, RecursionError) as error:
        named = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise bad_request(f"The body is wrong: {error!s:.300}", named and named[1]) from None
    if asked.endpoint not in ENDPOINTS:
        raise bad_request(f"endpoint must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    return asked


def window_seconds(given: str, settings: BatchSettings) -> int:
    try:
        if settings.shortest_window <= (seconds := parse_duration(given)) <= LONGEST_WINDOW:
            return ceil(seconds)
    except ValueError:
        pass
    bounds = f"from {settings.shortest_window:g}s to {LONGEST_WINDOW // 3600}h"
    raise bad_request(
        f"completion_window must be a time such as 24h, {bounds}.", "completion_window"
    )


def expiry_in_form(anchor: str | None, seconds: str | None) -> Expiry | None:
    if anchor is None and seconds is None:
        return None
    try:
        return msgspec.convert({"anchor": anchor, "seconds": seconds}, Expiry, strict=False)
    except msgspec.ValidationError:
        message = "expires_after needs the anchor created_at, and seconds from 3600 to 2592000."
        raise bad_request(message, "expires_after") from None


def seconds_kept(expiry: Expiry | None, settings: BatchSettings) -> int:
    return ceil(min(expiry.seconds, settings.keep) if expiry else settings.keep)


def show_file(file: File) -> Json:
    names = "id", "bytes", "created_at", "expires_at", "filename", "purpose"
    return {"object": "file", "status": "processed"} | {name: getattr(file, name) for name in names}


def show_batch(entry: Entry, end: End | None, has_key: bool) -> Json:
    """What has not happened is null, as OpenAI sends it. Scripts read those fields by name."""
    batch, progress, usage = entry.batch, entry.progress, entry.progress.usage
    problems = end.problems if end else [] if has_key or entry.must_stop else [_NO_KEY]
    shown = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": progress.model,
        "input_file_id": batch.input.id,
        "completion_window": batch.completion_window,
        "status": end.status if end else entry.status,
        "errors": {"object": "list", "data": problems} if problems else None,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        "in_progress_at": progress.in_progress_at,
        "finalizing_at": progress.finalizing_at,
        "cancelling_at": entry.cancelling_at,
        "request_counts": {n: getattr(progress, n) for n in ("total", "completed", "failed")},
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cached},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.input + usage.output,
        },
        "metadata": batch.metadata,
    }
    files = end.files if end else {}
    shown |= {f"{kind}_file_id": files[kind].id if kind in files else None for kind in KINDS}
    return shown | {
        f"{n}_at": end.at if end and end.status == n else None for n in get_args(Ending)
    }


def show_list(items: list[Json], has_more: bool) -> Json:
    first, last = (items[0]["id"], items[-1]["id"]) if items else (None, None)
    return {
        "object": "list",
        "data": items,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }

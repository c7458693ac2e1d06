"""Reads a request's body, within limits on its size and on its silences."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import nullcontext
from time import monotonic

from starlette.types import Receive

from gateway.errors import CLIENT_LEFT, Refusal
from gateway.http.patience import PAUSE, patience
from gateway.http.wire import Wire

LOWEST_BYTES_PER_SECOND = 1000


def declared_size(headers: Mapping[str, str], limit: int) -> int:
    """0 for a body that comes in chunks. Refuses what the headers alone rule out."""
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "The body must not be compressed.", "unsupported_encoding")
    size = int(headers.get("content-length") or 0)
    if size > limit:
        raise _too_large(limit)
    return size


async def read_upload(
    receive: Receive,
    wire: Wire,
    limit: int,
    seconds: float,
    on_piece: Callable[[int], None] | None = None,
) -> bytes:
    """Each piece puts the deadline off by its worth at the lowest rate, to `seconds` from now."""
    pieces, size = [], 0
    try:
        async with nullcontext() if wire.has_whole_body else patience(seconds) as countdown:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise hung_up()
                pieces.append(piece := message.get("body", b""))
                size += len(piece)
                if size > limit:
                    raise _too_large(limit)
                if on_piece:
                    on_piece(len(piece))
                if not message.get("more_body"):
                    return b"".join(pieces)
                if countdown:
                    earned = len(piece) / LOWEST_BYTES_PER_SECOND
                    countdown.left = min(countdown.left + earned, seconds)
    except TimeoutError:
        raise _too_slow(seconds) from None


async def pieces_of(receive: Receive, limit: int, seconds: float) -> AsyncIterator[bytes]:
    """For a body that is too large to keep. The time that its reader takes is not the client's."""
    left, size, has_more = seconds, 0, True
    while has_more:
        try:
            async with patience(left) as countdown:
                began, message = monotonic(), await receive()
        except TimeoutError:
            raise _too_slow(seconds) from None
        if message["type"] == "http.disconnect":
            raise hung_up()
        piece, has_more = message.get("body", b""), message.get("more_body", False)
        if (size := size + len(piece)) > limit:
            raise _too_large(limit)
        # The countdown goes in steps, and has not counted the one that was under way.
        left = max(countdown.left - PAUSE, left - (monotonic() - began))
        if (left := min(left + len(piece) / LOWEST_BYTES_PER_SECOND, seconds)) <= 0:
            raise _too_slow(seconds)
        yield piece


def _too_slow(seconds: float) -> Refusal:
    why = f"it stopped for {seconds:g} s, or came at under {LOWEST_BYTES_PER_SECOND} bytes/s"
    return Refusal(408, f"The body came too slowly: {why}.", "request_timeout")


def hung_up() -> Refusal:
    return Refusal(CLIENT_LEFT, "The client hung up.")


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"The body is over the limit of {limit} bytes.", "request_too_large")

"""Reads a request's body, within limits on its size and on its silences."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

from starlette.types import Receive

from gateway.errors import CLIENT_LEFT, Refusal
from gateway.http.patience import patience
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
        why = f"it stopped for {seconds:g} s, or came at under {LOWEST_BYTES_PER_SECOND} bytes/s"
        raise Refusal(408, f"The body came too slowly: {why}.", "request_timeout") from None


def hung_up() -> Refusal:
    return Refusal(CLIENT_LEFT, "The client hung up.")


def _too_large(limit: int) -> Refusal:
    return Refusal(413, f"The body is over the limit of {limit} bytes.", "request_too_large")

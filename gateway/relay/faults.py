"""How a leg can fail, and whether the client or the backend is to blame."""

from enum import StrEnum
from typing import Any

import msgspec

from gateway.backends.sse import EventTooLarge
from gateway.errors import Refusal

# Statuses that say "not here" or "not now" rather than "this request is wrong".
_NOT_THE_CLIENTS = (401, 403, 405, 407, 408, 409, 429)
_LONGEST_MESSAGE = 2000
# Finish reasons with which vLLM reports a failure under a 200.
FAILED_FINISHES = ("abort", "error")
# What a chunk of the wrong shape raises, in the parser or in whatever reads it.
MALFORMED = (
    *(msgspec.DecodeError, EventTooLarge, RecursionError, OverflowError),
    *(TypeError, ValueError, LookupError, AttributeError),
)


class Fault(StrEnum):
    UNREACHABLE = "unreachable"
    BUSY = "busy"
    LOST = "lost"
    BAD_DATA = "bad_data"
    ERROR = "error"
    ABORTED = "aborted"
    TIMEOUT = "timeout"
    IDS_IGNORED = "ids_ignored"

    @property
    def may_be_a_crash(self) -> bool:
        """The request reached the engine, and could be what brought it down."""
        return self not in (Fault.UNREACHABLE, Fault.BUSY, Fault.IDS_IGNORED)

    def refusal(self, detail: str = "") -> Refusal:
        """Never the backend's own words, which can hold its address."""
        message = f"The backend failed ({self}){detail}."
        if self is Fault.UNREACHABLE:
            return Refusal(503, message, "no_backend", retry_after=2)
        if self is Fault.BUSY:
            return Refusal(429, message, "overloaded", retry_after=1)
        return Refusal(504 if self is Fault.TIMEOUT else 502, message, "backend_failed")


def judge_error(status: int | None, body: Any) -> Refusal | Fault:
    """`status` is `None` for an error event, which carries its own."""
    error = body.get("error", body) if isinstance(body, dict) else {}
    error = error if isinstance(error, dict) else {"message": error}
    if status is None:
        status = error["code"] if isinstance(error.get("code"), int) else 500
    if status == 429:
        return Fault.BUSY
    if not 400 <= status < 500 or status in _NOT_THE_CLIENTS:
        return Fault.ERROR
    message = error.get("message") or error.get("detail") or f"The backend answered {status}."
    param, code = error.get("param"), error.get("code")
    return Refusal(
        status,
        str(message)[:_LONGEST_MESSAGE],
        code if isinstance(code, str) else "invalid_request",
        param if isinstance(param, str) else None,
    )

"""How a leg can fail, and whether the client or the backend is to blame."""

import re
from enum import StrEnum
from typing import Any

import msgspec

from gateway.errors import CONTEXT_OVERFLOW, NOT_SUPPORTED, Refusal
from gateway.http.sse import EventTooLarge

# Statuses that say "not here" or "not now" rather than "this request is wrong".
_NOT_THE_CLIENTS = (401, 403, 405, 407, 408, 409, 429)
_LONGEST_MESSAGE = 2000
_REWRITTEN = ("message", "detail", "param", "code", "object", "sequence_number")
# For an error event with no status: OpenAI's codes, Anthropic's types and TGI's.
_STATUS_BY_NAME = {
    **dict.fromkeys((CONTEXT_OVERFLOW, "invalid_prompt", "invalid_request_error"), 400),
    **dict.fromkeys(("rate_limit_exceeded", "overloaded_error", "overloaded"), 429),
    "validation": 422,
}
# How OpenAI, vLLM, SGLang, llama.cpp and TGI say that a request does not fit the context.
_OVERFLOW = re.compile(
    "context_length_exceeded|maximum context length|longer than the maximum model length"
    "|exceeds the max_model_len"
    "|longer than the model's context length|exceed_context_size_error"
    "|`inputs` tokens \\+ `max_new_tokens` must be|`inputs` must have less than"
)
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
    NO_RESOURCES = "no_resources"
    LOST = "lost"
    BAD_DATA = "bad_data"
    ERROR = "error"
    ABORTED = "aborted"
    TIMEOUT = "timeout"
    IDS_IGNORED = "ids_ignored"

    @property
    def reached_the_engine(self) -> bool:
        return self not in (Fault.UNREACHABLE, Fault.BUSY, Fault.NO_RESOURCES)

    def refusal(self, detail: str = "") -> Refusal:
        """Never the backend's own words, which can hold its address."""
        message = f"The backend failed ({self}){detail}."
        if self is Fault.UNREACHABLE:
            return Refusal(503, message, "no_backend", retry_after=2)
        if self is Fault.BUSY:
            return Refusal(429, f"The backends are busy{detail}.", "overloaded", retry_after=2)
        if self is Fault.NO_RESOURCES:
            message = f"The gateway has no connection to spare{detail}."
            return Refusal(429, message, "overloaded", retry_after=2)
        return Refusal(504 if self is Fault.TIMEOUT else 502, message, "backend_failed")


class LegError(Exception):
    """Raised by whoever finds, in what a leg has sent, that it has gone wrong."""

    def __init__(self, cause: Fault | Refusal) -> None:
        self.cause = cause


def token_count(value: Any) -> int:
    """A backend's figure goes into the ledger and the bill, so a wrong one is a fault."""
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError("not a count of tokens")
    return value


def judge_error(status: int | None, body: Any) -> Refusal | Fault:
    """`status` is `None` for an error event, which carries its own."""
    body = body if isinstance(body, dict) else {}
    error = body.get("error", body)
    error = error if isinstance(error, dict) else body | {"message": error, "error": None}
    status = status or _status_of(error)
    # An engine whose queue is full says so in JSON. A proxy that has lost its engine does not.
    if status == 429 or (status == 503 and "error" in body):
        return Fault.BUSY
    if not (400 <= status < 500 or status == NOT_SUPPORTED) or status in _NOT_THE_CLIENTS:
        return Fault.ERROR
    message = error.get("message") or error.get("detail") or f"The backend answered {status}."
    message, param, code = str(message)[:_LONGEST_MESSAGE], error.get("param"), error.get("code")
    if status == NOT_SUPPORTED:
        message = f"This is not supported by the model's backend: {message}"
        # OpenAI's and Anthropic's packages would try any 5xx again.
        return Refusal(status, message, "not_supported", headers={"x-should-retry": "false"})
    if _OVERFLOW.search(f"{code} {error.get('type')} {message}"):
        code = CONTEXT_OVERFLOW
    return Refusal(
        status,
        message,
        code if isinstance(code, str) else "invalid_request",
        param if isinstance(param, str) else None,
        details=_details(error),
    )


def _status_of(error: dict[str, Any]) -> int:
    marks = [error.get(name) for name in ("code", "http_status_code", "type", "error_type")]
    by_number = [mark for mark in marks if type(mark) is int]
    by_name = [_STATUS_BY_NAME[m] for m in marks if isinstance(m, str) and m in _STATUS_BY_NAME]
    return (*by_number, *by_name, 500)[0]


def _details(error: dict[str, Any]) -> dict[str, Any]:
    details = {k: v for k, v in error.items() if k not in _REWRITTEN and v is not None}
    kind = details.get("type")
    # vLLM's type only repeats the status, in words that OpenAI's clients do not know.
    if not isinstance(kind, str) or not kind.islower() or kind == "error":
        details.pop("type", None)
    return details if len(msgspec.json.encode(details)) <= _LONGEST_MESSAGE else {}

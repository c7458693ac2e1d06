"""Refusals, as plain data."""

from dataclasses import dataclass, field
from typing import Any

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}

# The status that is recorded for a client that hung up.
CLIENT_LEFT = 499
NOT_SUPPORTED = 501
CONTEXT_OVERFLOW = "context_length_exceeded"


class UsageError(Exception):
    """A wrong flag, setting or input file. The message is one line that names the cause."""


@dataclass
class Refusal(Exception):
    """An answer other than success, for a client."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    retry_after: float | None = None
    headers: dict[str, str] = field(default_factory=dict)
    # Whatever else a backend's own error had in it.
    details: dict[str, Any] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        fallback = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": self.message,
                "type": _TYPES.get(self.status, fallback),
                "param": self.param,
                "code": self.code,
                **self.details,
            }
        }


def bad_request(message: str, param: str | None = None) -> Refusal:
    return Refusal(400, message, "invalid_request", param)


def no_backend() -> Refusal:
    return Refusal(503, "No backend can serve this request now.", "no_backend", retry_after=2)


def our_failure() -> Refusal:
    return Refusal(500, "The gateway failed on this request.", "internal")


def shutting_down() -> Refusal:
    return Refusal(503, "The gateway is shutting down.", "shutting_down", retry_after=1)


def slow_reader() -> Refusal:
    return Refusal(408, "The client stopped reading.", "slow_reader")

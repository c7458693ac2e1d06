"""Refusals and JSON as HTTP responses."""

from dataclasses import replace
from math import ceil
from typing import Any

import msgspec
from starlette.responses import Response

from gateway.apis import form_of
from gateway.errors import Refusal


def refusal_headers(refusal: Refusal) -> dict[str, str]:
    headers = refusal.headers | ({"www-authenticate": "Bearer"} if refusal.status == 401 else {})
    if refusal.retry_after is not None:
        headers["retry-after"] = str(max(ceil(refusal.retry_after), 1))
    return headers


def with_wait_in_body(refusal: Refusal) -> Refusal:
    """For a stream that has begun, where it is too late for a header."""
    if (seconds := refusal_headers(refusal).get("retry-after")) is None:
        return refusal
    message = f"{refusal.message} Try again in {seconds}s."
    return replace(
        refusal, message=message, details=refusal.details | {"retry_after": int(seconds)}
    )


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def refusal_response(refusal: Refusal, path: str = "") -> Response:
    return json_response(
        form_of(path).error_body(refusal), refusal.status, refusal_headers(refusal)
    )

"""Refusals and JSON as HTTP responses."""

from math import ceil
from typing import Any

import msgspec
from fastapi import Response

from gateway.errors import Refusal


def refusal_headers(refusal: Refusal) -> dict[str, str]:
    headers = {"www-authenticate": "Bearer"} if refusal.status == 401 else {}
    if refusal.retry_after is not None:
        headers["retry-after"] = str(ceil(refusal.retry_after))
    return headers


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    return json_response(refusal.body(), refusal.status, refusal_headers(refusal))

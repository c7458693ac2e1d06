"""Waits for a `background` response, which runs on after the call that began it has ended."""

import asyncio
from collections.abc import Callable
from time import monotonic
from urllib.parse import quote

import httpx

from gateway.backends.server import Server
from gateway.http.client import json_of
from gateway.relay.answer import Json

RUNNING = ("queued", "in_progress")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5


async def wait_for_end(server: Server, response_id: str, longest: Callable[[], float]) -> Json:
    """The response as it ended. Empty if it has gone, or has run for over `longest` seconds."""
    pause, began = _FIRST_PAUSE, monotonic()
    while server.up and monotonic() - began < longest():
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        try:
            answer = await server.client.get(f"/v1/responses/{quote(response_id, safe='')}")
        except httpx.HTTPError:
            continue
        response = json_of(answer)
        if answer.status_code == 404 or (response and response.get("status") not in RUNNING):
            return response
    return {}

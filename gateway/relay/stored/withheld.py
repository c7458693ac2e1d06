"""Keeps an answer from its client until every replica can find the response that it names."""

import asyncio
from typing import Any

from gateway.errors import Refusal
from gateway.relay.driver import Client


class Withheld:
    def __init__(self, client: Client, written: asyncio.Future[Any]) -> None:
        self.form, self.write_token, self._client = client.form, client.write_token, client
        self._events: bytes | None = b""
        self._ending: tuple[bytes | None] | None = None
        written.add_done_callback(self._release)

    def write(self, events: bytes) -> None:
        if self._events is None:
            self._client.write(events)
        else:
            self._events += events

    def keep_alive(self, now: float) -> None:
        if self._events is None:
            self._client.keep_alive(now)

    def end(self, body: bytes | None, refusal: Refusal | None) -> None:
        if self._events is None or refusal:
            self._release()
            self._client.end(body, refusal)
        else:
            self._ending = (body,)

    def _release(self, _: object = None) -> None:
        events, ending, self._events, self._ending = self._events, self._ending, None, None
        self._client.write(events or b"")
        if ending:
            self._client.end(*ending, None)

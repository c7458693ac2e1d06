"""Keeps an answer from its client until every replica can find the response that it names."""

import asyncio
from typing import Any

from gateway.errors import Refusal
from gateway.relay.driver import Client


class Withheld:
    def __init__(self, client: Client) -> None:
        self.form, self._client = client.form, client
        self._awaited: asyncio.Future[Any] | None = None
        self._events = b""
        self._ending: tuple[bytes | None] | None = None

    def until(self, written: asyncio.Future[Any]) -> None:
        self._awaited = written
        written.add_done_callback(self._release)

    def write(self, events: bytes) -> None:
        if self._awaited:
            self._events += events
        else:
            self._client.write(events)

    def write_token(self, event: bytes) -> None:
        self.write(event)

    def keep_alive(self, now: float) -> None:
        if not self._awaited:
            self._client.keep_alive(now)

    def end(self, body: bytes | None, refusal: Refusal | None) -> None:
        if self._awaited and not refusal:
            self._ending = (body,)
        else:
            self._release(self._awaited)
            self._client.end(body, refusal)

    def _release(self, written: asyncio.Future[Any] | None) -> None:
        if written is self._awaited:
            self._awaited, events, self._events = None, self._events, b""
            self._client.write(events)
            if self._ending:
                self._client.end(*self._ending, None)

"""Asks every replica for its part, so that the page is the same whichever one it reaches.

Nothing is sent while no dashboard is open.
"""

import asyncio
import secrets
from contextlib import suppress

import msgspec

from gateway.dashboard.history import History, Part
from gateway.dashboard.search import Query
from gateway.live.background import Background
from gateway.live.peers import Peers
from gateway.state.base import Store

PATIENCE = 1.0


class _Question(msgspec.Struct, tag=True):
    id: str
    query: Query


class _Answer(msgspec.Struct, tag=True):
    id: str
    # Left unread by all but the asker.
    part: msgspec.Raw


_decode = msgspec.msgpack.Decoder(_Question | _Answer).decode


class Gathering:
    def __init__(self, history: History, peers: Peers, store: Store) -> None:
        self._history, self._peers, self._store = history, peers, store
        self._answers: dict[str, asyncio.Queue[Part]] = {}
        self._answering = Background()
        peers.on_dashboard, history.departures.others = self._heard, lambda: peers.names

    async def parts(self, query: Query) -> list[Part]:
        """This replica's, and those of the others that answer in time."""
        awaited = set() if self._store.degraded else set(self._peers.names)
        question = _Question(secrets.token_hex(8), query)
        self._answers[question.id] = answers = asyncio.Queue[Part]()
        try:
            if awaited:
                self._peers.tell_dashboards(msgspec.msgpack.encode(question))
            parts = [await self._history.part(query)]
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE):
                    while awaited:
                        parts.append(await answers.get())
                        awaited.discard(parts[-1].replica)
            return parts
        finally:
            del self._answers[question.id]

    def _heard(self, data: bytes) -> None:
        with suppress(msgspec.DecodeError):
            message = _decode(data)
            if isinstance(message, _Question):
                self._answering.start(self._answer(message))
            elif answers := self._answers.get(message.id):
                answers.put_nowait(msgspec.msgpack.decode(message.part, type=Part))

    async def _answer(self, question: _Question) -> None:
        part = msgspec.msgpack.encode(await self._history.part(question.query))
        self._peers.tell_dashboards(msgspec.msgpack.encode(_Answer(question.id, msgspec.Raw(part))))

"""Drives a request that passes through: no queue, and each of its backends in turn."""

import asyncio
from collections.abc import Callable

from gateway.backends.legs import Leg
from gateway.errors import no_backend
from gateway.relay import commands
from gateway.relay.driver import Client, Driver
from gateway.relay.events import Started
from gateway.relay.forwarded.raw import RawAnswer
from gateway.relay.reader import LegReader, RawReader
from gateway.relay.retries import Retries
from gateway.relay.services import Services

_LOOK_AGAIN = 0.1


class DirectDriver(Driver):
    def __init__(
        self,
        services: Services,
        model: str,
        backends: Callable[[], list[str]],
        answer: RawAnswer,
        client: Client,
        on_end: Callable[[int, commands.End, bytes, bytes], None],
    ) -> None:
        """`backends` gives those that can serve it now, best first.

        `on_end` answers the client. It is also given the content type and the `metadata` header.
        """
        super().__init__(services, answer, client, Retries(services, model, None))
        self._model, self._backends, self._on_end = model, backends, on_end
        # The last leg's status, content type and `metadata` header.
        self._head = 200, b"", b""

    def start(self) -> None:
        self._services.cluster.unscheduled.add(self.check_clocks)
        self._requeue(0)

    def _requeue(self, kept_tokens: int) -> None:
        if backends := self._backends():
            self.feed(Started(min(backends, key=self.legs.count)))
        elif self._services.cluster.may_come_back(self._model):
            self._wait_for(asyncio.sleep(_LOOK_AGAIN, kept_tokens), self._requeue)
        else:
            self.give_up(no_backend())

    def _new_reader(self, leg: Leg) -> LegReader:
        self._services.cluster.leg_opened(leg.backend)
        return RawReader(self.feed, False, self._services.settings.limits.event_bytes)

    def _close_leg(self, ran_to_its_end: bool) -> None:
        if self._reader and self._exchange:
            self._head = self._reader.status, self._reader.content_type, self._exchange.metadata
            self._services.cluster.leg_closed(self._server.name)
        super()._close_leg(ran_to_its_end)

    def _tell(self, news: commands.News) -> None:
        """The ledger does not book these."""

    def _ended(self, status: int, end: commands.End) -> None:
        self._services.cluster.unscheduled.remove(self.check_clocks)
        self._on_end(self._head[0] if status == 200 else status, end, *self._head[1:])

"""Drives a request that passes through: no queue, and each of its backends in turn."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from gateway.backends.legs import Leg
from gateway.errors import no_backend
from gateway.relay import commands
from gateway.relay.driver import Client, Driver
from gateway.relay.events import Started
from gateway.relay.forwarded.raw import RawAnswer
from gateway.relay.reader import LegReader, RawReader
from gateway.relay.retries import Retries
from gateway.relay.services import Services
from gateway.scheduling.scheduler import RESCUE_WAIT

_LOOK_AGAIN = 0.1


class DirectDriver(Driver):
    def __init__(
        self,
        services: Services,
        model: str,
        backends: Callable[[], list[str]],
        answer: RawAnswer,
        client: Client,
        on_end: Callable[["DirectDriver", int, commands.End], None],
    ) -> None:
        """`backends` gives those that can serve it now, best first. `on_end` answers the client."""
        super().__init__(services, answer, client, Retries(services, model, None))
        self._model, self._backends, self._on_end = model, backends, on_end
        # The last leg's status, content type and `metadata` header.
        self.head = 200, b"", b""

    def start(self) -> None:
        self._services.cluster.unscheduled.add(self.check_clocks)
        self._requeue(0)

    def _requeue(self, kept_tokens: int) -> None:
        if backends := self._backends():
            self.feed(Started(min(backends, key=self.legs.count)))
        elif monotonic() < self._went_down_at() + RESCUE_WAIT:
            self._wait_for(asyncio.sleep(_LOOK_AGAIN, kept_tokens), self._requeue)
        else:
            self.give_up(no_backend())

    def _went_down_at(self) -> float:
        serving = [s for s in self._servers.values() if self._model in s.facts.models]
        return max([server.went_down_at for server in serving], default=-inf)

    def _new_reader(self, leg: Leg) -> LegReader:
        self._services.cluster.leg_opened(leg.backend)
        return RawReader(self.feed, False, self._services.settings.limits.event_bytes)

    def _close_leg(self, ran_to_its_end: bool) -> None:
        if self._reader and self._exchange:
            self.head = self._reader.status, self._reader.content_type, self._exchange.metadata
            self._services.cluster.leg_closed(self._server.name)
        super()._close_leg(ran_to_its_end)

    def _tell(self, news: commands.News) -> None:
        """The ledger does not book these."""

    def _ended(self, status: int, end: commands.End) -> None:
        self._services.cluster.unscheduled.remove(self.check_clocks)
        self._on_end(self, self.head[0] if status == 200 else status, end)

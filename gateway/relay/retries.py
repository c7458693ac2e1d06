"""Decides whether a request whose leg has failed is tried again, and when."""

import asyncio
from dataclasses import replace
from random import uniform
from time import monotonic

from gateway.apis.body import Body
from gateway.backends.faults import Fault
from gateway.backends.server import Server
from gateway.errors import Refusal
from gateway.relay.services import Services

# Legs in a row that may fail on living backends without bringing the client any further.
MAX_TRIES = 4
# So that retries cannot multiply an outage: one for every five requests, and this many at once.
_EARNED, _MOST_OWED = 0.2, 20
# A request is stopped once this many died under it, or one more if the last had given it tokens.
MOST_CRASHES = 2
# How long a request goes on asking backends that are busy or cannot be reached.
PATIENCE = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# Backends that go down within this time of each other went down together.
_STAGGER = 1.0
# These are probed at once, since a quick restart could fall between two of their probes.
_ASKED_AT_ONCE = 8


class Retries:
    """One request's failures. Only those on a backend that is well count against it."""

    def __init__(self, services: Services, model: str, body: Body | None) -> None:
        self._services, self._model, self._body = services, model, body
        self._were_up: list[Server] | None = None
        self._blamed: set[Server] = set()
        self._suspects: set[Server] = set()
        self._furthest = -1
        services.retries_owed = max(services.retries_owed - _EARNED, 0.0)

    def blame(self, fault: Fault, server: Server) -> None:
        if fault not in (Fault.BUSY, Fault.NO_RESOURCES):
            self._blamed.add(server)

    def succeeded_on(self, server: Server) -> None:
        server.served()
        for other in self._blamed - {server}:
            other.failed_a_good_request()

    def _start_count(self, tokens: int) -> None:
        self._furthest, self._since = tokens, monotonic()
        self._failures = self._turned_away = 0
        self._died: list[Server] = []

    async def wait(
        self, fault: Fault | Refusal, server: Server, tokens: int, retry_after: float | None
    ) -> Refusal | None:
        """Returns when the request may be sent again, or with the reason why it may not."""
        cluster = self._services.cluster
        if isinstance(fault, Refusal):
            if await cluster.catalog.has_moved(self._model, server.name):
                return None
            if self._body and self._body.api.has_choices:
                fault = server.facts.dialect.meaning_of_404(fault)
            if isinstance(fault, Refusal):
                return fault
        if self._were_up is None:
            serving = [
                each for each in cluster.servers.values() if self._model in each.facts.models
            ]
            self._were_up = [each for each in serving if each.up]
        if grew := tokens > self._furthest:
            self._start_count(tokens)
        if fault is Fault.UNREACHABLE:
            server.refused_connection()
        if not fault.reached_the_engine:
            return await self._back_off(fault, retry_after)
        checked, is_first = server.check(), not self._suspects
        self._suspects.add(server)
        if is_first:
            self._failures = 1
            return None  # The first failover is always free, and waits for no probe.
        await asyncio.wait([checked])
        if not server.up:
            is_cause = await self._is_cause(server, MOST_CRASHES + grew)
            return self._services.quarantine.add(self._body, monotonic()) if is_cause else None
        self._failures += 1
        if self._failures >= MAX_TRIES:
            return fault.refusal(f", after {MAX_TRIES} tries")
        if self._services.retries_owed + 1 > _MOST_OWED:
            return fault.refusal(", and so many requests are failing that it is not tried again")
        self._services.retries_owed += 1
        return None

    async def _back_off(self, fault: Fault, retry_after: float | None) -> Refusal | None:
        """Another backend is asked at once. After that, each pause is twice the last."""
        if not self._turned_away:
            self._since = monotonic()
        self._turned_away += 1
        pause = min(_FIRST_PAUSE * 2 ** min(self._turned_away - 2, 10), _LONGEST_PAUSE)
        pause = max(pause * uniform(0.5, 1), retry_after or 0) if self._turned_away > 1 else 0
        if monotonic() + pause > self._since + PATIENCE:
            refusal = fault.refusal()
            return replace(refusal, retry_after=retry_after or refusal.retry_after)
        await asyncio.sleep(pause)
        return None

    async def _is_cause(self, server: Server, crashes: int) -> bool:
        """Whether this request is what brings backends down, rather than a restart of the fleet."""
        if server in self._died:
            return True
        self._died.append(server)
        if sum(not each.up for each in self._suspects) < crashes:
            return False
        # In a restart, backends that it never reached go down too, which a probe has to show.
        since = min(each.went_down_at for each in self._suspects if not each.up) - _STAGGER
        others = [each for each in self._were_up or () if each not in self._suspects]
        for each in others[:_ASKED_AT_ONCE]:
            each.check()
        await asyncio.sleep(self._services.settings.timeouts.probe_interval + _STAGGER)
        return bool(others) and all(each.up and each.went_down_at < since for each in others)

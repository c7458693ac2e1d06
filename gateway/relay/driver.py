"""Carries a life cycle's commands out, on sockets and timers. It decides nothing."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Protocol

from gateway.apis.form import Form
from gateway.backends.bugs import report_bug
from gateway.backends.calling import call
from gateway.backends.faults import Fault
from gateway.backends.legs import Leg, Purpose, Reply
from gateway.backends.server import Server
from gateway.errors import CLIENT_LEFT, Refusal, our_failure, slow_reader
from gateway.http.transport import Exchange
from gateway.relay import commands, events
from gateway.relay.answer import Answer
from gateway.relay.lifecycle import Lifecycle
from gateway.relay.reader import LegReader
from gateway.relay.request import RelayRequest
from gateway.relay.retries import Retries
from gateway.relay.services import Services
from gateway.relay.states import State

# A backend that fails its probes may only be busy; a leg there is given up once it is silent too.
_SILENT_WHILE_DOWN = 1.0


class Client(Protocol):
    form: Form
    write_token: Callable[[bytes], None]

    def write(self, events: bytes) -> None: ...
    def keep_alive(self, now: float) -> None: ...
    def end(self, body: bytes | None, refusal: Refusal | None) -> None: ...


class Driver(ABC):
    """A subclass says where the request runs: where the scheduler says, or on any backend."""

    # The one that it last turned to.
    _server: Server

    def __init__(
        self,
        services: Services,
        answer: Answer,
        client: Client,
        retries: Retries,
        request: RelayRequest | None = None,
    ) -> None:
        self.legs: list[str] = []
        self._services, self._client, self._retries = services, client, retries
        self._servers = services.cluster.servers
        self._life = Lifecycle(answer, services.cluster.facts_of, request)
        self._leg: Leg | None = None
        self._reader: LegReader | None = None
        self._exchange: Exchange | None = None
        self._waiting: asyncio.Future[Any] | None = None
        self._retry_after: float | None = None
        # When the backend was last asked or heard, or the client stopped or began reading.
        self._heard = 0.0
        self._leg_has_tokens = self._client_lags = self._has_ended = False

    @abstractmethod
    def _new_reader(self, leg: Leg) -> LegReader: ...

    @abstractmethod
    def _tell(self, news: commands.News) -> None: ...

    @abstractmethod
    def _requeue(self, kept_tokens: int) -> None: ...

    @abstractmethod
    def _ended(self, status: int, end: commands.End) -> None:
        """It must end the client's answer too."""

    def _headers(self) -> dict[str, str]:
        return {}

    def _faulted(self, fault: Fault) -> bool:
        """Returns whether the backend is to blame."""
        return True

    def _grace(self, now: float) -> tuple[float, float]:
        """How long ago a token took the shortcut, and the extra time that the leg may be silent."""
        return now, 0.0

    def feed(self, event: events.Event) -> None:
        if self._has_ended:
            return
        try:
            for command in self._life.handle(event):
                self._carry_out(command)
            if self._reader:
                self._reader.offer(self._life.shortcut())
        except Exception as error:
            self._fail_by_our_fault(error)

    def give_up(self, refusal: Refusal) -> None:
        self.feed(events.GaveUp(refusal))

    def client_left(self) -> None:
        self.feed(events.HungUp())

    def client_lags(self, lagging: bool) -> None:
        self._heard, self._client_lags = monotonic(), lagging
        self._pause_leg()

    def check_clocks(self, now: float, paused: float) -> None:
        """This process has just been `paused` for that long, which is nobody else's silence."""
        self._client.keep_alive(now)
        if not (self._leg or self._life.state in (State.FILLING, State.PREPARING)):
            return
        since_token, extra = self._grace(now)
        if paused:
            self._heard = min(max(self._heard, now - since_token) + paused, now)
        timeouts, silence = self._services.settings.timeouts, now - self._heard
        if self._client_lags:
            if silence > timeouts.slow_reader:
                self.give_up(slow_reader())
            return
        limit = timeouts.between_tokens if self._leg_has_tokens else timeouts.first_token + extra
        if not self._server.up:
            limit = min(limit, _SILENT_WHILE_DOWN)
        if min(silence, since_token) > limit:
            self.feed(events.LegFailed(Fault.TIMEOUT))

    def _carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.Send():
                self._client.write(command.events)
            case commands.CountTokens():
                self._count_tokens(command)
            case commands.Repeated():
                self._tell(command)
                self._heard = monotonic()
            case Leg(purpose=Purpose.ANSWER | Purpose.EXPORT):
                self._open_leg(command)
            case Leg():
                self._ask(command)
            case commands.CloseLeg():
                self._close_leg(command.ran_to_its_end)
            case commands.End():
                self._end(command)
            case commands.FreeLease():
                self._services.cluster.leases.free(command.lease)
            case commands.Retry():
                self._retry(command)
            case _:
                self._tell(command)

    def _open_leg(self, leg: Leg) -> None:
        self.legs.append(leg.backend)
        self._leg = leg
        self._turn_to(leg.backend)
        self._reader, pool = self._new_reader(leg), self._server.pool
        headers, resend = {**leg.headers, **self._headers()}, not leg.claims_lease
        self._exchange = pool.request(leg.method, leg.path, leg.body, self._reader, headers, resend)
        leg.body = b""

    def _close_leg(self, ran_to_its_end: bool) -> None:
        self._stop_waiting()
        if self._reader and self._exchange:
            self._reader.closed, self._reader.shortcut = True, None
            self._retry_after = self._exchange.retry_after
            self._exchange.let_go() if ran_to_its_end else self._exchange.close()
        self._leg = self._reader = self._exchange = None
        self._leg_has_tokens = False

    def _count_tokens(self, news: commands.CountTokens) -> None:
        self._tell(news)
        self._leg_has_tokens = True
        if self._client_lags:
            self._pause_leg()  # It may have been opened while the client lagged.
        else:
            self._heard = monotonic()

    def _pause_leg(self) -> None:
        if self._exchange and self._leg and self._leg.purpose is Purpose.ANSWER:
            self._exchange.pause(self._client_lags)

    def _turn_to(self, backend: str) -> None:
        self._server, self._heard = self._servers[backend], monotonic()

    def _ask(self, leg: Leg) -> None:
        leg.headers = {**leg.headers, **self._headers()}
        if leg.purpose is Purpose.PULL_EXPORT:
            reply = self._call_unbooked(leg)
        else:
            reply = call(self._server.client, leg)
        self._wait_for(reply, lambda reply: self.feed(events.Replied(reply)))

    async def _call_unbooked(self, leg: Leg) -> Reply:
        """The scheduler has the request on another backend, and a drain must wait for this."""
        if (server := self._servers.get(leg.backend)) is None:
            return Reply(fault=Fault.UNREACHABLE)
        self._services.cluster.leg_opened(leg.backend)
        try:
            return await call(server.client, leg)
        finally:
            self._services.cluster.leg_closed(leg.backend)

    def _retry(self, retry: commands.Retry) -> None:
        def waited(refusal: Refusal | None) -> None:
            self.give_up(refusal) if refusal else self._requeue(retry.kept_tokens)

        if (cause := retry.cause) is None:
            return self._requeue(retry.kept_tokens)
        server = self._server
        if isinstance(cause, Fault) and self._faulted(cause):
            self._retries.blame(cause, server)
        self._wait_for(
            self._retries.wait(cause, server, retry.kept_tokens, self._retry_after), waited
        )

    def _end(self, end: commands.End) -> None:
        self._has_ended = True
        self._close_leg(ran_to_its_end=False)
        status = (
            CLIENT_LEFT if self._life.client_left else end.refusal.status if end.refusal else 200
        )
        if status == 200:
            self._retries.succeeded_on(self._server)
        self._ended(status, end)

    def _wait_for(self, waiting: Awaitable[Any], then: Callable[[Any], None]) -> None:
        def done(future: asyncio.Future[Any]) -> None:
            if future is self._waiting and not future.cancelled():
                self._waiting = None
                try:
                    then(future.result())
                except Exception as error:
                    self._fail_by_our_fault(error)

        self._stop_waiting()
        self._waiting = asyncio.ensure_future(waiting)
        self._waiting.add_done_callback(done)

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None

    def _fail_by_our_fault(self, error: Exception) -> None:
        """Commands may have been lost, so the life cycle cannot be trusted to end it."""
        report_bug("A request could not be carried on", error)
        if not self._has_ended:
            self._end(commands.End(None, our_failure()))

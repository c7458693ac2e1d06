"""Builds and wires the gateway, and shuts it down."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from time import monotonic
from uuid import uuid4

from opentelemetry.sdk.trace import TracerProvider

from gateway.api.completions import Completions
from gateway.api.routes import build_api
from gateway.api.server import HttpServer
from gateway.config import Settings
from gateway.errors import UsageError
from gateway.live import upkeep
from gateway.live.driver import Driver
from gateway.live.fleet import Fleet
from gateway.live.status import Status
from gateway.relay.poison import Quarantine
from gateway.relay.runner import Services
from gateway.state.base import MemoryStore, SlackStore
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.request_log import RequestLog
from gateway.telemetry.spans import provider_from_environment

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, settings: Settings, tracing: TracerProvider | None = None) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.driver = Driver(settings)
        self.fleet = Fleet(settings, self.driver, self.metrics)
        self.status = Status(self.driver, self.fleet, replica=uuid4().hex[:12])
        self._store = _open_store(settings)
        self._request_log = None
        if settings.request_log:
            self._request_log = RequestLog(settings.request_log, self.metrics.dropped_log_lines.inc)
        services = Services(settings, self.driver, self.fleet, Quarantine())
        tracer = tracing.get_tracer("taichi-gateway") if tracing else None
        self._completions = Completions(services, self.metrics, tracer, self._log_request)
        self.asgi = build_api(
            settings, self._completions, self.fleet, self.status, self._store, self.metrics
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        for backend in self.settings.backends:
            self.fleet.add(backend)
        tasks = [
            asyncio.create_task(upkeep.publish_slack(self.status, self._store)),
            asyncio.create_task(upkeep.keep_house(self.driver, self.fleet, self.status)),
        ]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2)
            await self.fleet.close()
            await self._store.close()
            if self._request_log:
                self._request_log.close()

    async def finish_streams(self) -> None:
        """Takes no new work and lets the rest end. What is left at the deadline gets an error."""
        self._completions.accepting = False
        deadline = monotonic() + self.settings.timeouts.shutdown
        if self.driver.requests:
            log.info("Shutting down once %d requests have ended", len(self.driver.requests))
        try:
            while self.driver.requests and monotonic() < deadline:
                await asyncio.sleep(0.05)
        finally:
            for request in list(self.driver.requests.values()):
                request.shut_down()

    def _log_request(self, record: RequestRecord) -> None:
        if self._request_log:
            self._request_log.add(record)


def _open_store(settings: Settings) -> SlackStore:
    if settings.redis is None:
        return MemoryStore()
    from gateway.state.redis_store import RedisStore

    try:
        return RedisStore(settings.redis.get_secret_value(), settings.fleet)
    except (ValueError, TypeError):
        raise UsageError("redis: the URL has an option that Redis does not take") from None


async def serve(settings: Settings, listener: socket.socket) -> None:
    tracing = provider_from_environment()
    gateway = Gateway(settings, tracing)
    host, port = listener.getsockname()[:2]
    log.info("Serving on %s:%d with the %s policy", host, port, settings.policy)
    if len(settings.backends) == 1:
        log.info("With a single backend there is nowhere to hand off to, so requests are pinned")
    if not settings.api_keys and not host.startswith(("127.", "::1")):
        log.warning("Listening beyond loopback with no --api-key: anyone who can connect is served")
    async with gateway.running():
        server = HttpServer(gateway.asgi, settings.timeouts.client_idle)
        await server.serve_until_signal(listener, gateway.finish_streams)
    if tracing:
        with suppress(Exception):
            tracing.shutdown()

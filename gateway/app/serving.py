"""Serves one replica until it is told to stop."""

import asyncio
import logging
import socket
from contextlib import suppress

from gateway.app.gateway import Gateway
from gateway.app.reloading import Reloader
from gateway.app.watching import Watcher
from gateway.app.workers import Worker, shared_port
from gateway.config import Settings
from gateway.config.tls import server_context
from gateway.http.server import HttpServer, listen
from gateway.telemetry.spans import provider_from_environment, stop_tracing

_PATIENCE_AT_START = 10.0

log = logging.getLogger(__name__)


def announce(settings: Settings, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Serving on %s:%d with the %s policy", host, port, settings.policy)
    if len(settings.backends) == 1 and not (settings.discovery.file or settings.discovery.dns):
        log.info("With a single backend there is nowhere to hand off to, so requests are pinned")
    if settings.is_open_to_anyone:
        log.warning("Listening beyond loopback with --no-auth: anyone who can connect is served")


async def serve(source: Watcher | Worker, listener: socket.socket | None = None) -> None:
    """`source` gives the settings, now and when they change. A worker opens its own listener."""
    settings, tracing = source.settings, provider_from_environment()
    store = source.store if isinstance(source, Worker) else None
    gateway, timeouts = Gateway(settings, tracing, store), settings.timeouts
    tls = server_context(settings.tls)
    server = HttpServer(gateway.asgi, timeouts.client_idle, timeouts.request_head, tls)
    async with gateway.running():
        reloading = asyncio.create_task(source.run(Reloader(gateway, server)))
        listener = listener or await _join(gateway)
        await server.serve_until_signal(listener, gateway.finish_streams)
        reloading.cancel()
    if tracing:
        stop_tracing(tracing)


async def _join(gateway: Gateway) -> socket.socket:
    """No balancer asks a worker whether it is ready, so it listens only once it can answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_AT_START):
            while not gateway.has_looked_around:
                await asyncio.sleep(0.02)
    return listen(gateway.settings.host, shared_port(), shared=True)

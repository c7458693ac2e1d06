"""Serves one replica until it is told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gateway.api.server import HttpServer, listen
from gateway.app.gateway import Gateway
from gateway.app.reloading import Reloader, warn_if_open
from gateway.app.workers import Worker
from gateway.config import Settings
from gateway.config.tls import server_context
from gateway.telemetry.spans import provider_from_environment

_PATIENCE_AT_START = 10.0

log = logging.getLogger(__name__)


def announce(settings: Settings, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Serving on %s:%d with the %s policy", host, port, settings.policy)
    if len(settings.backends) == 1 and not (settings.discovery.file or settings.discovery.dns):
        log.info("With a single backend there is nowhere to hand off to, so requests are pinned")
    warn_if_open(settings)


async def serve(
    settings: Settings,
    where: socket.socket | Worker,
    load: Callable[[], Settings],
    file: Path | None,
) -> None:
    """`load` reads the settings again, from `file` among other places."""
    tracing = provider_from_environment()
    store = where.store if isinstance(where, Worker) else None
    gateway, timeouts = Gateway(settings, tracing, store), settings.timeouts
    tls = server_context(settings.tls)
    server = HttpServer(gateway.asgi, timeouts.client_idle, timeouts.request_head, tls)
    async with gateway.running():
        listener = await _join(gateway, where) if isinstance(where, Worker) else where
        reloading = asyncio.create_task(Reloader(gateway, server, load, file).watch())
        await server.serve_until_signal(listener, gateway.finish_streams)
        reloading.cancel()
    if tracing:
        with suppress(Exception):
            tracing.shutdown()


async def _join(gateway: Gateway, worker: Worker) -> socket.socket:
    """No balancer asks a worker whether it is ready, so it listens only once it can answer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_AT_START):
            while not gateway.has_looked_around:
                await asyncio.sleep(0.02)
    return listen(worker.host, worker.port, shared=True)

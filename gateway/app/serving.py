"""Serves one replica until it is told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gateway.api.server import HttpServer
from gateway.app.gateway import Gateway
from gateway.app.reloading import Reloader
from gateway.config import Settings
from gateway.config.tls import server_context
from gateway.state.base import Store
from gateway.telemetry.spans import provider_from_environment

log = logging.getLogger(__name__)


def announce(settings: Settings, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    log.info("Serving on %s:%d with the %s policy", host, port, settings.policy)
    if len(settings.backends) == 1 and not (settings.discovery.file or settings.discovery.dns):
        log.info("With a single backend there is nowhere to hand off to, so requests are pinned")
    if settings.is_open_to_anyone:
        log.warning("Listening beyond loopback with no --api-key: anyone who can connect is served")


async def serve(
    settings: Settings,
    listener: socket.socket,
    load: Callable[[], Settings],
    file: Path | None,
    store: Store | None = None,
) -> None:
    """`load` reads the settings again, from `file` among other places."""
    tracing = provider_from_environment()
    gateway, timeouts = Gateway(settings, tracing, store), settings.timeouts
    tls = server_context(settings.tls)
    server = HttpServer(gateway.asgi, timeouts.client_idle, timeouts.request_head, tls)
    async with gateway.running():
        reloading = asyncio.create_task(Reloader(gateway, server, load, file).watch())
        await server.serve_until_signal(listener, gateway.finish_streams)
        reloading.cancel()
    if tracing:
        with suppress(Exception):
            tracing.shutdown()

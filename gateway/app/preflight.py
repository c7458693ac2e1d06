"""Tries what settings name, so that a mistake is one clear error before anything changes."""

from gateway.app.gateway import open_store
from gateway.backends import discovery
from gateway.config import Settings
from gateway.config.tls import client_context, server_context
from gateway.telemetry.request_log import open_log
from gateway.telemetry.spans import otlp_protocol


def preflight(settings: Settings) -> None:
    server_context(settings.tls)
    if settings.backend_tls.cert or settings.backend_tls.ca:
        client_context(settings.backend_tls)
    if settings.discovery.file:
        discovery.from_file(settings.discovery.file)
    # Closing a pipe would end its reader.
    if settings.request_log and not settings.request_log.is_fifo():
        open_log(settings.request_log).close()
    open_store(settings)
    otlp_protocol()

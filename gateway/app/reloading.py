"""Puts new settings in force in a running replica, or says why they are not."""

import asyncio
import logging
from contextlib import suppress
from time import time

from gateway.app.gateway import Gateway
from gateway.config import Settings
from gateway.config.tls import client_context, server_context
from gateway.errors import UsageError
from gateway.http.server import HttpServer
from gateway.telemetry.record import AdminRecord

log = logging.getLogger(__name__)


class Reloader:
    def __init__(self, gateway: Gateway, server: HttpServer) -> None:
        self._gateway, self._server = gateway, server

    async def apply(self, new: Settings, need_a_restart: list[str]) -> None:
        gateway = self._gateway
        context = await asyncio.to_thread(server_context, new.tls)
        client_context.cache_clear()
        if new.backend_tls.cert or new.backend_tls.ca:
            await asyncio.to_thread(client_context, new.backend_tls)
        gateway.reconfigure(new)
        self._server.reconfigure(new.timeouts.client_idle, new.timeouts.request_head, context)
        if need_a_restart:
            log.warning("A change of %s takes a restart", ", ".join(need_a_restart))
        log.info("Reloaded the config; the policy is %s", new.policy)
        gateway.metrics.config_behind.set(0)
        gateway.metrics.reloads.labels("applied").inc()
        gateway.request_log.add(AdminRecord(timestamp=round(time(), 4), action="reload"))

    def refused(self, error: Exception) -> None:
        gateway = self._gateway
        if isinstance(error, UsageError):
            log.error(
                "The old config stays in force, because the new one cannot be used: %s", error
            )
        else:
            log.error("The reload failed", exc_info=error)
        # The signal may have come from a rotation, which must not wait for a good config.
        with suppress(UsageError):
            gateway.request_log.reopen(gateway.settings.request_log)
        gateway.metrics.reloads.labels("failed").inc()
        gateway.metrics.config_behind.set(1)

    def use_keys_of(self, new: Settings) -> None:
        """This needs no file, so a removed key stops working even if the rest has to wait."""
        self._gateway.use_keys_of(new)

"""Reads the settings again on SIGHUP, and when a file that they come from changes."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import time

from gateway.api.server import HttpServer
from gateway.app.gateway import Gateway
from gateway.app.preflight import preflight
from gateway.config import Settings
from gateway.config.tls import client_context, server_context
from gateway.errors import UsageError
from gateway.telemetry.record import AdminRecord

NEED_A_RESTART = ("host", "port", "workers", "redis", "fleet")
_POLL = 0.5

log = logging.getLogger(__name__)


class Reloader:
    def __init__(
        self, gateway: Gateway, server: HttpServer, load: Callable[[], Settings], file: Path | None
    ) -> None:
        self._gateway, self._server, self._load, self._file = gateway, server, load, file
        self._asked = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._asked.set)

    async def watch(self) -> None:
        loaded = seen = await asyncio.to_thread(self._stamps)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL)
            before, seen = seen, await asyncio.to_thread(self._stamps)
            # A file that is still changing may be half written.
            if self._asked.is_set() or before == seen != loaded:
                self._asked.clear()
                loaded = seen
                await self._reload()

    def _stamps(self) -> list[tuple[int, int, int] | None]:
        settings = self._gateway.settings
        paths = (
            self._file,
            *(path for tls in (settings.tls, settings.backend_tls) for _, path in tls),
        )
        return [_stamp(path) for path in paths if path]

    async def _reload(self) -> None:
        gateway, old = self._gateway, self._gateway.settings
        try:
            new = await asyncio.to_thread(self._load)
            if bool(new.tls.cert) != bool(old.tls.cert):
                raise UsageError("tls: cannot be turned on or off without a restart")
            client_context.cache_clear()
            await asyncio.to_thread(preflight, new)
            context = await asyncio.to_thread(server_context, new.tls)
            kept = {name: getattr(old, name) for name in NEED_A_RESTART}
            gateway.reconfigure(new.model_copy(update=kept))
        except UsageError as error:
            log.error("The old config stays in force, because the new one is wrong: %s", error)
            return gateway.metrics.reloads.labels("failed").inc()
        self._server.reconfigure(new.timeouts.client_idle, new.timeouts.request_head, context)
        if changed := [name for name in kept if getattr(new, name) != kept[name]]:
            log.warning("A change of %s takes a restart", ", ".join(changed))
        log.info("Reloaded the config; the policy is %s", new.policy)
        warn_if_open(gateway.settings)
        gateway.metrics.reloads.labels("applied").inc()
        gateway.request_log.add(AdminRecord(timestamp=round(time(), 4), action="reload"))


def warn_if_open(settings: Settings) -> None:
    if settings.is_open_to_anyone:
        log.warning("Listening beyond loopback with no --api-key: anyone who can connect is served")


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """Kubernetes swaps a symbolic link, which shows as another inode."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size

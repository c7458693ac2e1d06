"""Reads the settings again on SIGHUP, and when any file that they came from changes."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Protocol

from gateway.config import Settings
from gateway.config.reading import Stamps, noting_files, stamp
from gateway.errors import UsageError
from gateway.live.background import repeat

NEED_A_RESTART = ("host", "port", "workers", "redis", "fleet", "batches")
_POLL = 0.5
# What stopped a reload can pass with no file changing: a missing folder, or no descriptor free.
RETRY = 3.0


class Follower(Protocol):
    async def apply(self, new: Settings, need_a_restart: list[str]) -> None:
        """`new` keeps the old values of the settings that `need_a_restart`."""

    def refused(self, error: Exception) -> None:
        """The last good settings stay, for now."""


class Watcher:
    def __init__(self, load: Callable[[], Settings]) -> None:
        """Reads the settings for the first time."""
        # The files as the last try read them, and as the last look saw them.
        self._tried: Stamps = {}
        with noting_files(self._tried):
            self.settings, self._load = load(), load
        self._seen = self._tried
        self._problem, self._retry_at = "", inf
        self._asked = asyncio.Event()

    async def run(self, follower: Follower) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._asked.set)
        await repeat(lambda: self._look(follower), lambda: 0)

    async def _look(self, follower: Follower) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._asked.wait(), _POLL)
        asked, before = self._asked.is_set(), self._seen
        self._asked.clear()
        self._seen = await asyncio.to_thread(lambda: {path: stamp(path) for path in self._tried})
        # A file that is still changing may be half written.
        settled = self._seen == before
        news = asked or (settled and self._seen != self._tried)
        if news or (settled and monotonic() > self._retry_at):
            try:
                await self._reload(follower)
                self._retry_at = inf
            except Exception as error:
                self._retry_at = monotonic() + RETRY
                if news or str(error) != self._problem:
                    self._problem = str(error)
                    follower.refused(error)

    async def _reload(self, follower: Follower) -> None:
        old, self._tried = self.settings, {}
        with noting_files(self._tried):
            new = await asyncio.to_thread(self._load)
        _require_as_closed(old, new)
        held = [name for name in NEED_A_RESTART if getattr(new, name) != getattr(old, name)]
        new = new.model_copy(update={name: getattr(old, name) for name in held})
        await follower.apply(new, held)
        self.settings = new


def _require_as_closed(old: Settings, new: Settings) -> None:
    """A file that was cut short is often still valid, and only lacks what came last."""
    if bool(new.tls.cert) != bool(old.tls.cert):
        raise UsageError("tls: cannot be turned on or off without a restart")
    if old.tls.ca and not new.tls.ca:
        raise UsageError("tls.ca: is gone; asking for no client certificate takes a restart")
    if old.needs_client_key and not new.needs_client_key:
        raise UsageError("api_keys and tenants: are gone; serving with no key takes a restart")
    revoked = {key.hash for key in old.client_keys() if key.revoked}
    for key in new.client_keys():
        if key.hash in revoked and "revoked" not in key.model_fields_set:
            raise UsageError("revoked: is gone from a key; write revoked: false to let it in again")

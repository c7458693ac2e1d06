"""Tells a deployment's own replicas from those of another that shares its Redis.

A `fleet` name settles it. With none, two replicas belong together if they have the same admin key
or list the same backend. Either can change while the other holds them together.
"""

import socket
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from heapq import nsmallest
from time import monotonic

from gateway.backends.server import Server
from gateway.config import Settings
from gateway.config.settings import DEFAULT_FLEET, MAX_BACKENDS
from gateway.config.values import is_loopback

# Replicas do not all see a new key or a restarted backend at once, so a mark is kept this long.
KEPT_SECONDS = 600.0
# Lists that differ a little still have most of their lowest few marks in common.
_BACKENDS_MARKED, _MOST_MARKS = 4, 16


class Deployment:
    def __init__(self, settings: Settings) -> None:
        self.marks: list[int] = []
        self._is_named = settings.fleet != DEFAULT_FLEET
        self._kept_until: dict[int, float] = {}
        self.update(settings, ())

    def update(self, settings: Settings, listed: Iterable[Server]) -> None:
        """`listed` leaves out what /admin has added, with which anyone could claim another's."""
        if self._is_named:
            return
        reached = [server.facts for server in listed]
        current = nsmallest(
            _BACKENDS_MARKED, {_of_backend(f.address, f.started) for f in reached if f.address}
        )
        if settings.admin_key:
            current.append(_mark("admin", settings.admin_key.get_secret_value()))
        now = monotonic()
        kept = self._kept_until | dict.fromkeys(current, now + KEPT_SECONDS)
        newest = sorted(kept, key=kept.__getitem__)[-_MOST_MARKS:]
        self._kept_until = {mark: kept[mark] for mark in newest if kept[mark] > now}
        self.marks = list(self._kept_until)

    def includes(self, marks: list[int]) -> bool:
        return self._is_named or not self._kept_until.keys().isdisjoint(marks)

    def own_keys(self, key: str) -> list[str]:
        """Where it stores a record that no other deployment may share."""
        return [key] if self._is_named else [f"{key}:{mark:016x}" for mark in self.marks]


@lru_cache(maxsize=2 * MAX_BACKENDS)
def _of_backend(address: tuple[str, int], started: float | None) -> int:
    """Two networks can have the same address, so its process's start is a part of it too."""
    return _mark(address, started, is_loopback(address[0]) and socket.gethostname())


def _mark(*parts: object) -> int:
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest())

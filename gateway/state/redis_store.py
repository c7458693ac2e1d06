"""Slack in Redis: one expiring value for each replica, since a write per token costs too much."""

import asyncio
import logging
from contextlib import suppress

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from gateway.state.base import Snapshot

EXPIRY_MS = 5000
_TIMEOUT = 1.0
_FAILURES = (RedisError, OSError, TimeoutError)

log = logging.getLogger(__name__)


class RedisStore:
    def __init__(self, url: str, fleet: str) -> None:
        self.degraded = False
        self._redis = Redis.from_url(url, socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT)
        self._prefix = f"taichi:v1:{fleet}:slack:"
        self._key: str | None = None

    async def publish(self, snapshot: Snapshot) -> None:
        self._key = self._prefix + snapshot.replica
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._redis.set(self._key, msgspec.json.encode(snapshot), px=EXPIRY_MS)
        except _FAILURES as error:
            if not self.degraded:
                log.warning("Redis cannot be written (%s); serving goes on", type(error).__name__)
            self.degraded = True
        else:
            if self.degraded:
                log.info("Redis can be written again")
            self.degraded = False

    async def snapshots(self) -> list[Snapshot]:
        found: list[Snapshot] = []
        with suppress(*_FAILURES):
            async with asyncio.timeout(_TIMEOUT):
                async for key in self._redis.scan_iter(match=f"{self._prefix}*", count=1000):
                    with suppress(msgspec.DecodeError):
                        value = await self._redis.get(key)
                        found.append(msgspec.json.decode(value or b"", type=Snapshot))
        return found

    async def close(self) -> None:
        with suppress(*_FAILURES):
            async with asyncio.timeout(_TIMEOUT):
                if self._key and not self.degraded:
                    await self._redis.delete(self._key)
                await self._redis.aclose()

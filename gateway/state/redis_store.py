"""The store in Redis. Commands wait in an outbox, so that no caller waits for a connection."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from time import monotonic
from typing import Any

from redis.exceptions import RedisError

from gateway.state.base import PATIENCE
from gateway.state.quota import STREAM_SECONDS, Balance, Spend
from gateway.state.redis_url import IS_A_CLUSTER, connect, from_a_cluster

TIMEOUT = 1.0
_RETRY = 0.25
_MOST_WAITING = 50_000
_FAILURES = (RedisError, OSError, TimeoutError)
_QUOTA = files(__package__).joinpath("quota.lua").read_text()

log = logging.getLogger(__name__)

_Command = tuple[tuple[Any, ...], asyncio.Future[Any] | None, Callable[[Any], Any] | None]


class RedisStore:
    shared = True

    def __init__(self, url: str, fleet: str) -> None:
        self.degraded = False
        self._redis = connect(url, TIMEOUT)
        self._prefix = f"taichi:v1:{fleet}:"
        # Channels belong to the whole server, not to a database.
        database = self._redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"{self._prefix}replicas:v2:{database}"
        self._outbox: list[_Command] = []
        self._wake = asyncio.Event()
        self._sent_at: float | None = None
        self._deaf = False

    async def run(self, on_message: Callable[[bytes], object]) -> None:
        await asyncio.gather(self._send_all(), self._listen(on_message))

    def broadcast(self, message: bytes) -> None:
        self._add(("PUBLISH", self._channel, message))

    def put(self, key: str, value: bytes, seconds: float) -> None:
        self._add(("SET", self._prefix + key, value, "PX", int(seconds * 1000)))

    def delete(self, key: str) -> None:
        self._add(("DEL", self._prefix + key))

    def get(self, key: str) -> asyncio.Future[bytes | None]:
        return self._ask(("GET", self._prefix + key), None, waits=True)

    def spend(self, spend: Spend) -> asyncio.Future[Balance | None]:
        keys = [f"{self._prefix}{kind}:{spend.account}" for kind in ("quota", "streams")]
        arguments = spend.action, *spend.limits, spend.tokens, STREAM_SECONDS, *spend.streams
        is_behind = self._sent_at and monotonic() - self._sent_at > PATIENCE
        return self._ask(("EVAL", _QUOTA, 2, *keys, *arguments), _balance, waits=not is_behind)

    async def close(self) -> None:
        with suppress(Exception):
            async with asyncio.timeout(TIMEOUT):
                if not self.degraded:
                    await self._send_outbox()
                await self._redis.aclose()

    def _add(self, command: tuple[Any, ...]) -> None:
        if not self.degraded and len(self._outbox) < _MOST_WAITING:
            self._outbox.append((command, None, None))
            self._wake.set()

    def _ask(
        self, command: tuple[Any, ...], read: Callable[[Any], Any] | None, waits: bool
    ) -> asyncio.Future[Any]:
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if self.degraded or not waits:
            self._add(command)
            future.set_result(None)
        else:
            self._outbox.append((command, future, read))
            self._wake.set()
        return future

    async def _send_all(self) -> None:
        while not _is_cancelled():
            try:
                if self.degraded:
                    await asyncio.sleep(_RETRY)
                    self._outbox.append((("SET", f"{self._prefix}probe", 1, "PX", 1), None, None))
                else:
                    await self._wake.wait()
                await self._send_outbox()
                if self.degraded and not self._deaf:
                    log.info("Redis can be used again")
                    self.degraded = False
            except Exception as error:
                self._fail(error)

    async def _send_outbox(self) -> None:
        self._wake.clear()
        batch, self._outbox, self._sent_at = self._outbox, [], monotonic()
        replies: list[Any] = [None] * len(batch)
        try:
            pipeline = self._redis.pipeline(transaction=False)
            for command, _, _ in batch:
                pipeline.execute_command(*command)
            async with asyncio.timeout(TIMEOUT):
                raw = await pipeline.execute()
            pairs = zip(batch, raw, strict=True)
            replies = [read(reply) if read and reply else reply for (_, _, read), reply in pairs]
        finally:
            self._sent_at = None
            _resolve(batch, replies)

    async def _listen(self, on_message: Callable[[bytes], object]) -> None:
        while not _is_cancelled():
            try:
                async with self._redis.pubsub() as channel:
                    await channel.subscribe(self._channel)
                    # We hear ourselves, so silence means that the connection is dead.
                    while not _is_cancelled() and (
                        message := await channel.get_message(timeout=2 * TIMEOUT)
                    ):
                        self._deaf = False
                        if message["type"] == "message":
                            on_message(message["data"])
            except Exception as error:
                self._deaf = True
                self._fail(error)
                await asyncio.sleep(_RETRY)

    def _fail(self, error: Exception) -> None:
        if not self.degraded:
            # Its own message would quote the command.
            cause = IS_A_CLUSTER if from_a_cluster(error) else type(error).__name__
            unexpected = None if isinstance(error, _FAILURES) else error
            log.warning("Redis cannot be used (%s); serving goes on", cause, exc_info=unexpected)
        self.degraded = True
        _resolve(self._outbox, [None] * len(self._outbox))
        self._outbox = []
        self._wake.set()


def _is_cancelled() -> bool:
    """redis-py sends under `asyncio.wait_for`, which on Python 3.11 can swallow a cancellation."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


def _resolve(batch: list[_Command], replies: list[Any]) -> None:
    for (_, future, _), reply in zip(batch, replies, strict=True):
        if future and not future.done():
            future.set_result(reply)


def _balance(reply: list[Any]) -> Balance:
    return Balance(reply[0].decode(), float(reply[1]), float(reply[2]))

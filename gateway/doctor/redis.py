"""Redis can be reached, and lets us do all that the replicas do."""

import asyncio
from time import monotonic

from redis.exceptions import AuthenticationError, NoPermissionError, ReadOnlyError, RedisError

from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.state.base import PATIENCE
from gateway.state.redis_url import IS_A_CLUSTER, connect, from_a_cluster

_TIMEOUT = 3.0


async def check(settings: Settings) -> Finding:
    if settings.redis is None:
        return Finding("skipped", "redis", "--redis", "not set, so run one gateway only")
    client = connect(settings.redis.get_secret_value(), _TIMEOUT)
    key = f"taichi:v1:{settings.fleet}:probe"
    try:
        async with asyncio.timeout(2 * _TIMEOUT), client, client.pubsub() as channel:
            await client.set(key, 1, px=1)
            # A tenant's limits take two keys in one script, which a cluster does not allow.
            script = "return redis.call('TIME')", 2, f"{key}:a", f"{key}:b"
            await client.execute_command("EVAL", *script)  # type: ignore[no-untyped-call]
            await channel.subscribe(key)
            seconds = _TIMEOUT
            # The first also opens a connection.
            for _ in range(5):
                began = monotonic()
                await client.publish(key, "")
                seconds = min(seconds, monotonic() - began)
    except (RedisError, OSError, TimeoutError) as error:
        cause = IS_A_CLUSTER if from_a_cluster(error) else f"{type(error).__name__}: {error}"
        return Finding("failed", "redis", "--redis", cause, _fix(error))
    detail = f"it answers in {seconds * 1e3:.1f} ms"
    if seconds > PATIENCE / 10:
        return Finding("warning", "redis", "--redis", detail, "Run it in the gateways' own zone.")
    return Finding("ok", "redis", "--redis", detail)


def _fix(error: Exception) -> str:
    if from_a_cluster(error):
        return "Use one Redis with cluster mode off, with Sentinel if it must fail over."
    if isinstance(error, ReadOnlyError):
        return "It is a replica. Name the primary, or use redis+sentinel://."
    if isinstance(error, NoPermissionError):
        return "Let its user have ~taichi:* &taichi:* +@read +@write +@pubsub +@scripting +time."
    if isinstance(error, AuthenticationError):
        return "Put its password in the URL, redis://:PASSWORD@HOST:6379, with a % in it as %25."
    return "Check its host and port. With TLS use rediss://, and ?ssl_ca_certs=FILE."

"""Redis can be reached, and lets us do all that the replicas do."""

import asyncio
from time import monotonic

from redis.exceptions import AuthenticationError, NoPermissionError, RedisError

from gateway.config import Settings
from gateway.doctor.findings import Finding
from gateway.state.base import PATIENCE
from gateway.state.redis_url import connect

_TIMEOUT = 3.0


async def check(settings: Settings) -> Finding:
    if settings.redis is None:
        return Finding("skipped", "redis", "--redis", "not set, so run one gateway only")
    client, key = (
        connect(settings.redis.get_secret_value(), _TIMEOUT),
        f"taichi:v1:{settings.fleet}:probe",
    )
    try:
        async with asyncio.timeout(2 * _TIMEOUT), client, client.pubsub() as channel:
            await client.set(key, 1, px=1)
            await client.execute_command("EVAL", "return redis.call('TIME')", 1, key)  # type: ignore[no-untyped-call]
            await channel.subscribe(key)
            began = monotonic()
            await client.publish(key, "")
            seconds = monotonic() - began
    except (RedisError, OSError, TimeoutError) as error:
        if isinstance(error, NoPermissionError):
            fix = "Let its user have ~taichi:* &taichi:* +@read +@write +@pubsub +@scripting +time."
        elif isinstance(error, AuthenticationError):
            fix = "Put its password in the URL: redis://:PASSWORD@HOST:6379."
        else:
            fix = "Check its host and port. With TLS use rediss://, and ?ssl_ca_certs=FILE."
        return Finding("failed", "redis", "--redis", f"{type(error).__name__}: {error}", fix)
    detail = f"it answers in {seconds * 1e3:.1f} ms"
    if seconds > PATIENCE / 10:
        return Finding("warning", "redis", "--redis", detail, "Run it in the gateways' own zone.")
    return Finding("ok", "redis", "--redis", detail)

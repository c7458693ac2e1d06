"""Slack in a real Redis."""

import asyncio
import json
import signal

import pytest
from redis.asyncio import Redis

from tests.support.stack import chat, eventually


async def stored(redis, condition):
    async with asyncio.timeout(20):
        while True:
            for key in await redis.keys("*"):
                if condition(value := json.loads(await redis.get(key))):
                    return key, value
            await asyncio.sleep(0.02)


async def test_every_live_requests_slack_is_there_and_expires(stack, start_redis):
    url, _ = start_redis()
    await stack.fleet(policy="taichi", redis=url, fleet="blue")
    body, headers = (
        chat("a secret", ignore_eos=True),
        {"x-request-id": "mine", "x-slo-class": "agent"},
    )
    running = asyncio.create_task(stack.post(body, headers=headers))
    async with Redis.from_url(url) as redis:
        key, first = await stored(redis, lambda v: v["requests"] and v["requests"][0]["tokens"] > 1)
        (request,) = first["requests"]
        assert key.decode() == f"taichi:v1:blue:slack:{first['replica']}" and first["version"] == 1
        assert (request["request_id"], request["slo_class"]) == ("mine", "agent")
        assert 0 < request["ttft_slack_ms"] < 3000 and "secret" not in str(first)
        assert 0 < await redis.pttl(key) <= 5000
        # It decodes far ahead of its SLO, so its slack grows.
        await stored(
            redis, lambda v: v["requests"][0]["tpot_slack_ms"] > request["tpot_slack_ms"] + 500
        )
        assert (await stack.admin("GET", "/slack")).json()[0]["requests"][0]["request_id"] == "mine"
        running.cancel()
        await stored(redis, lambda value: not value["requests"])


async def test_without_redis_the_same_runs_in_memory(stack):
    await stack.fleet()
    running = asyncio.create_task(stack.post(chat(ignore_eos=True)))
    async with asyncio.timeout(20):
        while not any(s["requests"] for s in (await stack.admin("GET", "/slack")).json()):
            await asyncio.sleep(0.02)
    running.cancel()


@pytest.mark.parametrize("how", ["frozen", "killed"])
async def test_redis_failing_fails_no_request_and_shows(stack, start_redis, how):
    url, server = start_redis()
    await stack.fleet(redis=url)

    async def until_degraded(value):
        async with asyncio.timeout(20):
            while (
                f"taichi_state_degraded {value}"
                not in (await stack.http.get(f"{stack.url}/metrics")).text
            ):
                assert (await stack.ask(chat(max_tokens=3))).finish_reason

    await until_degraded(0)
    server.send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGKILL)
    await until_degraded(1)
    if how == "frozen":
        server.send_signal(signal.SIGCONT)
    else:
        await eventually(lambda: server.poll() is not None)
        start_redis(int(url.rpartition(":")[2].removesuffix("/0")))
    await until_degraded(0)

"""A drain says that a backend is empty only when it knows."""

import asyncio
import signal

import pytest

from tests.support.engines import start_front
from tests.support.stack import chat, eventually, streamed

ENDLESS = streamed(chat(ignore_eos=True))


async def drain(stack, backend, wait="0"):
    response = await stack.admin("POST", f"/backends/{backend.name}/drain?wait={wait}")
    assert response.status_code == (200 if response.json()["empty"] else 202)
    return response.json()


async def never_empty_until(stack, backend, condition):
    def holds():
        report = stack.gateway.status.drain(backend.name)
        assert not report["empty"]
        return condition(report)

    await eventually(holds)


@pytest.mark.parametrize("noticed", [False, True])
async def test_while_redis_is_frozen_a_drain_is_never_empty(stack, start_redis, noticed):
    backend, (url, redis) = await stack.backend(), start_redis()
    other, _ = await stack.replicas([backend], url)
    await eventually(lambda: stack.gateway.status.drain(backend.name)["empty"])
    redis.send_signal(signal.SIGSTOP)
    try:
        asking = asyncio.create_task(stack.post(ENDLESS, other))
        await eventually(lambda: backend.core.calls)
        await eventually(lambda: not (noticed and stack.gateway.peers.names))
        report = await drain(stack, backend)
        assert not report["empty"] and "Redis" in report["unknown_because"]
    finally:
        redis.send_signal(signal.SIGCONT)
    await never_empty_until(stack, backend, lambda r: r["streams"] and not r["unknown_because"])
    asking.cancel()
    assert (await drain(stack, backend, "20s"))["empty"]


async def test_a_replica_that_falls_silent_is_unknown_for_a_while(stack, start_redis, monkeypatch):
    backend, (redis, _) = await stack.backend(), start_redis()
    await stack.replicas([backend], redis)
    cut_off, listening = stack.gateways
    cut_off.store.broadcast = cut_off.peers.heard = lambda message: None
    await eventually(lambda: not listening.peers.names)
    assert not (await drain(stack, backend))["empty"]
    await never_empty_until(stack, backend, lambda r: "has gone silent" in r["unknown_because"])
    await stack.start_gateway([backend.url], redis=redis, wait=False)
    await eventually(lambda: "has gone silent" in (stack.gateway.peers.why_unsure() or ""))
    monkeypatch.setattr("gateway.live.peers.UNKNOWN_FOR", 0.1)
    assert (await drain(stack, backend, "20s"))["empty"]


@pytest.mark.virtual_time
async def test_work_that_only_the_backends_metrics_show_is_waited_for(stack):
    (backend,) = await stack.fleet(1)
    asking = asyncio.create_task(stack.post(ENDLESS, backend.url))
    await eventually(lambda: backend.core.calls)
    assert "its own metrics" in (await drain(stack, backend))["unknown_because"]
    asking.cancel()
    await eventually(lambda: not backend.core.calls)
    assert (await drain(stack, backend))["empty"]


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_call_that_passes_through_counts_until_it_ends(stack, steady_redis, replicas):
    front = await start_front(stack)
    first, *_ = await stack.replicas([front], steady_redis(), replicas)
    front.instead["/rerank"] = released = asyncio.Event()
    body = {"query": "a", "documents": ["b"]}
    asking = asyncio.create_task(stack.http.post(f"{first}/rerank", json=body))
    await eventually(lambda: front.calls["/rerank"] and not stack.gateway.peers.why_unsure())
    assert not (await drain(stack, front, "1s"))["empty"]
    await never_empty_until(stack, front, lambda r: r["streams"] == 1 and not r["unknown_because"])
    released.set()
    assert (await asking).is_success and (await drain(stack, front, "20s"))["empty"]

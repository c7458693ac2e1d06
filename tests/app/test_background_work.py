"""What runs in the background says so when it meets the unexpected, and goes on."""

import asyncio
import json
import signal
from types import SimpleNamespace
from unittest.mock import AsyncMock

from gateway.app.watching import Watcher
from gateway.config import Settings
from gateway.state.hub import Hub, HubStore
from gateway.state.quota import Spend
from gateway.state.redis_store import RedisStore
from gateway.telemetry.record import AdminRecord
from gateway.telemetry.request_log import RequestLog
from tests.support.stack import eventually


async def test_reloading():
    results, errors = [Settings(), RuntimeError("a bug"), Settings(policy="aggregated")], []

    def load():
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    watcher, follower = Watcher(load), SimpleNamespace(apply=AsyncMock(), refused=errors.append)
    running = asyncio.create_task(watcher.run(follower))
    await asyncio.sleep(0)
    signal.raise_signal(signal.SIGHUP)
    await eventually(lambda: errors)
    signal.raise_signal(signal.SIGHUP)
    await eventually(lambda: watcher.settings.policy == "aggregated")
    running.cancel()
    assert list(map(str, errors)) == ["a bug"]


def test_the_request_log(tmp_path, caplog):
    dropped = []
    log = RequestLog(tmp_path / "log", lambda: dropped.append(1))
    for backend in ("\ud83d", "next"):
        log.add(AdminRecord(timestamp=0, action="drain", backend=backend))
    log.close()
    assert json.loads((tmp_path / "log").read_text())["backend"] == "next"
    assert dropped == [1] and "losing lines" in caplog.text


async def answers_again(store):
    async with asyncio.timeout(20):
        while await store.get("key") != b"value":
            store.put("key", b"value", 60)
            await asyncio.sleep(0.02)


async def test_redis_store(steady_redis, monkeypatch, caplog):
    store = RedisStore(steady_redis(), "default")
    running = asyncio.create_task(store.run(lambda _: None))
    await answers_again(store)
    monkeypatch.setattr("gateway.state.redis_store._QUOTA", "return 1")
    assert await asyncio.wait_for(store.spend(Spend("admit", "a", (1, 1, 1), [])), 10) is None
    await eventually(lambda: "TypeError" in caplog.text)
    await answers_again(store)
    running.cancel()
    await store.close()


async def test_the_workers_store(tmp_path, caplog):
    hub = await asyncio.start_unix_server(Hub().serve, tmp_path / "hub")
    store = HubStore(tmp_path / "hub")
    running = asyncio.create_task(store.run(lambda _: None))
    await answers_again(store)
    assert await asyncio.wait_for(store.spend(Spend("unknown", "a", (1, 1, 1), [])), 10) is None
    await answers_again(store)
    assert "will connect again" in caplog.text
    running.cancel()
    await store.close()
    hub.close()

"""Doctor names the real cause, and its advice works."""

import asyncio
from dataclasses import replace

import pytest
from redis import Redis

from gateway.config import Settings, validate
from gateway.doctor import agreement, chunk, reach, redis, transfer
from gateway.lab.processes import free_port
from gateway.state.redis_store import RedisStore
from tests.support.collector import wait_for
from tests.support.stack import QUICK, eventually


@pytest.fixture
def reached(stack):
    async def call(*backends, **each):
        listed = [{"url": backend.url} | each for backend in backends]
        settings = validate(Settings, {"backends": listed, "tokenizer": "none"})
        _, found = await reach.check(settings)
        for one in found:
            stack.callback(one.server.close)
        return settings, found

    return call


@pytest.mark.virtual_time
async def test_a_chat_model_that_times_out_is_not_taken_for_an_embedding_model(
    stack, reached, monkeypatch
):
    _, (one,) = await reached(backend := await stack.backend())
    monkeypatch.setattr("gateway.doctor.reached.PATIENCE", 0.2)
    backend.frozen = True
    finding = await chunk.check(one)
    backend.frozen = False
    assert "embedding" not in finding.fix and "stuck" in finding.fix
    assert "nothing came for 0.2 s" in finding.detail


@pytest.mark.virtual_time
async def test_a_backend_that_runs_one_sequence_is_given_no_chunk_size(stack, reached):
    profile = replace(QUICK, max_sequences=1, max_model_len=128)
    _, (one,) = await reached(await stack.backend(profile=profile))
    finding = await chunk.check(one)
    assert finding.status == "warning" and "one sequence at a time" in finding.fix


@pytest.mark.virtual_time
async def test_a_link_that_is_slower_than_computing_again(stack, reached):
    slow = replace(QUICK, link_gb_per_s=0.0125, max_model_len=128)
    settings, pair = await reached(*[await stack.backend(profile=slow) for _ in range(2)])
    pair[1].server.facts.exports = False
    (finding,) = await transfer.check(settings, pair)
    assert finding.status == "warning" and "too slow to pay" in finding.detail
    assert "RDMA" in finding.fix and "PID" in finding.fix


@pytest.mark.virtual_time
async def test_weights_at_two_paths_are_not_said_to_need_only_a_kv_group(stack, reached):
    backends = [await stack.backend(lease_seconds=0.0001) for _ in range(2)]
    for each in ({}, {"kv_group": "same"}):
        settings, pair = await reached(*backends, **each)
        pair[0].server.facts.models[pair[0].model]["root"] = "/elsewhere"
        if each:
            assert "enforce_handshake_compat" in (await transfer.check(settings, pair))[0].fix
        else:
            (fix,) = [found.fix for found in await agreement.check(settings, [pair]) if found.fix]
            assert "one path" in fix and "kv_group" not in fix


@pytest.mark.virtual_time
async def test_the_connector_that_it_advises_imports_safely(stack, reached):
    settings, pair = await reached(await stack.backend(), await stack.backend(connector=None))
    assert '"kv_role":"kv_consumer"' in (await transfer.check(settings, pair))[0].fix


@pytest.mark.parametrize(("slots", "database"), [(True, "0"), (True, "1"), (False, "0")])
async def test_a_redis_cluster(start_redis, caplog, slots, database):
    port = free_port()
    url, _ = start_redis(port, "--cluster-enabled", "yes", "--cluster-port", str(free_port()))
    if slots:
        with Redis(host="127.0.0.1", port=port) as client:
            client.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
            wait_for(lambda: client.cluster("info")["cluster_state"] == "ok")
    finding = await redis.check(validate(Settings, {"redis": url[:-1] + database}))
    assert finding.status == "failed" and "is a Redis Cluster" in finding.detail
    if not slots:
        store = RedisStore(url, "default")
        running = asyncio.create_task(store.run(lambda _: None))
        store.put("key", b"value", 1)
        await eventually(lambda: "is a Redis Cluster" in caplog.text)
        running.cancel()
        await store.close()


@pytest.mark.virtual_time
async def test_a_producer_is_said_to_take_no_kv(stack, reached):
    producer = await stack.backend(connector="nixl-producer")
    findings = await transfer.check(*await reached(producer, await stack.backend()))
    assert [(f.status, f.check) for f in findings] == [("warning", "connector"), ("ok", "transfer")]
    assert findings[0].subject == producer.name and "kv_consumer" in findings[0].fix

"""Two gateways on one real Redis."""

import asyncio
import signal
import time

import msgspec
import pytest
from redis.asyncio import Redis

from gateway.live.peers import SILENCE, Message, Peers
from tests.support.stack import ADMIN, chat, eventually, streamed

ENDLESS = streamed(chat("Go on " * 300, ignore_eos=True))


def ledgers(stack):
    return [gateway.status.fleets[0].scheduler.ledger for gateway in stack.gateways]


def draining(stack, backend):
    return [gateway.cluster.backend(backend.name).draining for gateway in stack.gateways]


async def test_each_books_the_others_streams_and_avoids_their_backend(stack, steady_redis):
    backends = [await stack.backend(), await stack.backend()]
    one, other = await stack.replicas(backends, steady_redis(), policy="aggregated")
    asking = asyncio.create_task(stack.post(ENDLESS, one))
    theirs = ledgers(stack)[1]
    await eventually(lambda: any(job.generated > 20 for job in theirs.jobs))
    busy, idle = sorted(backends, key=lambda backend: not backend.legs)
    assert theirs.backends[busy.name].decode_kv > 400
    for _ in range(4):
        await stack.ask(chat(max_tokens=2), other)
    assert (len(busy.legs), len(idle.legs)) == (1, 4)
    asking.cancel()


async def test_a_new_replica_learns_load_speed_and_prefixes(stack, steady_redis):
    backends, redis = [await stack.backend() for _ in range(3)], steady_redis()
    (first,) = await stack.replicas(backends, redis, count=1)
    for number in range(9):
        await stack.ask(streamed(chat(f"{number} more " * 900, max_tokens=20, ignore_eos=True)))
    asking = asyncio.create_task(stack.post(ENDLESS, first))
    await stack.start_gateway([backend.url for backend in backends], redis=redis)
    old, new = ledgers(stack)
    taught = [name for name, backend in old.backends.items() if backend.latency.learned]
    await eventually(lambda: new.jobs and all(new.backends[n].latency.learned for n in taught))
    assert taught
    await eventually(lambda: all(len(new.backends[name].prefixes) > 3 for name in taught))
    await eventually(
        lambda: [b.role for b in old.usable] == [new.backends[b.name].role for b in old.usable]
    )
    asking.cancel()


async def test_a_drain_or_an_added_backend_on_one_holds_on_all_and_after_a_restart(
    stack, steady_redis
):
    backends, redis = [await stack.backend(), await stack.backend()], steady_redis()
    one, _ = await stack.replicas(backends, redis, policy="aggregated")
    asking = asyncio.create_task(stack.post(ENDLESS, one))
    await eventually(lambda: stack.gateways[1].status.fleets[0].scheduler.ledger.jobs)
    await eventually(lambda: any(backend.legs for backend in backends))
    busy, added = next(b for b in backends if b.legs), await stack.backend()
    assert (await stack.admin("POST", f"/backends/{busy.name}/drain?wait=20s")).json()["empty"]
    assert (await stack.admin("POST", "/backends", json={"url": added.url})).status_code == 201
    await eventually(lambda: not busy.core.calls)
    assert not asking.done()
    await stack.start_gateway([backend.url for backend in backends], redis=redis)
    await eventually(lambda: all(added.name in g.cluster.servers for g in stack.gateways))
    assert draining(stack, busy) == [True] * 3
    asking.cancel()


@pytest.mark.parametrize("how", ["frozen", "killed", "flushed"])
async def test_drains_made_while_redis_fails_are_shared_once_it_is_back(stack, start_redis, how):
    backends, (url, server) = [await stack.backend() for _ in range(3)], start_redis()
    one, other = await stack.replicas(backends, url)
    asking = asyncio.create_task(stack.post(ENDLESS, one))
    if how != "flushed":
        server.send_signal(signal.SIGSTOP if how == "frozen" else signal.SIGKILL)
        await eventually(
            lambda: all(g.store.degraded and not g.peers.names for g in stack.gateways)
        )
        assert [gateway.peers.count() for gateway in stack.gateways] == [2, 2]
    for gateway, backend in ((one, backends[0]), (other, backends[1])):
        await stack.http.post(f"{gateway}/admin/backends/{backend.name}/drain", headers=ADMIN)
        assert (await stack.ask(chat(max_tokens=3), gateway)).finish_reason
    if how == "frozen":
        server.send_signal(signal.SIGCONT)
    elif how == "killed":
        server.wait()
        start_redis(int(url.rpartition(":")[2].removesuffix("/0")))
    await eventually(lambda: all(draining(stack, backends[0]) + draining(stack, backends[1])))
    await eventually(lambda: ledgers(stack)[1].backends[backends[2].name].decodes)
    async with Redis.from_url(url) as redis, asyncio.timeout(20):
        records = stack.gateway.membership.deployment.own_keys("taichi:v1:default:edits:v2")
        await redis.flushall()
        while backends[0].name not in str(await redis.mget(records)):
            await asyncio.sleep(0.05)
    asking.cancel()


async def test_a_pause_of_our_own_as_redis_freezes_loses_no_replica_from_the_count(
    stack, start_redis
):
    """Each goes by its share of a limit meanwhile, so a lower count would multiply the limit."""
    url, server = start_redis()
    await stack.replicas([await stack.backend()], url)
    await stack.stores_written()
    server.send_signal(signal.SIGSTOP)
    time.sleep(SILENCE)  # noqa: ASYNC251
    await eventually(lambda: all(g.store.degraded and not g.peers.names for g in stack.gateways))
    assert [gateway.peers.count() for gateway in stack.gateways] == [2, 2]


async def test_killing_one_of_two_cuts_only_its_streams_and_frees_its_load(
    stack, steady_redis, processes, monkeypatch
):
    backend, redis = await stack.backend(), steady_redis()
    doomed = processes.start(
        "serve", "--backend", backend.url, "--redis", redis, "--tokenizer", "none"
    )
    await stack.start_gateway([{"url": backend.url, "max_sequences": 4}], redis=redis)
    await asyncio.to_thread(processes.wait_until_up, doomed, path="/ready")
    (ledger,) = ledgers(stack)
    ours = asyncio.create_task(stack.post(ENDLESS))
    theirs = asyncio.gather(
        *(stack.post(ENDLESS, doomed) for _ in range(3)), return_exceptions=True
    )
    await eventually(lambda: len(ledger.backends[backend.name].decodes) == 4)
    waiting = asyncio.create_task(stack.ask(chat(max_tokens=3)))
    await eventually(lambda: stack.metric("queued_requests") == 1)
    processes.kill(doomed)
    monkeypatch.setattr("gateway.live.peers.SILENCE", SILENCE)
    assert (await waiting).finish_reason and not ours.done()
    assert all(isinstance(result, Exception) for result in await theirs)
    ours.cancel()


async def test_two_fleets_on_one_redis_do_not_hear_each_other(stack, steady_redis):
    backend, redis = await stack.backend(), steady_redis()
    for fleet in ("blue", "green", "green"):
        await stack.start_gateway([backend.url], redis=redis, fleet=fleet)
    await eventually(lambda: [g.peers.count() for g in stack.gateways] == [1, 2, 2])


async def test_a_message_that_raises_does_not_leave_a_replica_deaf(
    stack, steady_redis, monkeypatch
):
    heard, calls = Peers.heard, []

    def raises_once(peers, data):
        calls.append(data)
        if len(calls) == 1:
            raise RuntimeError
        heard(peers, data)

    monkeypatch.setattr(Peers, "heard", raises_once)
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    await stack.replicas([await stack.backend()], steady_redis())
    await eventually(lambda: [gateway.peers.count() for gateway in stack.gateways] == [2, 2])


async def test_a_later_releases_message_is_read_and_rubbish_is_ignored(stack, steady_redis):
    backend, url = await stack.backend(), steady_redis()
    await stack.replicas([backend], url, count=1, fleet="named")
    spec = [500, {"ttft": 1.0, "tpot": 0.1}, [], "emulated", "t"]
    job = [7, 1e-3, spec, "", 0.0, "decoding", backend.name, 9, 0.5, 0.0, False, None, None]
    report = {"jobs": [[*job, "a later field"]], "later": 1}
    message = {"replica": "z", "number": 1, "reports": {"vllm/emulated": report}, "later": [2]}
    assert msgspec.convert(message, Message).replica == "z"
    async with Redis.from_url(url) as redis, asyncio.timeout(20):
        while not ledgers(stack)[0].jobs:
            for data in (b"\xc1rubbish", msgspec.msgpack.encode(message)):
                await redis.publish("taichi:v1:named:replicas:v2:0", data)
            await asyncio.sleep(0.05)
    assert ledgers(stack)[0].backends[backend.name].decode_kv == 509

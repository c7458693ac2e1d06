"""Deployments that share a Redis and have no `fleet` name."""

import asyncio
import json
import signal

import pytest

from tests.support.stack import chat, eventually


async def deploy(stack, backend, redis, key, **settings):
    url = await stack.start_gateway([backend.url], redis=redis, admin_key=key, **settings)
    gateway = stack.gateway
    await eventually(lambda: gateway.membership.has_read_edits and not gateway.store.degraded)
    return gateway, url


def admin(stack, url, key, path, method="POST", **arguments):
    return stack.http.request(method, f"{url}/admin{path}", headers={"x-api-key": key}, **arguments)


async def exchanged(*gateways):
    for gateway in 2 * gateways:
        await gateway.membership.exchange_edits()
    await asyncio.sleep(0.3)


async def test_a_replica_obeys_only_its_own_admin_and_tells_no_other_of_its_requests(
    stack, steady_redis
):
    redis, (mine, yours, added) = steady_redis(), [await stack.backend() for _ in range(3)]
    ours, our_url = await deploy(stack, mine, redis, "ours")
    theirs, their_url = await deploy(stack, yours, redis, "theirs")
    await stack.ask(chat(max_tokens=1, user="alice"), our_url)
    await admin(stack, their_url, "theirs", "/backends", json={"url": added.url})
    # Nor does it help them to claim one of our backends.
    await admin(stack, their_url, "theirs", "/backends", json={"url": mine.url})
    await admin(stack, their_url, "theirs", f"/backends/{mine.name}/drain")
    await exchanged(theirs, ours)
    later, _ = await deploy(stack, mine, redis, "ours")
    for gateway in (ours, later):
        assert list(gateway.cluster.servers) == [mine.name]
        assert not gateway.cluster.backend(mine.name).draining
    assert "alice" not in (await admin(stack, their_url, "theirs", "/dashboard", "GET")).text


async def test_its_changes_hold_while_its_key_is_rotated_by_a_restart(stack, steady_redis):
    redis, (backend, added) = steady_redis(), [await stack.backend() for _ in range(2)]
    old, old_url = await deploy(stack, backend, redis, "old")
    await admin(stack, old_url, "old", "/backends", json={"url": added.url})
    await exchanged(old)
    new, new_url = await deploy(stack, backend, redis, "new")
    assert added.name in new.cluster.servers
    await eventually(lambda: old.peers.names and new.peers.names)
    await admin(stack, new_url, "new", f"/backends/{backend.name}/drain")
    await eventually(lambda: old.cluster.backend(backend.name).draining)


async def test_they_hold_while_its_key_is_rotated_by_a_reload_with_no_backend_listed(
    stack, steady_redis
):
    redis, backend = steady_redis(), await stack.backend()
    for _ in range(2):
        url = await stack.start_gateway([], wait=False, redis=redis, admin_key="old")
    stack.reconfigure(admin_key="new")
    await eventually(lambda: stack.gateways[0].peers.names)
    await admin(stack, url, "new", "/backends", json={"url": backend.url})
    await eventually(lambda: backend.name in stack.gateways[0].cluster.servers)


@pytest.mark.parametrize("redis_is_away", [False, True])
async def test_an_old_deployments_record_is_not_read_by_one_that_has_its_own(
    stack, start_redis, redis_is_away
):
    (redis, server), backend = start_redis(), await stack.backend()
    await exchanged((await deploy(stack, backend, redis, "ours"))[0])
    if redis_is_away:
        server.send_signal(signal.SIGSTOP)
    await stack.start_gateway([backend.url], redis=redis, admin_key="ours")
    later = stack.gateway
    await eventually(lambda: later.membership.has_read_edits)
    server.send_signal(signal.SIGCONT)
    await eventually(lambda: not later.store.degraded)
    record = {"version": 1, "by_name": {backend.name: {"stamp": 5, "drained": True}}}
    later.store.put("edits", json.dumps(record).encode(), 60)
    await exchanged(later)
    assert not later.cluster.backend(backend.name).draining

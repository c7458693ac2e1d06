"""Slack in a real Redis."""

import asyncio
import json
import signal

import pytest
from redis.asyncio import Redis

from gateway.lab.processes import free_port
from tests.support.stack import chat, eventually


async def stored(redis, condition):
    async with asyncio.timeout(20):
        while True:
            for key in await redis.keys("*:slack:*"):
                if condition(value := json.loads(await redis.get(key))):
                    return key, value
            await asyncio.sleep(0.02)


async def test_every_live_requests_slack_is_there_and_expires(stack, steady_redis):
    url = steady_redis()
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
@pytest.mark.failure_case(name="Redis freezes")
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


async def test_tls_and_a_password(stack, start_redis, certificate):
    port, (cert, key) = free_port(), map(str, certificate)
    tls = ["--tls-port", str(port), "--tls-cert-file", cert, "--tls-key-file", key]
    start_redis(None, *tls, "--tls-auth-clients", "no", "--requirepass", "p@ss")
    url = f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={cert}"
    await stack.replicas([await stack.backend()], url)
    await stack.start_gateway([stack.backends[0].url], redis=url.replace("p%40ss", "wrong"))
    await eventually(lambda: [g.store.degraded for g in stack.gateways] == [False, False, True])


async def test_sentinel_leads_to_the_new_master(stack, start_redis, processes, program, tmp_path):
    first, second, watcher, nobody = (free_port() for _ in range(4))
    secured = ["--requirepass", "pw", "--masterauth", "pw", "--repl-diskless-sync-delay", "0"]
    _, master = start_redis(first, *secured)
    start_redis(second, *secured, "--replicaof", "127.0.0.1", str(first))
    async with Redis(port=second, password="pw") as replica, asyncio.timeout(30):
        while (await replica.info("replication"))["master_link_status"] != "up":
            await asyncio.sleep(0.1)
    lines = [
        f"port {watcher}",
        "bind 127.0.0.1",
        "requirepass own",
        f"sentinel monitor main 127.0.0.1 {first} 1",
    ]
    # A failover that a stall has spoilt is tried again after twice this time.
    lines += ["sentinel auth-pass main pw", "sentinel failover-timeout main 5000"]
    (config := tmp_path / "sentinel.conf").write_text("\n".join(lines))
    processes.start_other([program("redis-server"), str(config), "--sentinel"], watcher)
    url = (
        f"redis+sentinel://:pw@127.0.0.1:{nobody},127.0.0.1:{watcher}/main/1?sentinel_password=own"
    )
    await stack.replicas([await stack.backend()], url)
    await eventually(lambda: "known-replica" in config.read_text())
    master.kill()
    # Only now, or a stall of the master would have passed for its death.
    async with Redis(port=watcher, password="own") as sentinel:
        await sentinel.execute_command("SENTINEL", "SET", "main", "down-after-milliseconds", 1000)
    await eventually(lambda: all(gateway.store.degraded for gateway in stack.gateways))
    await eventually(
        lambda: all(not g.store.degraded and g.peers.names for g in stack.gateways), 60
    )

"""Keys, what a tenant may ask for, and its limits."""

import asyncio
import json
import signal
from collections import Counter
from hashlib import sha256

import pytest

from tests.support.logs import logged
from tests.support.stack import chat, eventually, streamed

SHORT = chat(max_tokens=2, ignore_eos=True)


def key(name, **headers):
    return {"headers": {"authorization": f"Bearer {name}"} | headers}


def tenants(**each):
    return {name: {"keys": [name]} | given for name, given in each.items()}


async def statuses(stack, urls, count, name="red"):
    asked = [stack.post(SHORT, urls[n % len(urls)], **key(name)) for n in range(count)]
    return Counter(response.status_code for response in await asyncio.gather(*asked))


async def test_a_key_is_stored_as_its_hash_and_the_hash_is_no_key(stack):
    hashed = f"sha256:{sha256(b'secret').hexdigest()}"
    await stack.fleet(1, tenants={"red": {"keys": [hashed.upper()]}})
    codes = [
        (await stack.post(SHORT, **key(k))).status_code for k in ("secret", hashed, "admin", "x")
    ]
    assert codes == [200, 401, 401, 401]
    assert (
        await stack.http.get(f"{stack.url}/admin/dashboard", **key("secret"))
    ).status_code == 401


async def test_a_tenant_sees_and_uses_only_its_models(stack):
    backends = [await stack.backend(model="big"), await stack.backend(model="small")]
    given = tenants(red={"models": ["mini"]}, blue={})
    models = {"small": {"aliases": "mini"}}
    await stack.start_gateway([b.url for b in backends], tenants=given, models=models)
    listed = (await stack.http.get(f"{stack.url}/v1/models", **key("red"))).json()["data"]
    assert [card["id"] for card in listed] == ["small", "mini"]
    for path in ("/v1/chat/completions", "/tokenize"):
        refused = await stack.http.post(
            stack.url + path, json=SHORT | {"model": "big"}, **key("red")
        )
        assert refused.status_code == 404 and "serves: small, mini." in refused.text
    assert (await stack.post(SHORT | {"model": None}, **key("red"))).json()["model"] == "small"
    assert (
        await stack.post(SHORT | {"model": "mini", "lora_path": "x"}, **key("red"))
    ).status_code == 403
    assert not backends[0].legs


async def test_its_default_class_and_tightest_slo_apply_and_are_logged(stack, tmp_path):
    given = {"default_class": "Agent", "tightest": {"ttft": "2s", "tpot": "50ms"}}
    await stack.fleet(1, tenants=tenants(red=given), request_log=(path := tmp_path / "log"))
    await stack.post(SHORT, **key("red"))
    await stack.post(SHORT, **key("red", **{"x-slo-ttft-ms": "1", "x-slo-tpot-ms": "60"}))
    await stack.post(SHORT, **key("wrong"))
    await stack.admin("POST", f"/backends/{stack.backends[0].name}/drain")
    await eventually(lambda: path.read_text().count("\n") == 3)
    *requests, action = map(json.loads, path.read_text().splitlines())
    assert [
        (r["tenant"], r["slo_class"], r["ttft_slo_ms"], r["tpot_slo_ms"]) for r in requests
    ] == [
        ("red", "agent", 3000, 80),
        ("red", "agent", 2000, 60),
    ]
    assert (action["action"], action["backend"]) == ("drain", stack.backends[0].name)


async def test_tenants_share_a_prefix_cache_only_if_the_config_says_so(stack):
    await stack.fleet(1, tenants=tenants(red={}, blue={"cache": "team"}, green={"cache": "team"}))
    body = chat("A long document " * 200, max_tokens=1)

    async def hits(name, **fields):
        usage = (await stack.post(body | fields, **key(name))).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [await hits(name) for name in ("red", "red", "blue", "green")] == [False, True] * 2
    stolen = stack.backends[0].legs[0]["cache_salt"]
    assert not await hits("blue", cache_salt=stolen)


@pytest.mark.parametrize("shared", [False, True])
async def test_request_limits_answer_with_openais_headers(stack, steady_redis, shared):
    given = tenants(red={"requests_per_minute": 5, "tokens_per_minute": 100_000}, blue={})
    await stack.fleet(1, tenants=given, redis=steady_redis() if shared else None)
    first = await stack.post(streamed(SHORT), **key("red"))
    assert [
        first.headers[f"x-ratelimit-{part}-requests"] for part in ("limit", "remaining", "reset")
    ] == ["5", "4", "12s"]
    assert 99_900 < int(first.headers["x-ratelimit-remaining-tokens"]) < 100_000
    assert await statuses(stack, [stack.url], 9) == {200: 4, 429: 5}
    refused = await stack.post(SHORT, **key("red"))
    assert refused.json()["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(refused.headers["retry-after"]) <= 12
    assert await statuses(stack, [stack.url], 9, "blue") == {200: 9}


@pytest.mark.parametrize("shared", [False, True])
async def test_an_answers_tokens_are_charged_when_it_ends(stack, steady_redis, shared):
    await stack.fleet(
        1,
        tenants=tenants(red={"tokens_per_minute": 200}),
        redis=steady_redis() if shared else None,
    )
    huge = await stack.post(chat("word " * 2000), **key("red"))
    assert huge.status_code == 429 and huge.headers["x-should-retry"] == "false"
    assert (await stack.post(SHORT | {"max_tokens": 400}, **key("red"))).status_code == 200
    refused = await stack.post(SHORT, **key("red"))
    assert "200 tokens a minute" in refused.text and int(refused.headers["retry-after"]) > 40


async def test_limits_hold_across_replicas(stack, steady_redis):
    given = tenants(red={"requests_per_minute": 6}, blue={"streams": 2})
    one, other = await stack.replicas([await stack.backend()], steady_redis(), tenants=given)
    assert await statuses(stack, [one, one, one, one, other], 20) == {200: 6, 429: 14}
    endless = streamed(chat(ignore_eos=True))
    running = [asyncio.create_task(stack.post(endless, one, **key("blue"))) for _ in range(2)]
    await eventually(lambda: stack.gateways[0].status.load()[1] == 2)
    assert await statuses(stack, [other], 1, "blue") == {429: 1}
    running.pop().cancel()
    await eventually(lambda: len(stack.only_fleet.scheduler.ledger.jobs) == 1)
    await eventually(lambda: len(stack.gateways[0].api.calls) == 1)
    async with asyncio.timeout(20):
        while await statuses(stack, [other], 1, "blue") != {200: 1}:
            pass
    running.pop().cancel()


@pytest.mark.failure_case(name="limits multiply")
async def test_with_redis_stopped_each_replica_admits_its_share(stack, start_redis):
    (redis, server), given = start_redis(), tenants(red={"requests_per_minute": 10})
    urls = await stack.replicas([await stack.backend()], redis, tenants=given)
    await eventually(lambda: all(gateway.peers._count == 2 for gateway in stack.gateways))
    server.send_signal(signal.SIGSTOP)
    assert await statuses(stack, urls, 40) == {200: 10, 429: 30}


@pytest.mark.virtual_time
async def test_a_queue_that_one_tenant_fills_still_takes_the_others(stack):
    backend = await stack.backend()
    listed = [{"url": backend.url, "max_sequences": 1}]
    await stack.start_gateway(listed, tenants=tenants(red={}, blue={}), limits={"queue": 5})
    running = asyncio.create_task(stack.post(chat(ignore_eos=True), **key("red")))
    await eventually(lambda: backend.legs)
    flood = asyncio.create_task(statuses(stack, [stack.url], 20))
    await eventually(lambda: stack.metric("requests_total", code="429") == 15)
    late = asyncio.create_task(stack.post(chat("blue", max_tokens=1), **key("blue")))
    await eventually(lambda: stack.metric("queued_requests") == 6)
    running.cancel()
    assert (await late).status_code == 200 and await flood == {200: 5, 429: 15}
    assert backend.legs[1]["messages"][0]["content"] == "blue"


async def test_a_tenant_for_batch_work_cannot_ask_to_go_first(stack, tmp_path):
    log = tmp_path / "log"
    await stack.fleet(1, tenants=tenants(red={"classes": ["batch"]}), request_log=log)
    refused = await stack.post(SHORT, **key("red", **{"x-slo-class": "chat"}))
    assert (refused.status_code, refused.json()["error"]["code"]) == (403, "class_not_allowed")
    for headers in ({}, {"x-slo-ttft-ms": "100", "x-llm-d-slo-tpot-ms": "20"}):
        assert (await stack.post(SHORT, **key("red", **headers))).status_code == 200
    for line in (await logged(log, 3))[1:]:
        assert (line["slo_class"], line["ttft_slo_ms"], line["tpot_slo_ms"]) == (
            "batch",
            None,
            None,
        )

"""What the headline says of a real gateway's troubles."""

import asyncio
import re

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.processes import free_port
from tests.support.overload import flood
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time
SHORT = streamed(chat(max_tokens=5, ignore_eos=True))
REAL = {"profile": A100}
TENANTS = {"red": {"keys": "k-red"}, "blue": {"keys": "k-blue"}}
RED, BLUE = {"x-api-key": "k-red"}, {"x-api-key": "k-blue"}


async def shown(stack):
    return (await stack.admin("GET", "/dashboard")).json()


async def headline(stack):
    return (await shown(stack))["verdict"]


def backends_needed(words):
    return int(re.search(r"needs about (\d+) backends, and has 1\.", words)[1])


async def two_models(stack, **settings):
    backends = [await stack.backend(profile=A100, model=name) for name in ("big", "small")]
    await stack.start_gateway([backend.url for backend in backends], **settings)
    for _ in range(20):
        await stack.post(SHORT | {"model": "small"})
    return backends


@pytest.mark.parametrize(
    "settings",
    [
        {"shed": True},
        {"classes": {"chat": {"queue_timeout": "2s"}}},
        {"limits": {"queue": 2}},
        {"limits": {"queue_bytes": 60_000}},
    ],
    ids=["shedding", "queue time-out", "full queue", "queue_bytes"],
)
async def test_refusals_are_a_lack_of_capacity(stack, settings):
    await stack.fleet(1, "taichi", REAL, **settings)
    asked = await flood(stack, seconds=10)
    state = await shown(stack)
    assert state["attainment"]["chat"]["requests"] == len(asked)
    assert state["verdict"].startswith("Capacity: requests are refused")
    # One backend prefills three or four of the twelve prompts that come in a second.
    assert 3 <= backends_needed(state["verdict"]) <= 8
    assert "intake" not in state["found"]["causes"]


async def test_each_model_is_judged_by_its_own_requests_and_backends(stack):
    await two_models(stack, shed=True)
    await flood(stack, seconds=10, model="big")
    state = await shown(stack)
    big, small = state["verdict"].split("\n")
    assert big.startswith("big — Capacity") and backends_needed(big) >= 3
    assert small.startswith("small — Nothing") and small.endswith("and has 1.")
    assert state["attainment"]["small, chat"] == {"met": 20, "requests": 20}


async def test_a_model_that_refuses_everything_is_not_hidden_by_a_busier_one(stack):
    big, _ = await two_models(stack)
    await big.kill()
    await eventually(lambda: stack.metric("backends_usable") == 1)
    assert (await stack.post(SHORT | {"model": "big"})).status_code == 503
    big, small = (await headline(stack)).split("\n")
    assert big.startswith("big — No backend can serve")
    assert small.startswith("small — Nothing") and "down" not in small


async def test_refusals_of_no_known_model_have_a_line_of_their_own(stack):
    await two_models(stack, limits={"queue_bytes": 40_000})
    refused = sum(response.status_code == 429 for response in await flood(stack, model="big"))
    assert (await headline(stack)).endswith(f"full at limits.queue_bytes: {refused}.")


@pytest.mark.parametrize(("tokens", "requests", "words"), [(5, 1, "Capacity"), (2000, 12, "Fair")])
async def test_fair_shares_are_the_cause_only_if_others_take_a_real_part(
    stack, tokens, requests, words
):
    await stack.fleet(1, "taichi", REAL, shed=True, tenants=TENANTS)
    flooding = asyncio.create_task(flood(stack, seconds=10, headers=RED))
    for number in range(requests):
        await asyncio.sleep(8 / requests)
        body = {"model": "emulated", "prompt": [2000 + number] * tokens, "max_tokens": 2}
        await stack.post(streamed(body), headers=BLUE | {"x-slo-ttft-ms": "5000"})
    await flooding
    state = await shown(stack)
    assert state["fleets"][0]["tenants_over_share"] == ["red"]
    assert state["verdict"].startswith(words) and backends_needed(state["verdict"]) >= 3


async def test_an_outage_is_not_taken_for_overload_once_it_is_over(stack):
    port = free_port()
    await stack.start_gateway([f"http://127.0.0.1:{port}"], wait=False)
    for _ in range(3):
        await stack.post(SHORT)
    state = await shown(stack)
    assert state["verdict"].startswith("No backend can serve")
    assert state["attainment"] == {"chat": {"met": 0, "requests": 3}}
    await stack.backend(port)
    await eventually(lambda: stack.gateway.cluster.ready)
    await stack.post(SHORT)
    assert (await headline(stack)).startswith("Outage")


async def test_one_clients_impossible_slo_is_named(stack):
    await stack.fleet(1, "taichi", REAL)
    for number in range(10):
        headers = {"x-slo-tpot-ms": "2"} if number % 5 == 4 else {}
        await stack.post(SHORT | {"max_tokens": 20}, headers=headers)
    await asyncio.sleep(2)
    words = r"The SLO itself: .* a TPOT of 2 ms, and an idle backend takes \d\d ms"
    assert re.match(words, await headline(stack))


async def test_the_backend_that_is_slow_is_named(stack):
    prefiller, _ = await stack.fleet()
    prefiller.script = lambda *_: asyncio.sleep(3, "emulate")
    await stack.post(SHORT)
    assert f"slow or failed on {prefiller.name}." in await headline(stack)

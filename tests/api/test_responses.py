"""Responses that a backend stores: aborted, run in the background, and continued."""

import asyncio
import signal

import pytest

from gateway.lab.emulator.setup import Setup
from gateway.lab.hardware.profile import A100
from tests.support.answers import events
from tests.support.stack import eventually

STORING = {"setup": Setup(stores_responses=True)}
SLOW = STORING | {"profile": A100}
LONG = {"input": "Hi 12", "max_output_tokens": 60, "ignore_eos": True}
BACKGROUND = LONG | {"background": True}
RED = {"headers": {"x-api-key": "red"}}


def post(stack, body, url=None):
    return stack.http.post(f"{url or stack.url}/v1/responses", json=body, **RED)


def read(stack, response_id, query=""):
    return stack.http.get(f"{stack.url}/v1/responses/{response_id}{query}", **RED)


async def abort(stack, backends):
    await eventually(lambda: stack.jobs)
    await asyncio.sleep(0.3)
    for backend in backends:
        backend.core.abort_all()


@pytest.mark.virtual_time
async def test_an_aborted_stream_fails_and_never_says_that_anything_was_completed(stack):
    backends = await stack.fleet(1, options=SLOW)
    asking = asyncio.create_task(post(stack, LONG | {"stream": True}))
    await abort(stack, backends)
    seen = events((await asking).text)
    kinds, response_id = [event["type"] for event in seen], seen[0]["response"]["id"]
    assert kinds[-3:] == ["response.output_text.delta", "response.failed", "error"]
    assert (await read(stack, response_id)).json()["status"] == "failed"
    assert (await post(stack, LONG | {"previous_response_id": response_id})).status_code == 404


@pytest.mark.virtual_time
async def test_an_aborted_response_that_is_not_streamed_is_made_again(stack):
    backends = await stack.fleet(2, "aggregated", SLOW)
    asking = asyncio.create_task(post(stack, LONG))
    await abort(stack, backends)
    assert (await asking).json()["usage"]["output_tokens"] == 60


@pytest.mark.virtual_time
@pytest.mark.parametrize("more", [{}, {"stop": ["e"]}, {"enable_response_messages": True}])
async def test_one_that_has_ended_is_as_a_direct_call_gives_it_now_and_later(stack, more):
    (backend,) = await stack.fleet(1, options=STORING)
    body = {"input": "Hi 12"} | more
    ours, theirs = [(await post(stack, body, url)).json() for url in (stack.url, backend.url)]
    assert ours["status"] == "completed" and ours.keys() == theirs.keys()
    assert ours["output_messages"] == theirs["output_messages"]
    assert ours["input_messages"] == theirs["input_messages"]
    assert (await read(stack, ours["id"])).json().items() <= ours.items()


@pytest.mark.virtual_time
@pytest.mark.parametrize("stream", [False, True])
async def test_an_aborted_background_response_reads_as_failed(stack, stream):
    backends = await stack.fleet(1, options=SLOW)
    asking = asyncio.create_task(post(stack, BACKGROUND | {"stream": stream}))
    await abort(stack, backends)
    reply = await asking
    response_id = (events(reply.text)[0]["response"] if stream else reply.json())["id"]
    response = (await read(stack, response_id)).json()
    assert (response["status"], response["output_messages"]) == ("failed", None)
    if stream:
        again = events((await read(stack, response_id, "?stream=true")).text)
        assert again[-1]["type"] == "response.failed"
    assert (await post(stack, BACKGROUND | {"stop": "x"})).status_code == 400


@pytest.mark.virtual_time
@pytest.mark.parametrize("how", ["in one piece", "left in mid-stream", "cancelled"])
async def test_a_background_response_is_limited_billed_and_waited_for(stack, how):
    (backend,) = await stack.fleet(
        1, options=SLOW, tenants={"red": {"keys": ["red"], "streams": 2}}
    )
    bodies = [BACKGROUND | {"stream": "stream" in how}] * 2
    asking = asyncio.gather(*(post(stack, body) for body in bodies))
    await eventually(lambda: len(stack.jobs) == 2)
    await asyncio.sleep(0.3)
    asking.cancel()
    await asyncio.sleep(0.3)
    assert (await post(stack, BACKGROUND)).status_code == 429
    drain = f"/backends/{backend.name}/drain"
    assert (await stack.admin("POST", drain)).json()["streams"] == 2
    if how == "cancelled":
        for run in backend.emulator._runs.values():
            run.cancel()
    assert (await stack.admin("POST", f"{drain}?wait=1m")).json()["empty"]
    await asyncio.gather(asking, return_exceptions=True)
    responses = [(await read(stack, each)).json() for each in backend.emulator._runs]
    if how != "cancelled":
        for kind in ("input", "output"):
            used = sum(response["usage"][f"{kind}_tokens"] for response in responses)
            assert stack.metric("tokens_total", direction=kind) == used
    assert stack.metric("tokens_total", direction="input") > 0


async def test_a_background_response_can_be_read_while_it_takes_its_tenants_only_stream(stack):
    await stack.fleet(1, options=SLOW, tenants={"red": {"keys": ["red"], "streams": 1}})
    response_id = (await post(stack, BACKGROUND | {"max_output_tokens": 3000})).json()["id"]
    assert (await read(stack, response_id)).json()["status"] == "queued"
    cancel = f"{stack.url}/v1/responses/{response_id}/cancel"
    assert (await stack.http.post(cancel, **RED)).json()["status"] == "cancelled"


@pytest.mark.virtual_time
@pytest.mark.parametrize("allowed", [None, ["prod"]])
async def test_a_chain_stays_with_its_model_when_its_alias_is_pointed_elsewhere(stack, allowed):
    old, new = [await stack.backend(model=name, **STORING) for name in ("v1", "v2")]
    tenants = {"red": {"keys": ["red"]} | ({"models": allowed} if allowed else {})}
    await stack.start_gateway(
        [old.url, new.url], models={"v1": {"aliases": "prod"}}, tenants=tenants
    )
    first = (await post(stack, {"model": "prod", "input": "Hi"})).json()
    stack.reconfigure(models={"v2": {"aliases": "prod"}})
    turn = {"model": "prod", "input": "Go on"}
    assert (await post(stack, turn | {"previous_response_id": first["id"]})).json()["model"] == "v1"
    assert (await post(stack, turn)).json()["model"] == "v2"


@pytest.mark.virtual_time
async def test_such_a_chain_is_logged_with_the_fleet_that_served_it(stack):
    backends = [await stack.backend(model=name, **STORING) for name in ("v1", "v2", "v2")]
    await stack.start_gateway([b.url for b in backends], models={"v1": {"aliases": "prod"}})
    first = (await post(stack, {"model": "prod", "input": "Hi"})).json()
    stack.reconfigure(models={"v2": {"aliases": "prod"}})
    await asyncio.sleep(11)
    records = []
    stack.gateway.api.on_record = lambda record, *_: records.append(record)
    await post(stack, {"model": "prod", "input": "Go on", "previous_response_id": first["id"]})
    assert [(record.model, record.fleet.backends) for record in records] == [("v1", 1)]


@pytest.mark.parametrize("stream", [False, True])
async def test_its_client_has_its_id_only_once_every_replica_can_find_it(
    stack, steady_redis, stream
):
    backends, redis = [await stack.backend(**STORING) for _ in range(2)], steady_redis()
    one, other = await stack.replicas(
        backends, redis, tenants={n: {"keys": [n]} for n in ("red", "b")}
    )
    store, sending = stack.gateways[0].store, asyncio.Event()
    send = store._send_outbox

    async def send_late():
        await sending.wait()
        await send()

    store._send_outbox = send_late
    asking = asyncio.create_task(post(stack, {"input": "Hi", "stream": stream}, one))
    await eventually(lambda: any(backend.emulator._stored for backend in backends))
    await asyncio.sleep(0.2)
    assert not asking.done()
    sending.set()
    reply = await asking
    response_id = (events(reply.text)[-1]["response"] if stream else reply.json())["id"]
    assert (
        await post(stack, {"input": "On", "previous_response_id": response_id}, other)
    ).is_success


async def test_a_chain_is_not_called_gone_while_redis_is_away_and_is_found_after(
    stack, start_redis
):
    backends, (redis, server) = [await stack.backend(**STORING) for _ in range(2)], start_redis()
    one, _ = await stack.replicas(backends, redis)
    server.send_signal(signal.SIGSTOP)
    try:
        await eventually(lambda: all(gateway.store.degraded for gateway in stack.gateways))
        response_id = (await post(stack, {"input": "Hi"}, one)).json()["id"]
        assert (await read(stack, response_id)).status_code == 503
    finally:
        server.send_signal(signal.SIGCONT)
    async with asyncio.timeout(20):
        while not (await read(stack, response_id)).is_success:
            await asyncio.sleep(0.05)

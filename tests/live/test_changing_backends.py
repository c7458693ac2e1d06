"""A backend that changes while it passes its health check."""

import asyncio

import pytest
from starlette.responses import Response

from tests.support.engines import shown, start_engine, start_front
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time

NEVER = {"probe_interval": "1h"}


def are_up(stack):
    return [backend["up"] for backend in shown(stack)]


@pytest.mark.parametrize("from_the_start", [False, True])
async def test_a_sleeping_backend_gets_nothing_until_it_wakes(stack, from_the_start):
    sleeper, other = await stack.backend(), await stack.backend()
    if from_the_start:
        await stack.http.post(f"{sleeper.url}/sleep")
    await stack.start_gateway([sleeper.url, other.url], policy="aggregated")
    await stack.http.post(f"{sleeper.url}/sleep")
    await eventually(lambda: shown(stack)[0]["problem"] == "it is asleep", 5)
    sleeper.legs.clear()
    await asyncio.gather(*(stack.ask(chat(max_tokens=3)) for _ in range(6)))
    assert not (sleeper.legs or sleeper.core.calls)
    await stack.http.post(f"{sleeper.url}/wake_up")
    await eventually(lambda: all(are_up(stack)))
    await stack.admin("POST", f"/backends/{other.name}/drain")
    assert (await stack.ask(chat(max_tokens=3))).finish_reason


async def test_a_model_whose_backends_all_sleep_is_unavailable_and_not_unknown(stack):
    sleeper, other = await stack.backend(ranks=2), await stack.backend(model="other")
    await stack.http.post(f"{sleeper.url}/sleep")
    await stack.start_gateway([sleeper.url, other.url])
    await eventually(lambda: sorted(are_up(stack)) == [False, False, True], 5)
    assert (await stack.post(chat())).status_code == 503


async def test_an_adapter_that_has_just_been_loaded_is_found(stack):
    plain, adapted = await stack.fleet(policy="aggregated", timeouts=NEVER)
    for name in ("sql", "poet"):
        adapted.set_adapters(name)
        await stack.gateway.cluster.catalog.look_for(name)
        assert (await stack.ask(chat(model=name, max_tokens=2))).finish_reason
    assert not any(leg["model"] != "emulated" for leg in plain.legs)


async def test_unknown_names_share_their_readings_and_known_ones_need_none(stack):
    front = await start_front(stack)
    await stack.start_gateway([front.url], timeouts=NEVER)
    catalog, before = stack.gateway.cluster.catalog, front.calls["/v1/models"]
    await catalog.look_for("emulated")
    assert front.calls["/v1/models"] == before
    await asyncio.gather(*(catalog.look_for(f"unknown-{n}") for n in range(100)))
    assert front.calls["/v1/models"] == before + 1


async def test_a_backend_that_never_lists_its_models_is_not_waited_for(stack):
    silent, adapted = await start_front(stack), await stack.backend()
    await stack.start_gateway([silent.url, adapted.url], timeouts=NEVER | {"probe": "1h"})
    silent.instead["/v1/models"] = asyncio.Event()
    adapted.set_adapters("sql")
    await asyncio.wait_for(stack.gateway.cluster.catalog.look_for("sql"), 20)
    assert (await stack.ask(chat(model="sql", max_tokens=2))).finish_reason


async def test_a_404_for_an_unloaded_adapter_is_told_from_any_other(stack):
    first, second = await stack.fleet(options={"adapters": ("sql",)}, timeouts=NEVER)
    catalog = stack.gateway.cluster.catalog
    assert not await catalog.has_moved("sql", first.name)
    first.set_adapters()
    assert await catalog.has_moved("sql", first.name)
    assert (await stack.ask(chat(model="sql", max_tokens=2))).finish_reason
    second.set_adapters()
    assert not await catalog.has_moved("sql", second.name)
    assert (await stack.post(chat(model="sql"))).status_code == 404


async def test_an_unloaded_adapter_is_missed_at_the_next_probe(stack):
    front = await start_front(stack, adapters=("sql",))
    await stack.start_gateway([front.url])
    front.backend.set_adapters()
    probes = front.calls["/health"]
    await eventually(lambda: front.calls["/health"] > probes + 1)
    assert shown(stack)[0]["models"] == ["emulated"]


async def test_a_server_that_is_swapped_between_two_probes_is_described_again(stack):
    engine = await start_engine(stack, "llama.cpp")
    await stack.start_gateway([engine.url], timeouts={"probe_interval": "10ms"})
    engine.cards[0]["id"], engine.routes = "larger", {"/props": {"total_slots": 7}}
    await eventually(lambda: shown(stack)[0]["models"] == ["larger"])
    assert shown(stack)[0]["max_sequences"] == 7


async def test_a_backend_that_stops_taking_our_key_goes_down(stack):
    front = await start_front(stack)
    await stack.start_gateway([front.url], timeouts={"probe_interval": "10ms"})
    front.instead["/v1/models"] = Response("", 401)
    await eventually(lambda: "refuses our key" in str(shown(stack)[0]["problem"]), 5)


async def test_a_refused_connection_takes_it_down_at_once_and_it_is_soon_back(stack):
    (backend,) = await stack.fleet(1, timeouts=NEVER)
    stack.gateway.cluster.servers[backend.name].refused_connection()
    assert are_up(stack) == [False]
    await eventually(lambda: all(are_up(stack)))


async def test_a_chat_goes_elsewhere_when_its_backend_has_just_unloaded_the_adapter(stack):
    options, timeouts = {"adapters": ("tuned",)}, {"probe_interval": "1h"}
    backends = await stack.fleet(2, "aggregated", options, timeouts=timeouts)
    backends[1].set_adapters()
    for _ in range(2):
        assert (await stack.post(chat(model="tuned"))).status_code == 200
    assert len(backends[1].legs) == 1 and not stack.metric("leg_faults_total")

"""No answer is begun by one set of weights and ended by another."""

import asyncio

import pytest

from gateway.lab.emulator.setup import Setup
from gateway.lab.hardware.profile import A100
from tests.support.engines import start_engine
from tests.support.stack import chat, eventually, streamed
from tests.support.world import direct

pytestmark = pytest.mark.virtual_time

OLD, NEW = Setup(weights="/models/v1"), Setup(weights="/models/v2")
BODY = streamed(chat(max_tokens=120, ignore_eos=True))


async def begin_on(stack, first, listed, body=BODY, **settings):
    """The others are put to use only once the answer has begun."""
    await stack.start_gateway(listed, **{"policy": "aggregated"} | settings)
    others = stack.gateway.cluster.servers.keys() - {first.name}
    for name in others:
        stack.gateway.membership.drain(name)
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    for name in others:
        stack.gateway.membership.undrain(name)
    return asking


async def backends(stack, *setups):
    return [await stack.backend(profile=A100, setup=setup) for setup in setups]


@pytest.mark.parametrize("how", ["kill", "drain"])
async def test_an_answer_goes_on_where_the_weights_are_the_same(stack, how):
    first, other, same = await backends(stack, OLD, NEW, OLD)
    asking = await begin_on(stack, first, [first.url, other.url, same.url])
    await (first.kill() if how == "kill" else stack.admin("POST", f"/backends/{first.name}/drain"))
    assert await asking == direct(BODY, OLD) != direct(BODY, NEW)
    assert same.legs and not other.legs


@pytest.mark.parametrize("by", ["root", "kv_group"])
async def test_with_only_other_weights_a_drain_says_why_and_a_death_is_an_error(stack, by):
    first, other = await backends(stack, OLD, NEW if by == "root" else OLD)
    groups = [{"kv_group": name} if by == "kv_group" else {} for name in "ab"]
    listed = [{"url": b.url} | group for b, group in zip((first, other), groups, strict=True)]
    asking = await begin_on(stack, first, listed)
    report = (await stack.admin("POST", f"/backends/{first.name}/drain?wait=500ms")).json()
    assert [each["reason"] for each in report["unmovable"]] == [
        "no other backend has the same weights"
    ]
    await first.kill()
    seen = await asking
    assert seen.error and direct(BODY, OLD).text.startswith(seen.text) and not other.legs


async def test_one_kv_group_says_that_two_paths_hold_the_same(stack):
    first, other = await backends(stack, OLD, NEW)
    listed = [{"url": backend.url, "kv_group": "same"} for backend in (first, other)]
    asking = await begin_on(stack, first, listed)
    await first.kill()
    assert not (await asking).error and other.legs


async def test_an_answer_that_its_client_has_none_of_starts_again_on_other_weights(stack):
    first, other = await backends(stack, OLD, NEW)
    body = chat(max_tokens=120, ignore_eos=True)
    asking = await begin_on(stack, first, [first.url, other.url], body)
    await first.kill()
    assert await asking == direct(body, NEW)


async def test_nor_does_it_go_on_at_a_url_that_other_weights_have_just_taken_over(stack):
    (first,) = await backends(stack, OLD)
    asking = await begin_on(stack, first, [first.url], timeouts={"probe_interval": "5s"})
    first.emulator = (await backends(stack, NEW))[0].emulator
    for connection in list(first.server.server_state.connections):
        connection.transport.abort()
    seen = await asking
    assert seen.error and direct(BODY, OLD).text.startswith(seen.text)


async def test_an_adapter_of_the_same_name_from_another_path_is_other_weights(stack):
    engines = [await start_engine(stack, "sglang") for _ in range(2)]
    for engine, path in zip(engines, ("/v1", "/v2"), strict=True):
        engine.cards.append({"id": "sql", "parent": "m", "root": path})
    body = streamed(chat(model="sql", max_tokens=200))
    asking = await begin_on(stack, engines[0], [engine.url for engine in engines], body)
    await engines[0].kill()
    assert (await asking).error and not engines[1].legs


@pytest.mark.parametrize("name", ["sglang", "llama.cpp"])
async def test_other_engines_tell_their_weights_elsewhere(stack, name):
    engines = [await start_engine(stack, name) for _ in range(2)]
    for engine, path in zip(engines, ("/v1", "/v2"), strict=True):
        engine.load(path)
    body = streamed(chat(model="m", max_tokens=200))
    asking = await begin_on(stack, engines[0], [engine.url for engine in engines], body)
    await engines[0].kill()
    assert (await asking).error and not engines[1].legs

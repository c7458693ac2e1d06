"""A backend's sessions stay warm: a drain has them pulled, or it refuses only new ones."""

import asyncio

import pytest

from gateway.lab.hardware.profile import A100
from tests.support.stack import chat, eventually, streamed


def turn(number, session="a"):
    """No header names its session."""
    body = chat(f"{session} " + "the slow river " * 1000, max_tokens=4)
    more = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
    return streamed(body | {"messages": body["messages"] + more * number})


async def in_a_session(stack, policy="taichi", connector="nixl", **settings):
    """Returns the backend that has its two turns, and the other."""
    backends = [await stack.backend(profile=A100, connector=connector) for _ in range(2)]
    await stack.start_gateway([backend.url for backend in backends], policy=policy, **settings)
    home, other = backends
    await drain(stack, other, "")
    for number in range(2):
        await stack.ask(turn(number))
    await stack.admin("POST", f"/backends/{other.name}/undrain")
    for backend in backends:
        backend.core.prompt_tokens.clear()
    return home, other


def computed(backend):
    return backend.core.prompt_tokens["local_compute"]


def takes_new(gateway, backend):
    return gateway.cluster.backend(backend.name).spec.takes_new_sessions


async def drain(stack, backend, query="only=new_sessions"):
    return await stack.admin("POST", f"/backends/{backend.name}/drain?{query}")


@pytest.mark.virtual_time
@pytest.mark.parametrize("policy", ["taichi", "aggregated"])
async def test_the_next_turn_is_pulled_and_then_the_drain_is_over(stack, policy):
    home, other = await in_a_session(stack, policy)
    response = await drain(stack, home, "until=no_sessions")
    assert response.status_code == 202
    assert (response.json()["empty"], response.json()["sessions"]) == (True, 1)
    waiting = asyncio.create_task(drain(stack, home, "until=no_sessions&wait=30s"))
    seen = await stack.ask(turn(2))
    assert (await waiting).status_code == 200
    assert seen == await stack.ask(turn(2), (await stack.backend()).url)
    assert stack.metric("pulls_total", outcome="pulled") == 1
    assert computed(home) + computed(other) < seen.usage[0] / 10
    await home.kill()
    await stack.ask(turn(3))
    assert computed(other) < seen.usage[0] / 10 and stack.metric("pulls_total") == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize("mishap", ["it is restarted", "it has no connector"])
async def test_a_turn_that_cannot_be_pulled_is_computed(stack, mishap):
    home, other = await in_a_session(stack, connector="nixl" if "restart" in mishap else None)
    await drain(stack, home, "")
    if "restart" in mishap:
        await home.kill()
    seen = await stack.ask(turn(2))
    assert seen == await stack.ask(turn(2), (await stack.backend()).url)
    assert computed(other) == seen.usage[0]
    assert not stack.metric("pulls_total", outcome="pulled")


@pytest.mark.virtual_time
async def test_refusing_new_sessions_keeps_the_old_until_they_end(stack):
    home, other = await in_a_session(stack, connector=None, timeouts={"probe_interval": "60s"})
    assert (await drain(stack, home)).status_code == 202
    before = len(home.legs)
    for body in (turn(0, "b"), turn(0, "c"), turn(2), turn(1, "b")):
        assert not (await stack.ask(body)).error
    assert (len(home.legs) - before, len(other.legs)) == (1, 3) and computed(home) < 100
    await asyncio.sleep(290)
    assert (await drain(stack, home)).json()["sessions"] == 1
    assert (await drain(stack, home, "only=new_sessions&wait=30s")).status_code == 200


@pytest.mark.virtual_time
async def test_the_last_call_says_how_it_is_drained(stack):
    backend, other = await stack.fleet(policy="taichi")
    await drain(stack, backend, "")
    report = (await drain(stack, backend)).json()
    assert (report["draining"], report["takes_new_sessions"]) == (False, False)
    assert not takes_new(stack.gateway, backend) and takes_new(stack.gateway, other)
    stack.reconfigure(policy="aggregated")
    assert not takes_new(stack.gateway, backend)
    await stack.admin("POST", f"/backends/{backend.name}/undrain")
    assert takes_new(stack.gateway, backend)


@pytest.mark.virtual_time
@pytest.mark.parametrize("query", ["only=sessions", "only=", "until=later"])
async def test_a_mistaken_call_drains_nothing(stack, query):
    backend, _ = await stack.fleet()
    response = await drain(stack, backend, query)
    assert response.status_code == 400 and query.split("=")[0] in response.text
    assert not stack.gateway.membership.edits.by_name


async def test_every_replica_hears_of_it(stack, steady_redis):
    backend, url = await stack.backend(), steady_redis()
    await stack.replicas([backend], url)
    await drain(stack, backend)
    await eventually(lambda: not takes_new(stack.gateways[0], backend))

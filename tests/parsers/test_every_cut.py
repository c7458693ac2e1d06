"""Under each of vLLM's parsers, a death or a drain at any token changes nothing."""

import asyncio
import os
from pathlib import Path

import pytest

from gateway.lab.processes import Processes, free_port
from tests.parsers.setups import SETUPS, TOOLS
from tests.support.collector import is_listening, wait_for
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def server():
    port, script = free_port(), Path(__file__).with_name("server.py")
    with Processes() as processes:
        url = processes.start_other(
            [os.environ["TAICHI_TEST_VLLM_PYTHON"], script, str(port)], port
        )
        wait_for(lambda: is_listening(port), 300)
        yield url


class Rig:
    def __init__(self, stack, server, name):
        self.stack, self.setup, self.url = stack, SETUPS[name], f"{server}/{name}"

    async def start(self, policy="aggregated"):
        await self.call("health")
        roles = {"a": "prefill", "b": "decode"}
        listed = [{"url": f"{self.url}/{n}", "name": n, "role": role} for n, role in roles.items()]
        timeouts = {"probe": "60s", "probe_interval": "2s"}
        await self.stack.start_gateway(listed, policy=policy, timeouts=timeouts, warm_up="off")

    @property
    def legs_from_ids(self):
        return self.stack.metric("moves_total", way="recompute")

    async def call(self, route, **body):
        return (await self.stack.http.post(f"{self.url}/a/{route}", json=body)).json()

    async def answers(self):
        """Each one's request, what it gives uncut, its length, and the cuts that would be safe."""
        for number, (_, tools) in enumerate(self.setup.answers()):
            body = streamed(chat(str(number), model="m", **{"tools": TOOLS} if tools else {}))
            facts = await self.call("safe_cuts", answer=number)
            uncut = await self.stack.ask(body, f"{self.url}/a")
            yield body, comparable(uncut), facts["tokens"], set(facts["cuts"])


def comparable(seen):
    return seen.reasoning, seen.text, seen.tool_calls, seen.finish_reason, seen.usage[:2]


@pytest.mark.parametrize("name", SETUPS)
async def test_a_backend_dies(stack, server, name, record_property):
    rig, safe, made = Rig(stack, server, name), 0, 0
    await rig.start()
    async for body, uncut, tokens, safe_cuts in rig.answers():
        for count in range(1, tokens):
            legs_from_ids = rig.legs_from_ids
            seen = await stack.ask(body | {"user": f"die {count}"})
            assert not seen.error and comparable(seen) == uncut, f"cut after {count} tokens"
            safe += count in safe_cuts
            made += count in safe_cuts and rig.legs_from_ids > legs_from_ids
    record_property("safe cuts made", f"{made} of {safe}")
    print(f"{name}: {made} of {safe} safe cuts were made")
    assert made >= 0.9 * safe or not rig.setup.common


@pytest.mark.parametrize("name", SETUPS)
async def test_a_backend_is_drained(stack, server, name):
    rig, safe = Rig(stack, server, name), 0
    await rig.start()
    async for body, uncut, tokens, safe_cuts in rig.answers():
        await rig.call("hold")
        await stack.admin("POST", "/backends/a/undrain")
        await stack.admin("POST", "/backends/b/drain")
        asked = asyncio.gather(*(stack.ask(body | {"user": f"hold {n}"}) for n in range(1, tokens)))
        await eventually(lambda n=tokens: sum(j.generated for j in stack.jobs) == sum(range(n)), 60)
        await stack.admin("POST", "/backends/b/undrain")
        await stack.admin("POST", "/backends/a/drain")
        while True:
            moves = stack.metric("moves_total")
            await asyncio.sleep(2)
            if moves == stack.metric("moves_total"):
                break
        await rig.call("release")
        for count, seen in enumerate(await asked, 1):
            assert not seen.error and comparable(seen) == uncut, f"drained after {count} tokens"
        safe += len(safe_cuts)
    # Which of them move by recompute depends on how quick the exports have been.
    if rig.setup.common:
        assert stack.metric("moves_total") >= 0.9 * safe and stack.metric("moves_total", way="kv")


@pytest.mark.parametrize("name", SETUPS)
async def test_it_is_handed_off(stack, server, name):
    rig = Rig(stack, server, name)
    await rig.start("disaggregated")
    async for body, uncut, _, _ in rig.answers():
        assert comparable(await stack.ask(body)) == uncut
    assert stack.metric("handoffs_total", outcome="transferred") == len(rig.setup.answers())


@pytest.mark.parametrize("name", SETUPS)
async def test_an_answer_in_one_piece_reaches_its_limit(stack, server, name):
    rig = Rig(stack, server, name)
    await rig.start()
    for limit in range(1, (await rig.call("safe_cuts", answer=0))["tokens"]):
        body = chat("0", model="m", max_tokens=limit)
        ours, theirs = [await stack.ask(body, url) for url in (stack.url, f"{rig.url}/a")]
        if not (theirs.reasoning + theirs.text).endswith("\ufffd"):
            assert comparable(ours) == comparable(theirs), f"after {limit} tokens"

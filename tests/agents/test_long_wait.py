"""A long wait in the gateway's queue does not look like a dead server."""

import asyncio

import pytest

from gateway.lab.hardware.profile import A100
from tests.agents.programs import CONTENT, PROGRAMS
from tests.support.stack import chat, eventually

WAIT_SECONDS = 330


@pytest.mark.timeout(900)
async def test_every_agent_sits_out_five_and_a_half_minutes(stack, agents):
    backend = await stack.backend(profile=A100)
    await stack.start_gateway([{"url": backend.url, "max_sequences": 1}], **agents.settings())
    endless = chat(stream=True, ignore_eos=True)
    key = {"authorization": "Bearer dummy-other"}

    async with asyncio.timeout(800), asyncio.TaskGroup() as group:
        in_the_way = group.create_task(stack.post(endless, headers=key))
        await eventually(lambda: stack.jobs and stack.jobs[0].generated)
        runs = {name: group.create_task(agents.run(name)) for name in PROGRAMS}
        waiting = stack.only_fleet.scheduler.waiting_by_tenant
        await eventually(lambda: all(waiting().get(n) or runs[n].done() for n in PROGRAMS), 180)
        await asyncio.sleep(WAIT_SECONDS)
        in_the_way.cancel()

    await eventually(
        lambda: 1 + sum(map(len, map(agents.requests, PROGRAMS))) == stack.metric("requests_total")
    )
    seen = {}
    for name, run in runs.items():
        (code, _, written), requests = run.result(), agents.requests(name)
        print(name, [(each["status"], each["queue_ms"], each["duration_ms"]) for each in requests])
        waited = max(each["queue_ms"] or 0 for each in requests) >= 1000 * WAIT_SECONDS
        seen[name] = code, written, {each["status"] for each in requests}, waited
    assert seen == dict.fromkeys(PROGRAMS, (0, f"{CONTENT}\n", {200}, True))

"""`bench --sessions`, against emulators and through `--policy cache-aware`."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest

from gateway.lab.bench.runs import Bench
from gateway.lab.bench.target import Calling
from gateway.lab.hardware.profile import A100
from gateway.lab.progress import ProgressLine
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.base import Session
from gateway.lab.workloads.coding_agents import SLO, agent_turn
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time
SEGMENTS = ((1, 2000), *((name, 100) for name in range(2, 12)))
SESSION = Session(tuple(agent_turn(SEGMENTS[:n], 2, 0.5, 100) for n in range(1, 11)))


async def run(url, live=1, session=SESSION, **calling):
    bench = Bench(ClosedLoop([session], Window(1, 5)), live, Calling(**calling))
    await bench.run([url], ProgressLine())
    return bench.results[0]


async def test_turns_append_messages_of_the_exact_length_and_carry_their_session(stack):
    backend = await stack.backend()
    slo = replace(SLO, ttft_per_1k=2)
    session = SESSION.changed(lambda turn: replace(turn, slo=slo))
    result = await run(backend.url, session=session, session_header=True)
    assert 8 <= result["turns"] <= 10 and result["attainment"] == 1
    assert result["cache_hits"] > 0.8 and not [w for w in result["warnings"] if "counted" in w]
    sent = list(zip(backend.legs, backend.headers, strict=True))[2:]
    for (before, its), (leg, headers) in pairwise(sent):
        goes_on = headers["x-session-id"] == its["x-session-id"]
        assert goes_on == (leg["messages"][:-2] == before["messages"])
        assert headers["x-slo-ttft-ms"] == ("10200.000" if goes_on else "14000.000")
    assert len({headers["x-session-id"] for _, headers in sent}) == 2
    counts = [2000 + 50 * (len(leg["messages"]) - 1) for leg, _ in sent]
    probes = backend.core.prompt_tokens.total() - sum(counts)
    assert 120 < probes < 150


async def test_sessions_end_at_the_servers_context(stack):
    backend = await stack.backend(profile=replace(A100.slowed(0.1), max_model_len=2500))
    result = await run(backend.url)
    assert not result["errors"] and "50% of the turns" in result["warnings"][0]
    assert not any("x-session-id" in headers for headers in backend.headers)


async def test_a_stuck_server_shows_as_a_wait_and_an_interrupt_reports_what_there_is(stack):
    backend = await stack.backend()

    async def script(body, reply):
        return "emulate" if len(backend.legs) <= 2 else await reply.hang_up()

    backend.script, bench = script, Bench(ClosedLoop([SESSION], Window(1, 100)), 3)
    running = asyncio.create_task(bench.run([backend.url], ProgressLine()))
    await asyncio.sleep(4)
    running.cancel()
    await asyncio.wait([running])
    (result,) = bench.results
    assert (result["turns"], result["still_waiting"]) == (0, 3)
    assert result["seconds"] == pytest.approx(3, abs=0.1) and result["ttft_s"]["max"] > 3
    assert result["lost_minutes_per_hour"] == pytest.approx(60, rel=0.01)


async def test_cache_aware_keeps_each_session_on_the_backend_that_has_it(stack):
    backends = await stack.fleet(2, policy="cache-aware", options={"profile": A100})
    await run(stack.url, live=4, session_header=True)
    homes = [{leg["messages"][0]["content"] for leg in b.legs} for b in backends]
    sessions = [{text for text in home if len(text) > 1000} for home in homes]
    assert all(sessions) and not sessions[0] & sessions[1]
    assert not any("kv_transfer_params" in leg for b in backends for leg in b.legs)


async def test_cache_aware_leaves_a_prefix_only_for_a_far_less_busy_backend(stack):
    backends = await stack.fleet(2, policy="cache-aware", options={"profile": A100})
    asking = []
    for number in range(1, 11):
        body = chat("the same " * 1000 + str(number), max_tokens=20, ignore_eos=True)
        asking.append(asyncio.create_task(stack.ask(body)))
        await eventually(lambda: sum(len(b.legs) for b in backends) == len(asking))
    assert sorted(len(b.legs) for b in backends) == [1, 9]
    await asyncio.gather(*asking)

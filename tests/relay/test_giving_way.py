"""Answers that the scheduler delays on purpose come out as they would have."""

import asyncio
from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from gateway.scheduling.policies.taichi import handoff
from tests.support.stack import chat, eventually, streamed

SMALL = replace(A100, kv_tokens=4000)


@pytest.mark.parametrize("form", [streamed, dict])
@pytest.mark.virtual_time
async def test_batch_work_that_gives_way_goes_on_with_the_same_answer(stack, form):
    backend = await stack.backend(profile=SMALL)
    await stack.start_gateway([backend.url])
    work = form(chat("the slow river " * 600, ignore_eos=True, max_tokens=400, temperature=0))
    answer = asyncio.create_task(stack.ask(work, headers={"x-slo-class": "batch"}))
    await eventually(lambda: any(job.generated > 20 for job in stack.jobs))
    (job,) = stack.jobs
    await stack.ask(streamed(chat("a quick stream " * 700, max_tokens=5)))
    assert job.generated < 100, "the chat did not wait for it"
    assert await answer == await stack.ask(work, (await stack.backend()).url)
    assert stack.metric("moves_total", reason="gave_way") == 1


@pytest.mark.virtual_time
async def test_a_first_token_that_waits_for_its_hand_off_is_the_same(stack, monkeypatch):
    monkeypatch.setattr(handoff, "keeps_first_token", lambda *_: False)
    options, sliders = {"profile": A100}, {"decode_share": 0.5}
    _, decoder = await stack.fleet(policy="taichi", options=options, sliders=sliders)
    await eventually(lambda: stack.gateway.cluster.servers[decoder.name].spec.imports)
    body = streamed(chat("the slow river " * 900, ignore_eos=True, max_tokens=9, temperature=0))
    answer = await stack.ask(body)
    await asyncio.sleep(5)  # The probes of its backends make tokens too.
    before = decoder.core.generated_tokens
    assert await stack.ask(body | {"cache_salt": "cold"}) == answer
    assert decoder.core.transfers == 2 and decoder.core.generated_tokens - before == 9
    assert answer == await stack.ask(body, (await stack.backend()).url)

"""A prefill that goes in slices gives the same answer, whatever happens between two of them."""

import asyncio

import pytest

from gateway.lab.hardware.profile import A100
from tests.support.stack import chat, eventually, streamed

LONG = chat("the slow river " * 1500, max_tokens=12)
TIGHT = {"chat": {"ttft": "30s", "tpot": "35ms", "stall": "80ms"}}


async def beside_streams(stack, count=1):
    """Backends with no connector, each with a stream that cannot afford a whole prefill."""
    backends = [await stack.backend(profile=A100, connector=None) for _ in range(count)]
    listed = [{"url": backend.url, "role": "prefill", "chunk_size": 2048} for backend in backends]
    await stack.start_gateway(listed, classes=TIGHT, flow_decodes=False)
    neighbours = []
    for backend in backends:
        await stack.admin("POST", f"/backends/{backend.name}/drain")
    for number, backend in enumerate(backends):
        await stack.admin("POST", f"/backends/{backend.name}/undrain")
        body = streamed(chat(f"neighbour {number}", ignore_eos=True, max_tokens=200))
        body["echo"] = count > 1  # Such a stream is never moved, so a drain leaves it in place.
        neighbours.append(asyncio.create_task(stack.post(body)))
        await eventually(lambda n=number: sum(job.generated > 20 for job in stack.jobs) > n)
        await stack.admin("POST", f"/backends/{backend.name}/drain")
    for backend in backends:
        await stack.admin("POST", f"/backends/{backend.name}/undrain")
    return backends, asyncio.gather(*neighbours)


async def after_some_slices(stack, backends):
    await eventually(lambda: stack.metric("slices_total") >= 3)
    return next(backend for backend in backends if backend.name == stack.jobs[-1].backend)


@pytest.mark.parametrize("body", [streamed(LONG), LONG, {"prompt": [300, 301] * 2200}])
@pytest.mark.virtual_time
async def test_it_spares_its_neighbour_and_is_not_told_of_as_cached(stack, body):
    (backend,), neighbours = await beside_streams(stack)
    neighbour, computed = stack.jobs[0], backend.core.prompt_tokens["local_compute"]
    reply = await stack.post(body)
    assert stack.metric("slices_total") > 5 and neighbour.stall < 0.1
    assert backend.core.prompt_tokens["local_compute"] - computed < 5000
    assert '"cached_tokens":0' in reply.text
    assert await stack.ask(body) == await stack.ask(body, (await stack.backend()).url)
    await neighbours


@pytest.mark.parametrize("event", ["hang-up", "eviction", "kill", "kill in a slice", "drain"])
@pytest.mark.virtual_time
async def test_it_survives(stack, event):
    backends, neighbours = await beside_streams(stack, 2)
    asking = asyncio.create_task(stack.ask(streamed(LONG)))
    await eventually(lambda: len(stack.jobs) == 3)
    backend = await after_some_slices(stack, backends)
    if event == "hang-up":
        asking.cancel()
        await eventually(lambda: len(stack.jobs) == 2)
        return await neighbours
    if event == "eviction":
        backend.core.engine.cache._idle.clear()
    elif event == "drain":
        await stack.admin("POST", f"/backends/{backend.name}/drain")
    else:
        await eventually(lambda: bool(backend.core.engine.prefilling) == ("slice" in event))
        await backend.kill()
    assert await asking == await stack.ask(streamed(LONG), (await stack.backend()).url)
    await neighbours


@pytest.mark.virtual_time
async def test_a_slice_goes_one_token_past_its_last_block(stack):
    (backend,), neighbours = await beside_streams(stack)
    engine, lengths = backend.core.engine, []
    add = engine.add
    engine.add = lambda sequence: (lengths.append(sequence.tokens), add(sequence))
    await stack.post(LONG)
    assert {length % engine.cache.block_size for length in lengths[:-1]} == {1}
    await neighbours


@pytest.mark.virtual_time
async def test_a_truncated_prompt_is_priced_by_what_is_left_and_is_not_sliced(stack):
    _, neighbours = await beside_streams(stack)
    asking = asyncio.create_task(stack.post(LONG | {"truncate_prompt_tokens": 3000}))
    await eventually(lambda: len(stack.jobs) == 2)
    assert stack.jobs[1].spec.prompt_tokens == 3000
    assert (await asking).status_code == 200 and not stack.metric("slices_total")
    await neighbours

"""What the scheduler is told of a request, and what a client is told in an outage."""

import asyncio
from time import monotonic

import pytest

from tests.support.recording import recorders
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time

TURNS = chat()["messages"] * 2


@pytest.mark.parametrize(
    ("route", "body", "sequences"),
    [
        ("chat/completions", chat(), 1),
        ("chat/completions", chat(n="3"), 3),
        ("chat/completions", chat(n=4, use_beam_search=True), 4),
        ("completions", {"prompt": ["a", "b", "c"], "n": 2}, 6),
        ("completions", {"prompt": [5, 6, 7], "n": -1}, 1),
        ("completions", {"prompt_embeds": ["AA", "AA"], "prompt": "a"}, 3),
        ("embeddings", {"input": [[5, 6], [7]], "n": 9}, 2),
        ("embeddings", {"input": TURNS}, 1),
        ("embeddings", {"messages": [TURNS] * 3}, 3),
        ("responses", {"input": TURNS, "model": "tuned", "made_up": 1}, 1),
    ],
)
async def test_sequences_are_counted_as_vllm_counts_them(stack, route, body, sequences):
    (backend,) = await recorders(stack, [f"/v1/{route}"], options={"adapters": ("tuned",)})
    backend.answer = lambda reply: reply.hang_up()
    asked = asyncio.create_task(stack.http.post(f"{stack.url}/v1/{route}", json=body))
    await eventually(lambda: stack.jobs)
    (job,) = stack.jobs
    assert (job.spec.sequences, job.spec.is_adapter) == (sequences, body.get("model") == "tuned")
    asked.cancel()


async def test_retry_after_grows_with_a_models_outage_and_starts_afresh_with_the_next(stack):
    backend, other = await stack.backend(), await stack.backend(model="other")
    await stack.start_gateway([backend.url, other.url])
    server = stack.gateway.cluster.servers[backend.name]

    async def wait(path="/v1/chat/completions"):
        reply = await stack.http.post(stack.url + path, json=chat(max_tokens=1))
        return int(reply.headers.get("retry-after", 0))

    await backend.kill()
    await eventually(lambda: not server.up)
    await asyncio.sleep(20)
    assert await wait() > 35 and await wait("/tokenize") > 35
    backend = await stack.backend(backend.port)
    await eventually(lambda: server.up)
    stack.gateway.api.outages.look(stack.gateway.cluster.catalog, monotonic())
    await backend.kill()
    await eventually(lambda: not server.up)
    assert 20 <= await wait() < 25  # It has waited ten seconds for the backend.


async def test_five_retries_outlast_a_restart_of_vllm(stack, monkeypatch):
    """opencode gives up after five, and sleeps for as long as each Retry-After says."""
    (backend,), waited = await stack.fleet(1), []
    await backend.kill()
    await eventually(lambda: not stack.gateway.cluster.ready)
    stack.gateway.api.outages.look(stack.gateway.cluster.catalog, monotonic())
    monkeypatch.setattr("gateway.api.responder.monotonic", lambda: monotonic() + sum(waited))
    for _ in range(5):
        waited.append(int((await stack.post(chat())).headers["retry-after"]))
    assert sum(waited) > 110 and max(waited) == 60


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/tokenize", "/v1/models/new", "/v1/models"]
)
async def test_an_adapter_that_has_just_been_loaded_is_found(stack, path):
    (backend,) = await stack.fleet(1, timeouts={"probe_interval": "60s"})
    backend.set_adapters("new")
    body = None if "models" in path else chat(model="new", max_tokens=1)
    reply = await stack.http.request("POST" if body else "GET", stack.url + path, json=body)
    assert reply.is_success and (body or '"new"' in reply.text)

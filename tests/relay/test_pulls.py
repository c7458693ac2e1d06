"""A pull saves a prefix's prefill, and nothing that happens to it changes the answer."""

import asyncio
from dataclasses import replace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.lab.hardware.profile import A100
from tests.support import answers, chaos_requests
from tests.support.pulling import ordering_pulls
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time

EARLIER, ADDED = "the slow river " * 600, "and then? " * 10
# A transfer that takes long enough for something to happen in it.
PROFILE = replace(A100, link_gb_per_s=2)
APIS = {
    "chat": ("/v1/chat/completions", lambda text: chat(text, max_tokens=12)),
    "completion": ("/v1/completions", lambda text: {"prompt": text, "max_tokens": 12}),
    "message": ("/v1/messages", lambda text: chat(text, max_tokens=12)),
    "response": ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 12}),
    "forwarded": ("/v1/responses", lambda text: {"input": text, "max_output_tokens": 12, "a": 1}),
}
TURN = streamed(chat(EARLIER + ADDED, max_tokens=12))


async def after_a_drain(
    stack, api="chat", policy="aggregated", connectors=("nixl",) * 2, tracing=None, **more
):
    """The first backend has the earlier turn and is drained. Every start is to pull from it."""
    backends = [await stack.backend(profile=PROFILE, connector=each) for each in connectors]
    source, (path, body) = backends[0], APIS[api]
    await stack.start_gateway([backend.url for backend in backends], tracing, policy=policy)
    if path == "/v1/responses":
        await stack.http.post(stack.url + path, json={})  # The gateway's samples are computed too.
    await stack.http.post(source.url + path, json=body(EARLIER) | more)
    await stack.admin("POST", f"/backends/{source.name}/drain")
    for backend in backends:
        backend.core.prompt_tokens.clear()
    stack.enter_context(
        ordering_pulls(lambda start: (source.name, start.job.prompt_tokens * 95 // 100))
    )
    return backends


def computed(*backends):
    return sum(backend.core.prompt_tokens["local_compute"] for backend in backends)


async def direct(stack, body):
    return await stack.ask(body, (await stack.backend()).url)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", APIS)
async def test_the_next_turn_is_served_from_pulled_kv(stack, api, stream):
    source, target = await after_a_drain(stack, api, cache_salt="s")
    path, body = APIS[api]
    body = body(EARLIER + ADDED) | {"stream": stream, "cache_salt": "s"}
    body |= {"stream_options": {"include_usage": True}} if stream and "completions" in path else {}

    async def ask(url):
        response = await stack.http.post(url + path, json=body)
        read = {
            "message": (chaos_requests.from_message, chaos_requests.from_named_events),
            "response": (chaos_requests.from_response, chaos_requests.from_named_events),
            "forwarded": (chaos_requests.from_response, chaos_requests.from_named_events),
        }.get(api, (answers.from_whole, answers.from_stream))
        return read[stream](response.content if stream else response.json())

    asking = asyncio.create_task(ask(stack.url))
    await eventually(lambda: stack.jobs)
    (job,) = stack.jobs
    assert await asking == await ask((await stack.backend()).url)
    assert stack.metric("pulls_total", outcome="pulled") == 1
    assert computed(source, target) < job.prompt_tokens / 5
    assert target.core.prompt_tokens["external_kv_transfer"] > job.prompt_tokens * 0.8
    if api in ("chat", "message", "response"):
        assert job.hit.is_reported and job.hit.tokens > job.prompt_tokens * 0.8


async def test_it_can_be_followed_by_a_hand_off(stack):
    backends = await after_a_drain(stack, policy="disaggregated", connectors=("nixl",) * 3)
    assert await stack.ask(TURN) == await direct(stack, TURN)
    assert stack.metric("handoffs_total", outcome="transferred") == 1
    assert computed(*backends) < 400


async def test_it_works_in_push_mode(stack):
    backends = await after_a_drain(stack, connectors=("nixl-push",) * 2)
    assert await stack.ask(TURN) == await direct(stack, TURN)
    assert computed(*backends) < 400


@pytest.mark.parametrize("api", ["chat", "response", "forwarded"])
async def test_what_the_source_had_to_compute_is_not_told_of_as_cached(stack, api):
    source, _ = await after_a_drain(stack, api)
    source.core.engine.cache._idle.clear()
    path, body = APIS[api]
    response = await stack.http.post(stack.url + path, json=body(EARLIER + ADDED))
    assert stack.metric("pulls_total", outcome="pulled") == 1
    assert '"cached_tokens":0' in response.text


async def test_ids_that_are_not_the_prompts_cannot_change_the_answer(stack, monkeypatch):
    await after_a_drain(stack)
    other = b'{"prompt": "%b"}' % (b"the other river " * 600)
    monkeypatch.setattr("gateway.relay.cache_fills.tokenize_body", lambda body: other)
    assert await stack.ask(TURN) == await direct(stack, TURN)
    assert stack.metric("pulls_total", outcome="pulled") == 1


@pytest.mark.parametrize(
    "body", [TURN | {"n": 2}, TURN | {"echo": True}, chat(EARLIER, max_tokens=12, made_up=1)]
)
async def test_a_request_whose_ids_cannot_be_had_is_not_offered_one(stack, body):
    await after_a_drain(stack)
    path = "/v1/messages" if "made_up" in body else "/v1/chat/completions"
    assert (await stack.http.post(stack.url + path, json=body)).is_success
    assert not stack.metric("pulls_total")


async def test_a_pair_that_cannot_move_kv_is_declined(stack):
    await after_a_drain(stack, connectors=("nixl", "nixl-producer"))
    assert await stack.ask(TURN) == await direct(stack, TURN)
    assert stack.metric("pulls_total", outcome="declined") == 1


@pytest.mark.parametrize("moment", ["export", "import"])
@pytest.mark.parametrize(
    "event", ["hang-up", "source dies", "source hangs", "target dies", "target aborts"]
)
async def test_it_survives(stack, event, moment):
    source, *others = await after_a_drain(stack, connectors=("nixl",) * 3)
    asking = asyncio.create_task(stack.ask(TURN))
    await eventually(lambda: source.core.calls)
    target = next(each for each in others if each.name == stack.jobs[0].backend)
    if moment == "import":
        await eventually(lambda: target.core.engine.importing)
    if event == "hang-up":
        asking.cancel()
    elif event == "source hangs":
        source.frozen, source.core.asleep = True, True
        source.core._end_step = lambda: None
    elif event == "target aborts":
        target.core.abort_all()
    else:
        await (source if "source" in event else target).kill()
    if event != "hang-up":
        assert await asking == await direct(stack, TURN)
    if event == "source hangs":
        await source.kill()
    if event.startswith("source"):
        assert stack.metric("pulls_total", outcome=f"{moment}_failed") == 1
        assert not stack.metric("leg_faults_total")
    await stack.assert_clean()
    assert not source.core.leases.expired


async def test_it_has_a_span_that_both_backends_are_told_of(stack):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    source, target = await after_a_drain(stack, tracing=provider)
    await stack.ask(TURN)
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert list(spans)[:5] == ["tokenize", "queue", "pull", "prefill", "decode"]
    assert spans["pull"].attributes["taichi.source"] == source.name
    for headers in (source.headers[-1], target.headers[0]):
        assert f"{spans['pull'].context.span_id:016x}" in headers["traceparent"]

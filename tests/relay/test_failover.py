"""A backend's failure costs its clients nothing, or is told to them plainly."""

import asyncio

import openai
import pytest

from tests.support.stack import PATIENT, SLOW, chat, eventually, streamed
from tests.support.world import direct

pytestmark = pytest.mark.virtual_time

LONG = chat(ignore_eos=True, max_tokens=100)
LONG["messages"].insert(0, {"role": "system", "content": "Be long."})


async def serving(stack, backends, tokens=5):
    await eventually(lambda: stack.jobs and stack.jobs[0].generated >= tokens)
    return next(b for b in backends if b.name == stack.jobs[0].backend)


@pytest.mark.parametrize("how", ["killed", "engine died", "aborted", "frozen"])
@pytest.mark.parametrize("body", [LONG, streamed(LONG)], ids=["whole", "streamed"])
@pytest.mark.failure_case(name="a chat is resumed from text")
@pytest.mark.failure_case(name="usage comes twice")
@pytest.mark.failure_case(name="abort passes for a finish")
async def test_the_answer_goes_on_elsewhere(stack, how, body):
    backends = await stack.fleet(policy="aggregated", timeouts={"probe": "300ms"})
    answer = asyncio.create_task(stack.ask(body))
    backend = await serving(stack, backends)
    if how == "killed":
        await backend.kill()
    elif how == "frozen":
        backend.core.dead = backend.frozen = True
    else:
        backend.core.crash() if how == "engine died" else backend.core.abort_all()
    assert await answer == direct(body)
    assert stack.metric("moves_total", reason="failover") == 1


async def test_a_stream_that_hangs_on_a_healthy_backend_times_out_and_goes_on(stack):
    backends = await stack.fleet(policy="aggregated", timeouts={"between_tokens": "500ms"})
    answer = asyncio.create_task(stack.ask(streamed(LONG)))
    (call,) = (await serving(stack, backends)).core.calls
    call.deliver = lambda events: None
    assert await answer == direct(streamed(LONG))
    assert stack.metric("leg_faults_total", fault="timeout") == 1


async def test_a_stream_that_cannot_go_on_gets_an_error_that_the_client_raises(stack):
    backends = await stack.fleet(policy="aggregated")
    async with openai.AsyncOpenAI(base_url=f"{stack.url}/v1", api_key="x") as client:
        body = chat(stream=True, extra_body={"ignore_eos": True, "echo": True})
        stream = await client.chat.completions.create(**body)
        await (await serving(stack, backends, 2)).kill()
        with pytest.raises(openai.APIError, match="echo") as raised:
            [chunk async for chunk in stream]
    assert "127.0.0.1" not in raised.value.message
    assert stack.metric("slo_requests_total", outcome="failed") == 1


@pytest.mark.parametrize("extra", [{"presence_penalty": 1}, {"n": 2}])
async def test_an_answer_in_one_piece_simply_starts_again(stack, extra):
    backends = await stack.fleet(policy="aggregated")
    answer = asyncio.create_task(stack.post(LONG | extra))
    await eventually(lambda: any(b.core.generated_tokens > 20 for b in backends))
    dying, living = sorted(backends, key=lambda b: -b.core.generated_tokens)
    await dying.kill()
    got, expected = await answer, await stack.post(LONG | extra, living.url)
    for ours, theirs in zip(got.json()["choices"], expected.json()["choices"], strict=True):
        # OpenAI's specification forbids this null, so we may leave it out.
        ours["message"].setdefault("function_call", None)
        assert ours == theirs


@pytest.mark.parametrize(
    ("status", "kind", "data"),
    [
        (503, "text/plain", b"upstream connect error"),
        (500, "application/json", b'{"error": {"message": "at 10.1.1.1", "code": 500}}'),
        (200, "text/event-stream", b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n'),
        (200, "text/event-stream", b"data: [DONE]\n\n"),
        (200, "text/event-stream", b"data: {not json\n\n"),
        (200, "text/html", b"<html>"),
    ],
)
@pytest.mark.failure_case(name="an error under 200")
@pytest.mark.failure_case(name="a plain-text 503")
async def test_a_failure_before_the_first_token_is_retried_elsewhere(stack, status, kind, data):
    bad, good = await stack.fleet(policy="aggregated")

    async def fail(body, reply):
        await reply.write(data, status, kind, last=True)

    bad.script, body = fail, streamed(chat(max_tokens=3))
    for _ in range(12):
        assert await stack.ask(body) == direct(body)
    assert len(bad.legs) <= 4, "a backend that fails every request must get only trials"
    good.script = fail
    response = await stack.post(body)
    assert response.status_code == 502 and "10.1.1.1" not in response.text


@pytest.mark.failure_case(name="a stub passes for an answer")
async def test_tokens_and_then_silence_is_never_a_whole_answer(stack):
    (backend,) = await stack.fleet(1)

    async def stub(body, reply):
        await reply.token("half")
        await reply.write(b"", last=True)

    backend.script = stub
    seen = await stack.ask({"prompt": "x", "stream": True})
    assert (seen.text, seen.finish_reason, seen.error["code"]) == ("half", None, "backend_failed")


async def test_a_backend_that_ignores_the_ids_is_not_believed(stack):
    backends = await stack.fleet(3, "aggregated")
    answer = asyncio.create_task(stack.ask(streamed(LONG)))
    dying = await serving(stack, backends)

    async def start_again_once(body, reply):
        for backend in backends:
            backend.script = None
        role = b'{"choices": [{"delta": {"role": "assistant"}}], "prompt_token_ids": [1]}'
        await reply.write(b"data: %b\n\n" % role)
        await reply.token("WRONG", finish="stop")
        await reply.done()

    for backend in backends:
        backend.script = start_again_once
    await dying.kill()
    assert await answer == direct(streamed(LONG))
    assert stack.metric("leg_faults_total", fault="ids_ignored") == 1


async def test_a_request_that_crashes_backends_cannot_take_the_fleet_down(stack):
    backends = await stack.fleet(4, "aggregated")
    for backend in backends:

        async def crash(body, reply, backend=backend):
            if "poison" in str(body):
                backend.core.crash()
            return "emulate"

        backend.script = crash
    for _ in range(3):
        assert (await stack.ask(chat("poison"))).error["code"] == "request_quarantined"
    assert sum(backend.core.dead for backend in backends) == 2
    assert (await stack.ask(chat())).finish_reason


@pytest.mark.failure_case(name="one failed probe")
async def test_one_slow_probe_cuts_no_stream(stack):
    (backend,) = await stack.fleet(1, timeouts={"probe": "200ms", "probe_interval": "500ms"})
    answer = asyncio.create_task(stack.ask(streamed(LONG)))
    await serving(stack, [backend])
    server, backend.frozen = stack.gateway.cluster.servers[backend.name], True
    await server.check()
    backend.frozen = False
    assert server.up and await answer == direct(streamed(LONG))


async def test_killing_one_backend_of_four_loses_none_of_200_streams(stack):
    backends = await stack.fleet(
        4, "taichi", {"profile": SLOW}, classes=PATIENT, timeouts={"probe_interval": "1s"}
    )
    bodies = [
        chat(f"stream {n}", ignore_eos=True, max_tokens=16, stop="qq" * (n % 2) or None)
        for n in range(200)
    ]
    bodies = [streamed(body) if n % 4 else body for n, body in enumerate(bodies)]
    asked = asyncio.gather(*map(stack.ask, bodies))
    await eventually(lambda: sum(job.generated > 2 for job in stack.jobs) == 200)
    busiest = max(backends, key=lambda backend: len(backend.core.calls))
    streams = len(busiest.core.calls)
    await busiest.kill()
    assert await asked == [direct(body) for body in bodies]
    assert stack.metric("leg_faults_total", fault="lost") == streams >= 50
    # Now and then one is served again without counting as a move.
    assert stack.metric("moves_total", reason="failover") >= streams - 3

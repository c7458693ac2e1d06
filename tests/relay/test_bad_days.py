"""Busy, silent and restarting backends, and errors that are the client's own."""

import asyncio
import json
from dataclasses import replace

import httpx
import pytest
from starlette.responses import JSONResponse

from gateway.lab.hardware.profile import A100
from tests.support.answers import events
from tests.support.engines import start_engine, start_front
from tests.support.stack import PATIENT, SLOW, Served, chat, eventually, streamed
from tests.support.world import direct

pytestmark = pytest.mark.virtual_time

SHORT = {"profile": replace(A100, max_model_len=1000)}
FULL = {
    "error": {
        "message": "The engine is currently busy.",
        "type": "Service Unavailable",
        "code": 503,
    }
}


def answering(body, status=200, kind="application/json"):
    async def script(_, reply):
        data = body if isinstance(body, str) else json.dumps(body)
        await reply.write(data.encode(), status, kind, last=True)

    return script


async def test_backends_whose_queues_are_full_are_asked_ever_less_often_and_then_it_is_429(stack):
    backends = await stack.fleet(policy="aggregated")
    for backend in backends:
        backend.script = answering(FULL, 503)
    response = await stack.post(chat())
    assert response.status_code == 429 and response.headers["retry-after"]
    assert 4 < sum(len(backend.legs) for backend in backends) < 16
    asking = asyncio.create_task(stack.ask(chat()))
    await asyncio.sleep(3)
    backends[0].script = None
    assert await asking == direct(chat())
    assert not any(b["on_trial"] for b in (await stack.admin("GET", "/status")).json()["backends"])


async def test_a_probe_that_met_a_full_queue_is_made_again(stack):
    steady, busy, front = await stack.backend(), await stack.backend(), Served()

    async def full_at_first(scope, receive, send):
        if scope["method"] == "POST" and scope["path"].startswith("/v1") and front.full:
            await send({"type": "http.response.start", "status": 503, "headers": []})
            return await send({"type": "http.response.body", "body": json.dumps(FULL).encode()})
        await busy(scope, receive, send)

    front.full = True
    await front.serve(full_at_first)
    stack.push_async_callback(front.kill)
    await stack.start_gateway([front.url], policy="aggregated")
    front.full = False
    await asyncio.sleep(5)
    body = streamed(chat(ignore_eos=True, max_tokens=300))
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    await stack.admin("POST", "/backends", json={"url": steady.url})
    busy.core.crash()
    assert await asking == direct(body)


@pytest.mark.parametrize("stagger", [0, 0.01, 0.1, 0.7])
async def test_every_answer_outlives_a_restart_of_the_whole_fleet(stack, stagger):
    backends = await stack.fleet(
        4, "taichi", {"profile": SLOW}, classes=PATIENT, timeouts={"probe_interval": "1s"}
    )
    bodies = [chat(f"stream {n}", ignore_eos=True, max_tokens=24) for n in range(30)]
    bodies = [streamed(body) if n % 3 else body for n, body in enumerate(bodies)]
    asked = asyncio.gather(*map(stack.ask, bodies))
    await eventually(lambda: sum(job.generated > 2 for job in stack.jobs) == 30)
    for backend in backends:
        await backend.kill()
        await asyncio.sleep(stagger)
    await asyncio.sleep(5)
    assert len(stack.jobs) == 30, "the answers must outlast the backends"
    for backend in backends:
        await stack.backend(backend.port, profile=SLOW)
    assert await asked == [direct(body) for body in bodies]


async def test_a_request_that_keeps_crashing_the_only_backend_is_stopped(stack):
    (backend,) = await stack.fleet(1)
    asking, crashes = asyncio.create_task(stack.ask(chat())), 0
    while not asking.done():
        backend.script = lambda body, reply: reply.hang_up()
        await eventually(lambda b=backend: b.legs or asking.done())
        crashes += bool(backend.legs)
        await backend.kill()
        await asyncio.sleep(1)
        backend = await stack.backend(backend.port)
    assert asking.result().error["code"] == "request_quarantined" and crashes == 3


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/chat/completions", chat(n=2)),
        ("/v1/messages", chat(max_tokens=5)),
    ],
)
async def test_an_answer_in_one_piece_that_never_comes_goes_elsewhere_or_is_504(stack, path, body):
    backends = await stack.fleet(policy="aggregated", timeouts={"first_token": "2s"})
    backends[1].script = lambda body, reply: reply.hang_up()
    for _ in range(2):
        assert (await stack.http.post(stack.url + path, json=body)).status_code == 200
    assert backends[1].legs
    backends[0].script = backends[1].script
    assert (await stack.http.post(stack.url + path, json=body)).status_code == 504


async def test_a_clients_own_error_inside_a_stream_is_tried_once(stack):
    (backend,) = await stack.fleet(1)
    tgi = {"error": "Input validation error: `top_p` must be > 0.0", "error_type": "validation"}
    newer = {"error": {"message": tgi["error"], "http_status_code": 422}}
    for error in (tgi, newer):
        backend.legs.clear()
        backend.script = answering(f"data: {json.dumps(error)}\n\n", kind="text/event-stream")
        response = await stack.post(streamed(chat()))
        assert (response.status_code, len(backend.legs)) == (422, 1)
        assert "top_p" in response.json()["error"]["message"]


async def test_a_clients_own_error_arrives_whole(stack):
    (backend,) = await stack.fleet(1)
    error = {"code": 400, "message": "too long", "type": "exceed_context_size_error", "n_ctx": 512}
    backend.script = answering({"error": error}, 400)
    seen = (await stack.post(chat())).json()["error"]
    assert seen == error | {"code": "context_length_exceeded", "param": None}


@pytest.mark.parametrize("found_by", ["its backend's status", "its backend's event"])
async def test_context_overflow_has_the_form_that_codex_acts_on(stack, found_by):
    (backend,) = await stack.fleet(1, options=SHORT)
    if "event" in found_by:
        error = {"code": "context_length_exceeded", "message": "Too long."}
        failed = {"type": "response.failed", "response": {"status": "failed", "error": error}}
        backend.script = answering(f"data: {json.dumps(failed)}\n\n", kind="text/event-stream")
    body = {"input": "word " * 2000, "stream": True, "made_up": 1}
    response = await stack.http.post(f"{stack.url}/v1/responses", json=body)
    failed = events(response.text)[0]
    assert (response.status_code, failed["type"], len(backend.legs)) == (200, "response.failed", 1)
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    assert stack.metric("requests_total", code="400") == 1


async def test_context_overflow_has_one_code_whoever_finds_it(stack):
    await stack.fleet(1, options=SHORT)
    for body in ({"prompt": [300] * 2000}, {"prompt": [300] * 900, "max_tokens": 900}):
        response = await stack.post(body)
        assert response.status_code == 400
        assert response.json()["error"]["code"] == "context_length_exceeded"


async def test_a_response_that_is_cut_ends_with_both_events(stack):
    (backend,) = await stack.fleet(1)
    body = {"input": "Hi", "stream": True, "ignore_eos": True, "made_up": 1}
    asking = asyncio.create_task(stack.http.post(f"{stack.url}/v1/responses", json=body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 2)
    await backend.kill()
    first, *_, failed, error = seen = events((await asking).text)
    assert (failed["type"], error["type"]) == ("response.failed", "error")
    assert failed["response"]["id"] == first["response"]["id"]
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/v1/chat/completions"])
async def test_an_empty_answer_that_came_at_once_has_met_its_slo(stack, path):
    engine = await start_engine(stack, "openai")
    await stack.start_gateway([engine.url], classes={"chat": {"ttft": "60s"}})
    ending = {
        "/v1/messages": [
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
            {"type": "message_stop"},
        ],
        "/v1/responses": [{"type": "response.completed", "response": {"status": "completed"}}],
    }.get(path, [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}])

    async def stream(chunks):
        for event in ending:
            yield f"data: {json.dumps(event)}\n\n"

    engine._stream, engine.generates_on = stream, {path}
    body = chat(model="m", input="Hi", stream=True)
    assert (await stack.http.post(stack.url + path, json=body)).status_code == 200
    assert stack.metric("slo_requests_total", outcome="met") == 1


async def test_a_client_that_leaves_after_its_deadline_is_a_miss(stack):
    (backend,) = await stack.fleet(1)
    backend.script = lambda body, reply: reply.hang_up()
    for patience in (0.5, 1.5):
        with pytest.raises(httpx.ReadTimeout):
            await stack.post(streamed(chat()), timeout=patience)
    await eventually(lambda: not stack.jobs)
    assert (
        stack.metric("slo_requests_total")
        == stack.metric("slo_requests_total", outcome="missed")
        == 1
    )
    shown = (await stack.admin("GET", "/dashboard")).json()
    assert shown["attainment"] == {"chat": {"met": 0, "requests": 1}}
    assert shown["verdict"].startswith("Prefill") and shown["recent"][0]["status"] == 499


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/tokenize"])
async def test_requests_wait_for_a_fleet_that_is_away_for_a_second(stack, path):
    backend = await stack.backend()
    await stack.start_gateway([{"url": backend.url, "max_sequences": 1}])

    def ask():
        return stack.http.post(stack.url + path, json=chat(max_tokens=40, ignore_eos=True))

    queued = asyncio.gather(*(ask() for _ in range(5)))
    await asyncio.sleep(0.02)
    await backend.kill()
    await eventually(lambda: not stack.gateway.cluster.servers[backend.name].up)
    arriving = asyncio.gather(*(ask() for _ in range(5)))
    await asyncio.sleep(1)
    await stack.backend(backend.port)
    assert [reply.status_code for reply in (*await queued, *await arriving)] == [200] * 10


@pytest.mark.parametrize("path", ["/v1/embeddings", "/rerank"])
async def test_what_a_backend_does_not_support_is_asked_once(stack, path):
    fronts = [await start_front(stack) for _ in range(2)]
    for front in fronts:
        front.instead[path] = JSONResponse({"error": {"message": "Start with --embeddings"}}, 501)
    await stack.start_gateway([front.url for front in fronts])
    reply = await stack.http.post(stack.url + path, json={"input": "a", "documents": ["a"]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (501, "not_supported")
    assert "--embeddings" in reply.text and reply.headers["x-should-retry"] == "false"
    assert sum(front.calls[path] for front in fronts) == 1
    assert not stack.metric("leg_faults_total") + stack.metric("slo_requests_total")


def pause(seconds):
    """As when the machine does not run this process: the clock moves, and nothing is read."""
    asyncio.get_running_loop()._skipping.now += seconds


async def test_a_pause_of_our_own_while_connecting_is_no_backends_fault(stack, monkeypatch):
    (backend,) = await stack.fleet(1)
    server, loop = stack.gateway.cluster.servers[backend.name], asyncio.get_running_loop()
    connect = loop.create_connection

    async def connect_after_a_pause(*arguments, **options):
        if backend.port in arguments:
            monkeypatch.undo()
            pause(6)
            await asyncio.sleep(0.001)
        return await connect(*arguments, **options)

    server.reconfigure(server.settings, stack.gateway.settings)  # It closes the kept connections.
    monkeypatch.setattr(loop, "create_connection", connect_after_a_pause)
    assert (await stack.post(chat(max_tokens=2))).status_code == 200
    assert server.went_down_at < 0 and not stack.metric("leg_faults_total")


async def test_nor_is_one_in_mid_answer(stack):
    (backend,) = await stack.fleet(1, timeouts={"between_tokens": "2s"})
    backend.paused = True
    asking = asyncio.create_task(stack.ask(streamed(chat(max_tokens=30, ignore_eos=True))))
    await asyncio.sleep(0.5)
    pause(5)
    await asyncio.sleep(0.01)
    backend.paused = False
    assert not (await asking).error and not stack.metric("leg_faults_total")


async def test_a_failover_is_listed_against_the_prefiller_whose_kv_could_not_be_read(stack):
    prefiller, decoder = await stack.fleet()
    seams, services = [], stack.gateway.api.services
    services.on_move = seams.append

    async def lose_the_prefiller(body, reply):
        decoder.script = None
        await prefiller.kill()
        return "emulate"

    decoder.script = lose_the_prefiller
    assert not (await stack.ask(streamed(chat(max_tokens=20, ignore_eos=True)))).error
    assert {seam.source for seam in seams if seam.reason == "failover"} == {prefiller.name}

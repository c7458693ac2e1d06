"""Limits, CORS, health and retries."""

import asyncio
import gc
import json
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest

from gateway.api.calls import Call
from gateway.api.responder import Responder
from gateway.apis.body import Body
from tests.support.stack import QUICK, chat, eventually, streamed

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /health HTTP/1.1\r\nslow: ", 408),
        (b"GET /health HTTP/1.1\r\nlong: " + b"x" * 66_000 + b"\r\n\r\n", 431),
        (b"GET /" + b"x" * 66_000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
    ],
    ids=["slow", "long header", "long path", "not HTTP"],
)
async def test_a_bad_head_gets_a_json_refusal_and_is_closed(stack, sent, status):
    await stack.fleet(1, timeouts={"request_head": "300ms" if status == 408 else "30s"})
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
    writer.write(sent)
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status) and json.loads(body)["error"]["message"]
    writer.close()


@pytest.mark.virtual_time
async def test_a_connection_that_says_nothing_or_trickles_a_refused_body_is_closed(stack):
    await stack.fleet(1, api_keys=["k"], timeouts={"request_head": "200ms"})
    for sent in (b"", b"POST /v1/completions HTTP/1.1\r\ncontent-length: 99999\r\n\r\n"):
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
        writer.write(sent)
        if sent:
            await reader.readuntil(b"}}")
            writer.write(b"x")
        assert await asyncio.wait_for(reader.read(), 20) == b""
        writer.close()


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="a short idle limit")
async def test_an_idle_connection_outlasts_the_limit_on_a_head(stack):
    await stack.fleet(1, timeouts={"request_head": "50ms"})
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
    for _ in range(2):
        writer.write(b"GET /health HTTP/1.1\r\n\r\n")
        assert b"200" in await reader.readuntil(b"}")
        await asyncio.sleep(6)
    assert stack.gateway.settings.timeouts.client_idle > 600
    writer.close()


@pytest.mark.parametrize("origins", [[], ["https://App.example/"]])
async def test_cors_is_off_until_it_is_configured_and_never_covers_admin(stack, origins):
    await stack.fleet(1, api_keys=["k"], cors={"origins": origins})

    async def allowed(path, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        reply = await stack.http.options(stack.url + path, headers=headers)
        return "access-control-allow-origin" in reply.headers

    assert await allowed(CHAT, "https://app.example") == bool(origins)
    assert not await allowed(CHAT, "https://other.example")
    assert not await allowed("/admin/status", "https://app.example")
    headers = {"origin": "https://app.example", "x-api-key": "k"}
    reply = await stack.post(streamed(chat(max_tokens=3)), headers=headers)
    assert ("x-request-id" in reply.headers.get("access-control-expose-headers", "")) == bool(
        origins
    )


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
async def test_keys_cookies_and_engine_fields_stop_at_the_gateway(stack, path):
    backends = await stack.fleet(api_keys=["k"])
    steering = {"kv_transfer_params": {"do_remote_prefill": True}, "priority": -9, "id_slot": 0}
    body = chat(max_tokens=5, input="Hi", max_output_tokens=5, vllm_xargs=steering, **steering)
    headers = {
        "authorization": "Bearer k",
        "x-api-key": "k",
        "cookie": "a=b",
        "x-data-parallel-rank": "1",
    }
    assert (await stack.http.post(stack.url + path, json=body, headers=headers)).is_success
    for backend in backends:
        assert backend.headers[0].keys() == {
            "host",
            "content-type",
            "content-length",
            "x-request-id",
        }
        assert "priority" not in str(backend.legs) and "id_slot" not in str(backend.legs)


@pytest.mark.parametrize(
    "path",
    [
        "/sleep",
        "/v1/load_lora_adapter",
        "/v1/responses/..%2f..%2fsleep",
        "/v1/responses/../sleep",
        "/tokenize/../sleep",
        "/dashboard/..%2froutes.py",
    ],
)
async def test_no_spelling_of_a_path_reaches_a_backends_other_routes(stack, path):
    await stack.fleet(1)
    for method in ("GET", "POST"):
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
        writer.write(f"{method} {path} HTTP/1.1\r\nconnection: close\r\n\r\n".encode())
        assert b"bad_route" in await reader.read()
        writer.close()


async def test_an_admin_cannot_have_a_file_sent_out_as_a_key(stack, tmp_path):
    await stack.fleet(1)
    other = await stack.backend()
    (tmp_path / "secret").write_text("secret")
    body = {"url": other.url, "Key": {"file": str(tmp_path / "secret")}}
    assert (await stack.admin("POST", "/backends", json=body)).status_code == 400


@pytest.mark.virtual_time
async def test_retries_have_a_budget_but_a_first_failover_is_free(stack):
    backends = await stack.fleet(4, policy="aggregated")

    async def broken(body, reply):
        await reply.write(b"{}", status=500, kind="application/json", last=True)

    for backend in backends:
        backend.script = broken
    for number in range(100):
        assert (await stack.post(chat(str(number)))).status_code == 502
    assert 2 * 100 <= sum(len(backend.legs) for backend in backends) <= 2 * 100 + 20 + 100 / 5
    backends[0].script = backends[2].script = backends[3].script = None
    assert all([(await stack.post(chat(max_tokens=1))).is_success for _ in range(12)])


@pytest.mark.virtual_time
async def test_clients_mistakes_never_count_against_a_backend(stack):
    (backend, _) = await stack.fleet(policy="aggregated")
    for _ in range(20):
        assert (await stack.post(chat(temperature=-1))).status_code == 400
    assert not any(
        server.on_trial or not server.up for server in stack.gateway.cluster.servers.values()
    )
    assert len(backend.legs) == 10


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="a sink for requests")
async def test_a_backend_that_passes_its_probes_and_fails_requests_gets_only_trials(stack):
    broken, _ = await stack.fleet(policy="aggregated")

    async def fails(body, reply):
        await reply.write(b"Service Unavailable", status=503, kind="text/plain", last=True)

    broken.script = fails
    for _ in range(30):
        assert (await stack.post(chat(max_tokens=1))).is_success
    assert 3 <= len(broken.legs) <= 6


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="probes zero the load")
async def test_probes_do_not_change_the_load_that_is_booked(stack):
    (backend,) = await stack.fleet(1, timeouts={"probe_interval": "5ms"})
    running = [asyncio.create_task(stack.post(streamed(chat(ignore_eos=True)))) for _ in range(10)]
    await eventually(lambda: len(backend.legs) == 10)
    for _ in range(40):
        assert stack.metric("backend_requests") == 10
        await asyncio.sleep(0.005)
    for task in running:
        task.cancel()


@pytest.mark.parametrize("limit", [300, None])
@pytest.mark.virtual_time
@pytest.mark.failure_case(name="a hidden total limit")
async def test_an_answer_in_one_piece_may_outlast_the_wait_for_a_first_token(stack, limit):
    options = {"profile": replace(QUICK.slowed(10), max_model_len=400)}
    (backend,) = await stack.fleet(1, options=options, timeouts={"first_token": "1s"})
    reply = await stack.post(chat(n=2, max_tokens=limit, ignore_eos=True))
    assert reply.json()["usage"]["completion_tokens"] >= 600 and len(backend.legs) == 1


@pytest.mark.failure_case(name="a 400 is retried")
async def test_a_prompt_that_is_too_long_is_tried_once_and_gets_the_backends_reason(stack):
    prefiller, decoder = await stack.fleet(options={"profile": replace(QUICK, max_model_len=200)})
    reply = await stack.post(streamed(chat(" the" * 300)))
    assert reply.status_code == 400 and "maximum context length" in reply.text
    assert (len(prefiller.legs), len(decoder.legs)) == (1, 0)


@pytest.mark.virtual_time
async def test_a_request_is_freed_without_the_garbage_collector(stack):
    """Full collections are made rare, because they stall every stream."""
    await stack.fleet(tenants={"red": {"keys": "k", "streams": 9}})
    key = {"headers": {"x-api-key": "k"}}
    gc.collect()
    gc.disable()
    try:
        for body in (
            chat(),
            streamed(chat()),
            chat("word " * 2000, n=2),
            chat(temperature=-1),
            chat(model="no"),
        ):
            await stack.post(body, **key)
        for path in ("/v1/messages", "/tokenize"):
            await stack.http.post(stack.url + path, json=chat(stream=True), **key)
        with suppress(TimeoutError):
            await asyncio.wait_for(stack.post(streamed(chat(ignore_eos=True)), **key), 0.3)
        await eventually(lambda: not stack.gateway.api.calls)
        await asyncio.sleep(0.05)
        assert not [each for each in gc.get_objects() if type(each) in (Body, Call, Responder)]
        sent = [each for each in gc.get_objects() if type(each) is httpx.Request]
        assert not [each for each in sent if each.url.host == "backend" and each.content]
    finally:
        gc.enable()

"""Nothing is buffered, and one client's trouble is its own."""

import asyncio
import re
import socket
from pathlib import Path
from random import Random

import httpx
import openai
import pytest

from gateway.lab.hardware.profile import A100
from tests.support.stack import chat, eventually, path_of, streamed


async def in_lockstep(stack, backend, url):
    """The backend withholds each token until the client has the one before, so a buffer hangs."""
    received = asyncio.Queue()

    async def script(body, reply):
        for number in range(20):
            await reply.token(f"t{number}", finish="length" if number == 19 else None)
            await received.get()
        await reply.done()

    backend.script, count = script, 0
    body = {"prompt": "x", "stream": True}
    async with stack.http.stream(
        "POST", f"{url}/v1/completions", json=body, timeout=20
    ) as response:
        async for line in response.aiter_lines():
            if f'"t{count}"' in line:
                count += 1
                received.put_nowait(None)
    assert count == 20 and not stack.metric("leg_faults_total")


async def test_nothing_is_buffered(stack):
    (backend,) = await stack.fleet(1)
    await in_lockstep(stack, backend, stack.url)


@pytest.mark.parametrize("version", ["", "proxy_http_version 1.1;"], ids=["http1.0", "http1.1"])
async def test_nothing_is_buffered_behind_nginx(stack, start_nginx, version):
    (backend,) = await stack.fleet(1)
    url = start_nginx(
        f"server {{ listen PORT; location / {{ proxy_pass {stack.url}; {version} }} }}"
    )
    await in_lockstep(stack, backend, url)


async def test_nothing_is_buffered_by_the_example_nginx_config(stack, start_nginx):
    (backend,) = await stack.fleet(1)
    example = (Path(__file__).parents[2] / "config/nginx.conf").read_text()
    url = start_nginx(example.replace("8443", "PORT").replace("8080", str(stack.port)))
    await in_lockstep(stack, backend, url)


async def test_the_first_token_does_not_wait_for_the_decoder(stack):
    _, decoder = await stack.fleet()
    has_token = asyncio.Event()

    async def script(body, reply):
        await has_token.wait()
        return "emulate"

    decoder.script = script
    body = {"prompt": "hi", "stream": True, "allowed_token_ids": [270]}
    async with stack.http.stream(
        "POST", stack.url + path_of(body), json=body, timeout=20
    ) as response:
        async for line in response.aiter_lines():
            if '"text"' in line:
                has_token.set()
    assert decoder.core.transfers == 1


async def test_a_stream_outlives_its_backend_on_the_real_loop_too(stack):
    backends, body = await stack.fleet(policy="aggregated"), streamed(chat(max_tokens=30))
    for backend in backends:
        backend.paused = True
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated)
    dying, living = sorted(backends, key=lambda backend: not backend.legs)
    living.paused = False
    await dying.kill()
    assert await asking == await stack.ask(body, living.url)
    assert stack.metric("moves_total", reason="failover") == 1


async def test_a_slow_client_slows_only_its_own_stream(stack):
    (backend,) = await stack.fleet(1, limits={"reader_buffer_bytes": 100_000})
    sent = 0

    async def flood(body, reply):
        nonlocal sent
        if body.get("prompt") != "flood":
            return "emulate"
        for sent in range(1, 801):
            await reply.token("x" * 50_000, finish="length" if sent == 800 else None)
        await reply.done()

    backend.script = flood
    slow = socket.socket()
    slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    slow.connect(("127.0.0.1", stack.port))
    reader, writer = await asyncio.open_connection(sock=slow)
    body = b'{"prompt": "flood", "stream": true}'
    head = (
        f"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    writer.write(head.encode() + body)
    await eventually(lambda: any(job.paused for job in stack.jobs))
    assert (await stack.ask(streamed(chat()))).finish_reason
    assert sent < 800
    assert (await reader.read()).count(b"x" * 50_000) == 800
    writer.close()


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="a silent stream is dropped")
@pytest.mark.failure_case(name="keep-alives break clients")
async def test_keep_alives_hold_a_silent_stream_open_and_suit_the_openai_package(stack):
    (backend,) = await stack.fleet(1, timeouts={"keep_alive": "10ms"})

    async def late(body, reply):
        await asyncio.sleep(0.8)
        return "emulate"

    backend.script = late
    text = (await stack.post(chat(stream=True))).text
    assert re.fullmatch(r"(: keep-alive\n)+((: keep-alive\n)*data: .+\n\n)+", text)
    async with openai.AsyncOpenAI(base_url=f"{stack.url}/v1", api_key="x") as client:
        chunks = [c async for c in await client.chat.completions.create(**chat(stream=True))]
    assert chunks[-1].choices[0].finish_reason
    assert stack.metric("ttft_seconds_bucket", le="0.5") == 0


@pytest.mark.parametrize("policy", ["disaggregated", "taichi"])
@pytest.mark.virtual_time
@pytest.mark.failure_case(name="phantom load")
@pytest.mark.failure_case(name="a hang-up between the legs")
async def test_hang_ups_at_random_points_leave_nothing(stack, policy):
    backends = await stack.fleet(4, policy, options={"profile": A100.slowed(0.5)})
    random = Random(1)

    async def hang_up(number):
        await asyncio.sleep(number * 0.015)
        body = chat(f"{number} " + "word " * random.choice([5, 300]), ignore_eos=True)
        with pytest.raises((TimeoutError, httpx.ReadTimeout)):
            async with asyncio.timeout(random.expovariate(1 / 0.1)):
                await stack.post(body | {"stream": number % 2 == 0})

    await asyncio.gather(*map(hang_up, range(100)))
    await stack.assert_clean()
    assert sum(len(backend.legs) for backend in backends) > 50
    assert stack.metric("requests_total", code="499") > 50


@pytest.mark.failure_case(name="a hang-up goes unnoticed")
@pytest.mark.virtual_time
async def test_a_request_that_leaves_the_queue_is_never_sent(stack):
    backend = await stack.backend()
    await stack.start_gateway([{"url": backend.url, "max_sequences": 1}], limits={"queue": 1})
    running = asyncio.create_task(stack.post(chat("first", ignore_eos=True)))
    await eventually(lambda: backend.core.calls)
    queued = asyncio.create_task(stack.post(chat("second")))
    await eventually(lambda: len(stack.jobs) == 2)
    refused = await stack.post(chat("third"))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    queued.cancel()
    await eventually(lambda: len(stack.jobs) == 1)
    running.cancel()
    await stack.assert_clean()
    assert len(backend.legs) == 1


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="SIGTERM cuts streams")
async def test_shutdown_lets_streams_finish_and_gives_the_rest_an_error(stack):
    await stack.fleet(timeouts={"shutdown": "2s"})
    short, endless = (
        asyncio.create_task(stack.ask(streamed(chat(ignore_eos=True, max_tokens=limit))))
        for limit in (100, 100_000)
    )
    await eventually(lambda: sum(job.generated > 0 for job in stack.jobs) == 2)
    finishing = asyncio.create_task(stack.gateway.finish_streams())
    assert (await stack.http.get(f"{stack.url}/ready")).status_code == 503
    assert (await stack.ask(chat())).error["code"] == "shutting_down"
    await finishing
    assert (await short).finish_reason == "length"
    assert (await endless).error["code"] == "shutting_down"


async def test_a_streams_head_is_the_same_whether_or_not_uvicorn_writes_it(stack):
    await stack.fleet(1)

    async def head(**headers):
        reply = await stack.post(streamed(chat(max_tokens=3)), headers=headers)
        assert reply.status_code == 200 and reply.text.endswith("data: [DONE]\n\n")
        varying = ("date", "server-timing", "x-request-id")
        return [(name, name in varying or value) for name, value in reply.headers.items()]

    # A connection that is to close is left to uvicorn.
    ours, uvicorns = await head(), await head(connection="close")
    uvicorns.remove(("connection", "close"))
    assert ours == uvicorns

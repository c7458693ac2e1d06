"""Upgrades, hang-ups, slow uploads, slow readers, shutdown, and a lack of descriptors."""

import asyncio
import json
import resource
import signal
import socket

import pytest

from tests.support.recording import connect, head, read_answer, recorders, request
from tests.support.stack import ADMIN, chat, eventually, streamed

CHAT = "/v1/chat/completions"
H2C = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB"


@pytest.mark.parametrize("form", ["at once", "body later", "chunked"])
async def test_an_offer_of_http2_is_ignored(stack, form):
    await stack.fleet(1)
    data = json.dumps(chat(max_tokens=2)).encode()
    first = head(CHAT, len(data), *H2C)
    if form == "chunked":
        first = first.replace(b"content-length: %d" % len(data), b"transfer-encoding: chunked")
        data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data)
    reader, writer = await connect(stack)
    for _ in range(2):
        if form == "body later":
            writer.write(first)
            await stack.http.get(f"{stack.url}/health")
        writer.write(data if form == "body later" else first + data)
        status, answer = await read_answer(reader)
        assert status == 200 and answer["choices"]


async def test_a_websocket_gets_426_and_the_connection_goes_on(stack):
    await stack.fleet(1)
    probe = b"GET /v1/responses HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n"
    reader, writer = await connect(stack, probe)
    assert (await read_answer(reader))[0] == 426
    writer.write(b"GET /v1/responses HTTP/1.1\r\n\r\n")
    assert (await read_answer(reader))[0] == 405


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/rerank"])
@pytest.mark.failure_case(name="a hang-up goes unnoticed")
async def test_a_hang_up_is_noticed_after_a_body_of_any_size(stack, path):
    (backend,), closed = await recorders(stack, [path]), []

    async def never(reply):
        closed.append(await reply.hang_up())

    backend.answer = never
    for number, size in enumerate((70_000, 100_000, 200_000, 1_000_000), 1):
        _, writer = await connect(stack, request(path, chat(max_tokens=9, user="x" * size)))
        await eventually(lambda n=number: len(backend.seen) == n)
        writer.close()
        await eventually(lambda n=number: len(closed) == n, 5)


@pytest.mark.parametrize("path", [CHAT, "/admin/backends"])
@pytest.mark.parametrize(("piece", "refused"), [(2000, False), (1, True)])
@pytest.mark.virtual_time
async def test_an_upload_may_take_any_time_above_the_lowest_rate(stack, path, piece, refused):
    await stack.fleet(1, timeouts={"request_body": "1s"})
    body = chat(max_tokens=1) if path == CHAT else {"url": (await stack.backend()).url}
    data = json.dumps(body).encode()
    first = head(path, 30 * piece + len(data), "authorization: Bearer admin")
    reader, writer = await connect(stack, first)
    answer = asyncio.create_task(read_answer(reader))
    for _ in range(30):
        writer.write(b" " * piece)
        await asyncio.wait([answer], timeout=0.05)
    writer.write(data)
    assert (await answer)[0] in ((408,) if refused else (200, 201))


async def stop_reading(stack, sent):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", stack.port))
    stack.callback(client.close)
    client.sendall(sent)
    await eventually(lambda: stack.served.server.server_state.connections)


@pytest.mark.parametrize("kind", ["stream", "passed stream", "whole", "whole, then close"])
async def test_a_client_that_stops_reading_is_closed(stack, kind):
    path = "/v1/messages" if kind == "stream" else "/tokenize"
    (backend,) = await recorders(stack, [path], timeouts={"slow_reader": "300ms"})
    event = {"type": "content_block_delta", "delta": {"text": "x" * 100_000}}

    async def flood(reply):
        for _ in range(200):
            await reply.write(b"data: %b\n\n" % json.dumps(event).encode())
        await reply.hang_up()

    backend.answer = flood if "stream" in kind else {"tokens": "x" * 20_000_000}
    closing = ["connection: close"] * ("close" in kind)
    forwarded = chat(stream=True, max_tokens=999, made_up=1)
    await stop_reading(stack, request(path, forwarded, *closing))
    await eventually(lambda: not stack.served.server.server_state.connections, 10)
    await eventually(lambda: stack.metric("requests_total"))
    assert stack.metric("requests_total", code="408" if "stream" in kind else "200") == 1


@pytest.mark.virtual_time
async def test_a_client_that_reads_slowly_gets_all_of_a_large_answer(stack):
    (backend,) = await recorders(stack, ["/tokenize"], timeouts={"slow_reader": "1s"})
    backend.answer = {"tokens": "x" * 30_000_000}
    reader, _ = await connect(stack, request("/tokenize", chat()))
    for _ in range(30):
        await reader.readexactly(1_000_000)
        await asyncio.sleep(0.06)
    assert await reader.readuntil(b'"}')


@pytest.mark.virtual_time
async def test_a_connection_whose_refused_body_came_late_is_closed_when_idle(stack):
    await stack.fleet(1, api_keys=["k"])
    stack.served.server.reconfigure(1, 30, None)
    reader, writer = await connect(stack, head(CHAT, 2))
    assert (await read_answer(reader))[0] == 401
    writer.write(b"{}")
    assert await asyncio.wait_for(reader.read(), 10) == b""


async def test_admins_refusal_of_a_large_body_is_json(stack):
    await stack.fleet(1)

    async def chunks():
        yield b" " * 70_000

    for content in (b" " * 70_000, chunks()):
        reply = await stack.admin("POST", "/backends", content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")


async def serve(stack, processes, tmp_path):
    backend, path = await stack.backend(), tmp_path / "gateway.yaml"
    path.write_text("version: 1\ntokenizer: none\nadmin_key: admin")
    url = processes.start("serve", "--config", str(path), "--backend", backend.url)
    await asyncio.to_thread(processes.wait_until_up, url, path="/ready")
    return backend, url, int(url.rpartition(":")[2]), processes.children[url]


@pytest.mark.failure_case(name="SIGTERM cuts streams")
async def test_sigterm_lets_an_upload_finish_and_answers_the_rest_with_503(
    stack, processes, tmp_path
):
    _, url, port, process = await serve(stack, processes, tmp_path)
    data, waits = json.dumps(chat(max_tokens=1)).encode(), "expect: 100-continue"
    heads = [head(CHAT, len(data), waits)] * 2
    heads.append(head("/admin/backends", 9, waits, "authorization: Bearer admin"))
    (finishing, writer), *stalled = clients = [await connect(stack, h, port) for h in heads]
    for reader, _ in clients:
        assert b"100 Continue" in await reader.readuntil(b"\r\n\r\n")
    process.send_signal(signal.SIGTERM)
    while (await stack.http.get(f"{url}/ready")).is_success:
        pass
    writer.write(data)
    assert (await read_answer(finishing))[0] == 200
    process.send_signal(signal.SIGTERM)  # As its deadline would, this ends the wait.
    for reader, _ in stalled:
        status, answer = await read_answer(reader)
        assert (status, answer["error"]["code"]) == (503, "shutting_down")
    assert await asyncio.to_thread(process.wait, 20) == 0


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it needs Linux")
async def test_with_too_few_descriptors_only_newcomers_suffer(stack, processes, tmp_path):
    backend, url, port, process = await serve(stack, processes, tmp_path)
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (128, 128))
    may_end = asyncio.Event()

    async def held(body, reply):
        await may_end.wait()
        return "emulate"

    backend.script = held
    sent = request(CHAT, chat(max_tokens=2), "x-slo-ttft-ms: 100000")
    running, _ = await connect(stack, sent, port)
    await eventually(lambda: backend.legs)
    for _ in range(40):
        await connect(stack, b"", port)
    crowd = [await connect(stack, sent, port) for _ in range(80)]
    status = await stack.http.get(f"{url}/admin/status", headers=ADMIN, timeout=20)
    assert [each["up"] for each in status.json()["backends"]] == [True]
    may_end.set()
    assert (await read_answer(running))[0] == 200
    assert {(await read_answer(reader))[0] for reader, _ in crowd} == {200, 429}
    assert (await stack.ask(streamed(chat(max_tokens=2)), url)).finish_reason

"""A refusal for overload or an outage is a miss, and its cause is why it was refused."""

import asyncio
import json

import pytest

from gateway.api import calls
from gateway.lab.hardware.profile import A100
from gateway.lab.processes import free_port
from tests.support.logs import logged
from tests.support.overload import flood
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time
SHORT = streamed(chat(max_tokens=5, ignore_eos=True))
REAL = {"profile": A100}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


async def refusals(stack, log, count):
    """Their classes, codes and causes. The metrics must say the same."""
    lines = [line for line in await logged(log, count) if line["status"] != 200]
    assert {line["outcome"] for line in lines} == {"failed"}
    assert stack.metric("slo_requests_total", outcome="failed") == len(lines)
    assert stack.metric("slo_misses_total", cause=lines[0]["cause"]) == len(lines)
    return {(line["slo_class"], line["error_code"], line["cause"]) for line in lines}


@pytest.mark.parametrize(
    "settings", [{"shed": True}, {"limits": {"queue": 2}}, {"limits": {"queue_bytes": 40_000}}]
)
async def test_overload_is_put_down_to_capacity(stack, log, settings):
    await stack.fleet(1, "taichi", REAL, request_log=log, **settings)
    asked = await flood(stack)
    assert await refusals(stack, log, len(asked)) == {("chat", "overloaded", "capacity")}


async def test_a_time_out_is_put_down_to_what_held_it_or_would_have(stack, log):
    classes = {"chat": {"ttft": "1s", "queue_timeout": "4s"}}
    await stack.fleet(1, "taichi", REAL, request_log=log, classes=classes)
    lines = await logged(log, len(await flood(stack, seconds=8)))
    causes = {(line["duration_ms"] > 4000, line["cause"]) for line in lines if line["error_code"]}
    assert causes == {(True, "queue"), (False, "capacity")}


@pytest.mark.parametrize(
    ("tokens", "headers", "upload", "cause"),
    [
        (10, {"x-slo-ttft-ms": "1"}, 0, "tight_slo"),
        (15_000, {"x-slo-ttft-ms": "1000"}, 0, "long_prompt"),
        (10, {}, 2, "intake"),
    ],
)
async def test_what_is_shed_for_a_reason_of_its_own_is_not(
    stack, log, tokens, headers, upload, cause
):
    (backend,) = await stack.fleet(1, "taichi", REAL, request_log=log, shed=True)
    running = asyncio.create_task(stack.post(SHORT | {"max_tokens": 200}))
    await eventually(lambda: backend.legs)

    async def body():
        yield b" "
        await asyncio.sleep(upload)
        yield json.dumps({"model": "emulated", "prompt": [7] * tokens}).encode()

    await stack.http.post(f"{stack.url}/v1/completions", content=body(), headers=headers)
    await running
    assert await refusals(stack, log, 2) == {("chat", "overloaded", cause)}


async def test_backends_that_are_busy_have_not_failed(stack, log):
    (backend,) = await stack.fleet(1, request_log=log)
    busy = b'{"error": {"message": "The queue is full."}}'
    backend.script = lambda _, reply: reply.write(busy, 429, "application/json", last=True)
    await stack.post(chat())
    assert await refusals(stack, log, 1) == {("chat", "overloaded", "capacity")}


async def test_all_backends_are_down_from_the_start(stack, log):
    await stack.start_gateway([f"http://127.0.0.1:{free_port()}"], wait=False, request_log=log)
    for name in "Agent", "a class of the client's own":
        assert (await stack.post(chat(), headers={"x-slo-class": name})).status_code == 503
    found = await refusals(stack, log, 2)
    assert found == {(name, "no_backend", "no_backend") for name in ("agent", "chat")}


async def test_all_backends_go_down(stack, log):
    (backend,) = await stack.fleet(1, request_log=log)
    await backend.kill()
    for _ in range(2):
        await stack.post(chat())
    assert await refusals(stack, log, 2) == {("chat", "no_backend", "no_backend")}


@pytest.mark.parametrize("shed", [False, True])
async def test_a_wait_for_a_backend_to_come_back_is_not_overload(stack, log, shed):
    (backend,) = await stack.fleet(1, "taichi", request_log=log, shed=shed)
    await backend.kill()
    await eventually(lambda: not stack.metric("backends_usable"))
    asked = asyncio.gather(stack.post(SHORT), stack.post(SHORT))
    await asyncio.sleep(3)
    await stack.backend(backend.port)
    await asked
    assert [line["cause"] for line in await logged(log, 2)] == ["no_backend"] * 2


@pytest.mark.parametrize("code", ["overloaded", "shutting_down"])
async def test_more_backends_would_not_help_a_gateway_that_is_full_or_stopping(
    stack, log, monkeypatch, code
):
    await stack.fleet(1, request_log=log)
    if code == "overloaded":
        monkeypatch.setattr(calls, "most_calls", lambda: 0)
    else:
        await stack.gateway.finish_streams()
    await stack.post(chat())
    assert await refusals(stack, log, 1) == {("chat", code, "gateway")}


async def test_a_model_that_is_not_served_is_logged_unless_it_is_a_key(stack, log):
    await stack.fleet(1, request_log=log, api_keys="secret")
    for model in "gpt-9", "secret", "x" * 300, "emulated":
        await stack.post(SHORT | {"model": model}, headers={"x-api-key": "secret"})
    lines = await logged(log, 4)
    assert [line["requested_model"] for line in lines] == ["gpt-9", None, "x" * 200, None]
    assert [line["outcome"] for line in lines] == ["left"] * 3 + ["met"]

"""A class's time-out in the queue, and its allowance for long prompts, as clients see them."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from gateway.config import Settings, validate
from gateway.lab.hardware.profile import A100
from tests.support.logs import logged, turns
from tests.support.sizes import long_variant
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time
SHORT, LARGE = chat(max_tokens=2), chat("word " * 300, max_tokens=1)
RESPONSE = {"model": "emulated", "input": "Hello", "max_output_tokens": 2}
CALLS = [
    ("/v1/chat/completions", SHORT),
    ("/v1/completions", {"model": "emulated", "prompt": "Hello"}),
    ("/v1/messages", SHORT),
    ("/v1/responses", RESPONSE),
    ("/v1/responses", RESPONSE | {"store": False}),
]


@asynccontextmanager
async def full_fleet(stack, timeout, **settings):
    """One backend, whose only sequence is taken, and a more patient request that waits for it."""
    backend = await stack.backend()
    listed, classes = (
        [{"url": backend.url, "max_sequences": 1}],
        {"chat": {"queue_timeout": timeout}},
    )
    await stack.start_gateway(listed, classes=classes, **settings)
    done = asyncio.Event()

    async def holds(body, reply):
        await done.wait()
        return "emulate"

    backend.script = holds
    running = asyncio.create_task(stack.post(SHORT))
    await eventually(lambda: backend.legs)
    ahead = asyncio.create_task(stack.post(LARGE, headers={"x-slo-class": "codegen"}))
    await eventually(lambda: len(stack.jobs) == 2)
    yield
    done.set()
    assert (await running).is_success and (await ahead).is_success


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=long_variant)])
@pytest.mark.parametrize(("path", "body"), CALLS)
async def test_it_is_a_429_that_counts_against_attainment(stack, tmp_path, path, body, stream):
    async with full_fleet(stack, "5s", request_log=(log := tmp_path / "log")):
        refused = await stack.http.post(stack.url + path, json=body | {"stream": stream})
        (line,) = await logged(log, 1)
    assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    assert 1 < int(refused.headers["retry-after"]) <= 60
    assert (line["outcome"], line["error_code"]) == ("failed", "queue_timeout")
    assert line["spent_ms"]["queue"] == pytest.approx(5000, abs=300)
    assert line["cause"] in ("queue", "room") and not line["input_tokens"]
    assert stack.metric("slo_requests_total", outcome="failed") == 1
    assert stack.metric("refusals_total", cause="queue_timeout") == 1


@pytest.mark.parametrize(("path", "body"), CALLS)
async def test_after_keep_alives_it_is_an_event_that_says_how_long_to_wait(stack, path, body):
    async with full_fleet(stack, "20s"):
        answer = await stack.http.post(stack.url + path, json=body | {"stream": True})
    error = json.loads(answer.text.rpartition("data: ")[2])["error"]
    assert (answer.status_code, error["type"]) == (200, "rate_limit_error")
    wait = int(error["message"].rpartition("Try again in ")[2].removesuffix("s."))
    assert 5 < wait <= 60 and (path == "/v1/messages" or error["retry_after"] == wait)
    assert stack.metric("requests_total", code="429") == 1


@pytest.mark.parametrize("limits", [{"queue": 1}, {"queue_bytes": 2000}])
async def test_a_full_queue_tells_the_same_wait(stack, limits):
    async with full_fleet(stack, "off", limits=limits):
        await asyncio.sleep(10)
        refused = await stack.post(LARGE)
    assert refused.json()["error"]["code"] == "overloaded"
    assert 5 < int(refused.headers["retry-after"]) <= 60


@pytest.mark.parametrize(("per_1k", "outcome"), [("off", "missed"), ("500ms", "met")])
async def test_a_long_prompt_is_judged_with_its_allowance(stack, tmp_path, per_1k, outcome):
    log, classes = tmp_path / "log", {"chat": {"ttft": "200ms", "ttft_per_1k": per_1k}}
    await stack.fleet(1, "taichi", {"profile": A100}, classes=classes, request_log=log)
    await stack.post(turns(2))
    (line,) = await logged(log, 1)
    allowance = 0 if per_1k == "off" else line["input_tokens"] / 2
    assert line["ttft_slo_ms"] == pytest.approx(200 + allowance, rel=0.3)
    assert line["outcome"] == outcome and stack.metric("slo_requests_total", outcome=outcome) == 1


def test_the_defaults_and_a_models_own():
    common = {"agent": {"ttft_per_1k": "50ms", "queue_timeout": "off"}}
    own = {"m": {"classes": {"agent": {"ttft_per_1k": False}, "batch": {"queue_timeout": "1h"}}}}
    settings, off = validate(Settings, {"classes": common, "models": own}), float("inf")
    for model, agent, batch in (None, 0.05, off), ("m", 0, 3600):
        classes = settings.slo_classes(model)
        assert [classes[n].longest_queued for n in ("chat", "agent", "batch")] == [600, off, batch]
        assert [classes[name].ttft_per_1k for name in ("chat", "agent")] == [0, agent]

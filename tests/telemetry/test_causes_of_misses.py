"""Each miss says where its time went and why."""

import asyncio
import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.lab.hardware.profile import A100
from tests.support.logs import logged, turns
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time
SHORT = streamed(chat(max_tokens=5, ignore_eos=True))
FIXED = {"chat": {"ttft": "1s", "tpot": "100ms"}}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


async def explained(stack, log, count=1):
    line = (await logged(log, count))[-1]
    assert sum(line["spent_ms"].values()) == pytest.approx(line["duration_ms"], abs=0.1)
    assert stack.metric("slo_misses_total", cause=line["cause"]) >= 1
    return line["cause"], max(line["spent_ms"], key=line["spent_ms"].get)


async def slow_start(body, reply):
    await asyncio.sleep(3)
    return "emulate"


async def test_a_request_that_met_its_slos_needs_no_cause(stack, log):
    await stack.fleet(1, request_log=log)
    await stack.post(SHORT)
    (line,) = await logged(log, 1)
    assert (line["outcome"], line["cause"], line["spent_ms"]) == ("met", None, None)


async def test_a_slow_upload(stack, log):
    await stack.fleet(1, request_log=log)

    async def slowly():
        yield b" "
        await asyncio.sleep(2)
        yield json.dumps(SHORT).encode()

    await stack.http.post(f"{stack.url}/v1/chat/completions", content=slowly())
    assert await explained(stack, log) == ("intake", "intake")


async def test_a_full_backend(stack, log):
    backend = await stack.backend(profile=A100)
    await stack.start_gateway([{"url": backend.url, "max_sequences": 1}], request_log=log)
    running = asyncio.create_task(stack.post(SHORT | {"max_tokens": 200}))
    await eventually(lambda: backend.legs)
    waiting = asyncio.create_task(stack.post(SHORT))
    await asyncio.sleep(2)
    assert stack.metric("late_requests") == 1 and 1.9 < stack.metric("oldest_wait_seconds") < 2.1
    await asyncio.gather(running, waiting)
    cause, part = await explained(stack, log, 2)
    assert cause in ("queue", "room") and part == "queue"
    assert stack.metric("late_requests") == stack.metric("oldest_wait_seconds") == 0


async def test_a_long_prompt(stack, log):
    await stack.fleet(1, options={"profile": A100}, request_log=log, classes=FIXED)
    await stack.post(turns(5))
    assert await explained(stack, log) == ("long_prompt", "prefill")


@pytest.mark.parametrize("reason", ["evicted", "backend_gone"])
async def test_a_cold_turn_says_why(stack, log, reason):
    options = {"profile": replace(A100, kv_tokens=8000), "connector": None}
    classes = {"chat": {"ttft": "150ms"}}
    backends = await stack.fleet(2, options=options, classes=classes, request_log=log)
    body = turns(1)

    async def next_turn():
        body["messages"].append({"role": "user", "content": "Go on."})
        await stack.post(body)

    await next_turn()
    await next_turn()
    home = next(backend for backend in backends if backend.legs)
    if reason == "evicted":
        for topic in "sun", "snow":
            await stack.post(turns(1, topic), home.url)
    else:
        await home.kill()
        await eventually(lambda: stack.metric("backends_usable") == 1)
    await next_turn()
    assert await explained(stack, log, 3) == ("cold_cache", "prefill")
    lines = await logged(log, 3)
    assert [line["cold"] for line in lines] == ["new", None, reason]
    assert len({line["session"] for line in lines}) == 1
    assert stack.metric("cold_turns_total", reason=reason) == 1


async def test_a_prompt_under_a_block_is_not_taken_for_evicted(stack, log):
    await stack.fleet(1, request_log=log)
    for _ in range(2):
        await stack.post(SHORT)
    assert [line["cold"] for line in await logged(log, 2)] == ["new", None]


async def test_a_backend_that_is_slow_to_begin_and_the_trace_says_the_same(stack, log):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    keys = {"name": "ci", "key": "k"}
    (backend,) = await stack.fleet(1, request_log=log, tracing=provider, api_keys=keys)
    backend.script = slow_start
    await stack.post(SHORT | {"user": "alice"}, headers={"x-api-key": "k", "x-session-id": "s"})
    assert await explained(stack, log) == ("slow_backend", "prefill")
    (line,), root = await logged(log, 1), exporter.get_finished_spans()[-1]
    assert line["trace_id"] == f"{root.context.trace_id:032x}"
    for name in ("key", "user", "session", "cause", "cached_tokens", "added_tokens"):
        assert root.attributes[f"taichi.{name}"] == line[name]
    assert root.attributes["taichi.spent_ms.prefill"] > 3000


async def test_a_backend_that_is_slow_to_go_on(stack, log):
    _, decoder = await stack.fleet(options={"profile": A100}, request_log=log, classes=FIXED)
    decoder.paused = True
    asked = asyncio.create_task(stack.post(SHORT | {"max_tokens": 20}))
    await asyncio.sleep(4)
    decoder.paused = False
    await asked
    assert await explained(stack, log) == ("slow_backend", "decode")
    assert (await logged(log, 1))[0]["cause_backend"] == decoder.name


async def test_a_slow_prefill_is_not_blamed_on_the_decoder(stack, log):
    prefiller, _ = await stack.fleet(request_log=log)
    prefiller.script = slow_start
    await stack.post(SHORT)
    (line,) = await logged(log, 1)
    assert (line["cause"], line["cause_backend"]) == ("slow_backend", prefiller.name)


@pytest.mark.parametrize("policy", ["taichi", "aggregated"])
@pytest.mark.parametrize("slo", ["ttft", "tpot"])
async def test_an_slo_that_no_backend_could_meet(stack, log, policy, slo):
    await stack.fleet(1, policy, {"profile": A100}, request_log=log)
    for _ in range(3):
        await stack.post(SHORT | {"max_tokens": 20}, headers={f"x-slo-{slo}-ms": "2"})
    for line in await logged(log, 3):
        assert (line["cause"], line["cause_backend"]) == ("tight_slo", None)
        assert line[f"idle_{slo}_ms"] == pytest.approx(line[f"{slo}_ms"], rel=0.7)


async def test_a_slow_hand_off(stack, log):
    _, decoder = await stack.fleet(request_log=log)
    decoder.script = slow_start
    await stack.post(SHORT)
    assert await explained(stack, log) == ("move", "move")


async def test_a_backend_that_goes_silent_in_mid_answer(stack, log):
    timeouts = {"between_tokens": "10s"}
    backends = await stack.fleet(
        2, "aggregated", {"profile": A100}, timeouts=timeouts, request_log=log
    )
    for backend in backends:
        backend.paused = True
    asked = asyncio.create_task(stack.post(SHORT | {"max_tokens": 20}))
    await eventually(lambda: any(job.generated for job in stack.jobs))
    other, silent = sorted(backends, key=lambda backend: len(backend.legs))
    other.paused = False
    await asked
    silent.paused = False
    assert await explained(stack, log) == ("backend_fault", "failed_legs")
    assert (await logged(log, 1))[0]["cause_backend"] == silent.name


async def test_the_manuals_command_finds_the_cause_from_a_name_and_a_time(stack, log, program):
    (backend,) = await stack.fleet(1, request_log=log)
    await stack.post(SHORT | {"user": "alice"})
    backend.script = slow_start
    for user in "alice", "bob":
        await stack.post(SHORT | {"user": user}, headers={"x-request-id": f"{user}-slow"})
    lines = await logged(log, 3)
    dated = [line | {"timestamp": 3600 * hour + 300.5} for hour in (12, 13) for line in lines]
    log.write_text("\n".join(['{"torn', '{"action": "reload"}', *map(json.dumps, dated)]))
    manual = (Path(__file__).parents[2] / "docs/observability.md").read_text()
    (command,) = re.findall(r"```sh\njq (.*?)```", manual, re.DOTALL)
    where = {"cwd": log.parent, "env": os.environ | {"TZ": "CET-1"}}
    command = f"{program('jq')} {command}"
    shown = json.loads(
        await asyncio.to_thread(subprocess.check_output, command, shell=True, **where)
    )
    assert (shown["time"], shown["request_id"]) == ("1970-01-01 14:05:00", "alice-slow")
    assert shown["cause"] == "slow_backend"

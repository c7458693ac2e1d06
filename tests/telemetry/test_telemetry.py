import asyncio
import json
import re
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.lab.workloads.traces import read_trace
from gateway.telemetry.metrics import Metrics
from tests.support.stack import chat, eventually, streamed

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


@pytest.mark.virtual_time
@pytest.mark.failure_case(name="traces are split")
async def test_one_trace_tells_why_and_reaches_every_leg(stack, tracing):
    provider, finished = tracing
    backends = await stack.fleet(3, "taichi", tracing=provider, classes={"chat": {"tpot": "20ms"}})
    answer = asyncio.create_task(
        stack.ask(streamed(chat("a secret", ignore_eos=True, max_tokens=200)), headers=TRACED)
    )
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 3)
    await stack.admin("POST", f"/backends/{(drained := stack.jobs[0].backend)}/drain")
    await eventually(lambda: stack.jobs[0].backend != drained and stack.jobs[0].stage == "decoding")
    await next(b for b in backends if b.name == stack.jobs[0].backend).kill()
    await answer

    *phases, root = finished()
    assert [span.name for span in phases] == [
        *("tokenize", "queue", "prefill", "hand-off", "decode"),
        *("migration", "decode", "failover", "decode"),
    ]
    assert (root.name, f"{root.parent.span_id:016x}") == ("chat emulated", PARENT)
    assert {f"{span.context.trace_id:032x}" for span in phases} == {TRACE}
    assert root.attributes["gen_ai.usage.output_tokens"] == 200
    assert root.attributes["gen_ai.server.time_to_first_token"] > 0
    for span in phases:
        if span.name in ("prefill", "hand-off", "migration", "failover"):
            told = {f"taichi.{key}" for key in ("reason", "backend", "predicted_ms", "actual_ms")}
            assert told <= span.attributes.keys(), span.name
    assert phases[5].attributes["taichi.reason"] == "drain"
    assert phases[5].attributes["taichi.actual_ms"] > 0
    ours = {f"{span.context.span_id:016x}" for span in phases}
    for headers in (headers for backend in backends for headers in backend.headers):
        _, trace, parent, _ = headers["traceparent"].split("-")
        assert trace == TRACE and parent in ours
    assert "secret" not in "".join(span.to_json() for span in finished())


async def test_with_tracing_off_the_clients_context_still_passes(stack):
    (backend,) = await stack.fleet(1)
    await stack.ask(chat(), headers=TRACED)
    assert backend.headers[0]["traceparent"] == TRACED["traceparent"]


async def test_metrics_count_status_attainment_and_hand_offs(stack):
    await stack.fleet()
    await stack.ask(chat(), headers={"x-slo-ttft-ms": "60000", "x-slo-tpot-ms": "60000"})
    hasty = {"x-slo-class": "agent", "x-llm-d-slo-ttft-ms": "0.001"}
    await stack.ask(streamed(chat()), headers=hasty)
    await stack.ask(chat(model="none"))
    assert (
        stack.metric("requests_total", code="200"),
        stack.metric("requests_total", code="404"),
    ) == (2, 1)
    assert stack.metric("slo_requests_total", slo_class="chat", outcome="met") == 1
    assert stack.metric("slo_requests_total", slo_class="agent", outcome="missed") == 1
    for name in (
        "ttft_seconds_count",
        "tpot_seconds_count",
        "stall_seconds_count",
        "handoffs_total",
    ):
        assert stack.metric(name) == 2
    assert stack.metric("backend_role", role="decode") == 1


@pytest.mark.virtual_time
async def test_an_slo_that_cannot_be_met_is_named_once_with_what_could_be(stack, caplog):
    await stack.fleet(1, "taichi", classes={"chat": {"tpot": "0.1ms"}})
    for number in range(4):
        assert (await stack.ask(chat(str(number), max_tokens=40))).finish_reason
    await eventually(lambda: "cannot meet its TPOT SLO" in caplog.text)
    assert stack.metric("slo_unmeetable", slo_class="chat", slo="tpot") > 0.001
    assert caplog.text.count("cannot meet its TPOT") == 1


@pytest.mark.parametrize("extra", [{}, {"tools": [{"function": {"name": "f"}}]}])
async def test_the_request_log_has_no_text_and_replays(stack, tmp_path, extra):
    path = tmp_path / "requests.jsonl"
    await stack.fleet(request_log=str(path))
    seen = await stack.ask(chat("a secret", **extra), headers={"x-slo-class": "codegen"})
    await eventually(path.read_text)
    assert "secret" not in path.read_text() and len(json.loads(path.read_text())["legs"]) == 2
    (request,) = read_trace(path)
    assert (request.prompt, request.output) == seen.usage[:2]
    assert (request.slo.name, request.slo.ttft, request.slo.tpot) == ("codegen", 10, 0.05)


def test_the_docs_name_every_metric():
    names = re.findall(r"# TYPE (taichi_\w+)", Metrics().render([]).decode())
    docs = (Path(__file__).parents[2] / "docs/observability.md").read_text()
    assert len(names) > 20
    assert not [name for name in names if name not in docs and not name.endswith("_created")]


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", chat(max_tokens=3, stream=True)),
        ("/v1/messages", chat(max_tokens=3)),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3, "stream": True}),
    ],
)
async def test_the_root_span_follows_opentelemetrys_conventions(stack, tracing, path, body):
    provider, finished = tracing
    await stack.fleet(1, tracing=provider)
    reply = await stack.http.post(stack.url + path, json=body, headers={"x-session-id": "s"})
    root = {
        name.removeprefix("gen_ai."): value for name, value in finished()[-1].attributes.items()
    }
    assert f'"{root["response.id"]}"' in reply.text
    assert (root["response.model"], root["request.max_tokens"]) == ("emulated", 3)
    assert root["response.finish_reasons"] == ("length",)
    assert root["usage.cache_read.input_tokens"] == 0
    assert root["conversation.id"] == root["taichi.session"]
    assert ("response.time_to_first_chunk" in root) == ("stream" in body)

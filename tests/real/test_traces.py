"""Jaeger shows one trace, from a client through the gateway into each vLLM that served it."""

import json
import os
import time
from uuid import uuid4

import httpx
import pytest
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

OTLP, PAGE = os.environ.get("TAICHI_TEST_JAEGER", "").split() or (None, None)
pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not OTLP, reason="TAICHI_TEST_JAEGER is not set"),
]

CLIENT_KEY, WORD, SALT, LENGTH = "key-of-a-client", "zanzibar", uuid4().hex, 40
TURNS = [{"role": "user", "content": f"Write a long story about {WORD} and a lighthouse. " * 6}]
BODIES = {
    "/v1/chat/completions": {"messages": TURNS, "max_tokens": LENGTH},
    "/v1/completions": {"prompt": TURNS[0]["content"], "max_tokens": LENGTH},
    "/v1/messages": {"messages": TURNS, "max_tokens": LENGTH},
    "/v1/responses": {"input": TURNS, "max_output_tokens": LENGTH, "store": False},
}


class Trace:
    """What Jaeger has of one trace so far."""

    def __init__(self, found):
        self.text, self.spans = json.dumps(found), {}
        for span in sorted(found["spans"], key=lambda span: span["startTime"]):
            span["service"] = found["processes"][span["processID"]]["serviceName"]
            span["parent"] = span["references"][0]["spanID"] if span["references"] else None
            span["tags"] = {tag["key"]: tag["value"] for tag in span["tags"]}
            self.spans[span["spanID"]] = span

    def of(self, service):
        return [span for span in self.spans.values() if span["service"] == service]

    def is_whole(self, exported_in):
        """Each server sends its spans in its own time. Only the last leg makes several tokens."""
        parents = {span["parent"] for span in self.spans.values()} - {None}
        if not (self.of("client") and parents <= self.spans.keys()):
            return False
        legs = [(name, count) for name, made in self.phases() for count in made]
        return any(n > 1 for _, n in legs) and (not exported_in or (exported_in, 1) in legs)

    def phases(self):
        """Each of the gateway's phases, with the tokens that each vLLM span under it made."""
        (client,), (root, *phases) = self.of("client"), self.of("taichi-gateway")
        assert (client["parent"], root["parent"]) == (None, client["spanID"])
        assert {phase["parent"] for phase in phases} == {root["spanID"]}
        made = {phase["spanID"]: [] for phase in phases}
        for span in self.of("vllm"):
            assert span["operationName"] == "llm_request"
            made[span["parent"]].append(int(span["tags"]["gen_ai.usage.completion_tokens"]))
        return [(phase["operationName"], made[phase["spanID"]]) for phase in phases]

    def tag(self, phase, name):
        (span,) = (span for span in self.spans.values() if span["operationName"] == phase)
        return span["tags"][f"taichi.{name}"]


@pytest.fixture
def start(fleet, processes, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", OTLP)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "200")
    monkeypatch.setenv("TAICHI_API_KEY", CLIENT_KEY)
    monkeypatch.setenv("TAICHI_BACKEND_KEY", os.environ.get("TAICHI_BACKEND_KEY", "key-of-vllm"))
    yield lambda policy: fleet.start_gateway(processes, policy)
    for url in list(processes.children):
        processes.kill(url)


def ask(fleet, gateway, path="/v1/chat/completions", action=None):
    """Streams an answer inside a span of its own, and returns that trace's id."""
    provider = TracerProvider(resource=Resource.create({"service.name": "client"}))
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{OTLP}/v1/traces")))
    body = {"model": fleet.model, "stream": True, "temperature": 0, "ignore_eos": True}
    body |= BODIES[path] | {"cache_salt": SALT + uuid4().hex}
    with provider.get_tracer("test").start_as_current_span("ask") as span:
        propagate.inject(headers := {"authorization": f"Bearer {CLIENT_KEY}"})
        with fleet.http.stream("POST", gateway + path, json=body, headers=headers) as reply:
            for number, _ in enumerate(filter(None, reply.raise_for_status().iter_lines())):
                if action and number == 7:
                    action(gateway)
    provider.shutdown()
    return f"{span.get_span_context().trace_id:032x}"


def read(trace_id, exported_in=None):
    deadline = time.monotonic() + 60
    while True:
        assert time.monotonic() < deadline, f"Jaeger lacks a part of {trace_id}"
        found = httpx.get(f"{PAGE}/api/traces/{trace_id}", timeout=60).json()["data"]
        if found and (trace := Trace(found[0])).is_whole(exported_in):
            break
        time.sleep(1)
    for secret in WORD, SALT, CLIENT_KEY, os.environ["TAICHI_BACKEND_KEY"]:
        assert secret.lower() not in trace.text.lower()
    print(f"{PAGE}/trace/{trace_id}", trace.phases())
    return trace


BEGINNING = [("tokenize", []), ("queue", [])]


def test_a_pinned_request_on_each_api(fleet, start):
    gateway = start("aggregated")
    for trace_id in [ask(fleet, gateway, path) for path in BODIES]:
        trace = read(trace_id)
        made = int(trace.of("taichi-gateway")[0]["tags"]["gen_ai.usage.output_tokens"])
        assert trace.phases() == [*BEGINNING, ("prefill", [made]), ("decode", [])]


def test_a_hand_off(fleet, start):
    trace = read(ask(fleet, start("disaggregated")), exported_in="prefill")
    legs = [("prefill", [1]), ("hand-off", [LENGTH - 1]), ("decode", [])]
    assert trace.phases() == BEGINNING + legs
    assert trace.tag("prefill", "backend") != trace.tag("hand-off", "backend")


def test_a_drain(fleet, start):
    """The leg that is cut has no span, since vLLM writes none for a request that it aborts."""
    trace = read(ask(fleet, start("aggregated"), action=fleet.drain), exported_in="migration")
    *before, (decode, checks), migration, after = trace.phases()
    assert before == [*BEGINNING, ("prefill", [])] and decode == "decode" and set(checks) <= {1}
    left = LENGTH - int(trace.tag("migration", "tokens"))
    # The export's token may be drawn again.
    assert migration in [("migration", [1, made]) for made in (left - 1, left)]
    assert after == ("decode", [])


def test_a_failover(fleet, start, kill):
    trace = read(ask(fleet, start("aggregated"), action=kill))
    *before, (failover, (*checks, made)), after = trace.phases()
    assert before == [*BEGINNING, ("prefill", []), ("decode", [])] and after == ("decode", [])
    assert failover == "failover" and set(checks) <= {1}
    assert made == LENGTH - int(trace.tag("failover", "tokens"))

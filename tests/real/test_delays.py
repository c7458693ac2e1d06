"""Answers that the scheduler delays on purpose are the direct ones.

Two of its decisions need a GPU's speeds or a class's history, so those are made for it.
"""

import asyncio
from dataclasses import replace
from uuid import uuid4

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.policies.taichi import dispatch
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.timeout(900)

STORY = "Write a long story about a lighthouse keeper and her cat. "
SETTINGS = {"classes": {"chat": {"ttft": "10m", "tpot": "10s"}}, "warm_up": "off", "wait": False}
SETTINGS["timeouts"] = {"probe": "60s", "probe_interval": "5s"}


async def start(stack, fleet, backends, **settings):
    await stack.start_gateway(backends, backend_key=fleet.key, **SETTINGS, **settings)
    servers, stack.http.timeout = stack.gateway.cluster.servers, 900

    def is_probed():
        return servers and all(s.up and s.facts.continuation.settled for s in servers.values())

    await eventually(is_probed, 300)


async def ask(stack, fleet, body, url=None, **headers):
    body = body | {"model": fleet.model, "temperature": 0, "ignore_eos": True}
    headers["authorization"] = f"Bearer {fleet.key}"
    seen = await stack.ask(streamed(body | {"cache_salt": uuid4().hex}), url, headers=headers)
    assert not seen.error
    return seen


async def test_a_first_token_that_waits_for_its_hand_off(stack, fleet, monkeypatch):
    decide = FleetView.start
    monkeypatch.setattr(
        FleetView, "start", lambda *a, **k: replace(decide(*a, **k), keeps_first_token=False)
    )
    tracing, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    roles = zip(fleet.urls, ("prefill", "decode"), strict=False)
    listed = [{"url": url, "role": role} for url, role in roles]
    await start(stack, fleet, listed, policy="disaggregated", tracing=tracing)
    bodies = [chat(STORY * 4, max_tokens=n) for n in (2, 9)] + [{"prompt": STORY, "max_tokens": 9}]
    before = fleet.imported_tokens(fleet.urls[1])
    seen = [await ask(stack, fleet, body) for body in bodies]
    assert seen == [await ask(stack, fleet, body, fleet.urls[0]) for body in bodies]
    hand_offs = [span for span in spans.get_finished_spans() if span.name == "hand-off"]
    assert [span.attributes["taichi.first_token"] for span in hand_offs] == ["dropped"] * len(seen)
    assert fleet.imported_tokens(fleet.urls[1]) - before >= sum(each.usage[0] - 1 for each in seen)
    fleet.assert_no_block_is_pinned()


async def test_a_long_prefill_that_pauses_lets_an_urgent_one_pass(stack, fleet, monkeypatch):
    def every_128_tokens(view, job, backend, cached, *_):
        return cached + 128 if job.slicing.may_go_on and cached + 256 < job.prompt_tokens else None

    def computed():
        return fleet.metric(url, "vllm:prompt_tokens_by_source_total", source="local_compute")

    monkeypatch.setattr(dispatch, "pause_at", every_128_tokens)
    url, long, short = fleet.urls[0], chat(STORY * 60, max_tokens=8), chat("Hi", max_tokens=1)
    expected = [await ask(stack, fleet, body, url) for body in (long, short)]
    await start(stack, fleet, [url])
    before, asking = computed(), asyncio.create_task(ask(stack, fleet, long))
    await eventually(lambda: stack.metric("slices_total"), 300)
    (job,) = stack.jobs
    urgent = await ask(stack, fleet, short, **{"x-slo-ttft-ms": "120000"})
    assert not job.generated, "it did not pass"
    assert [await asking, urgent] == expected
    assert stack.metric("slices_total") >= 3
    assert computed() - before < sum(each.usage[0] for each in expected) + 128


async def test_batch_work_that_gives_way(stack, fleet):
    url, work = fleet.urls[0], chat(STORY * 4, max_tokens=60)
    expected = await ask(stack, fleet, work, url)
    await start(stack, fleet, [{"url": url, "max_sequences": 1}])
    asking = asyncio.create_task(ask(stack, fleet, work, **{"x-slo-class": "batch"}))
    await eventually(lambda: any(job.generated > 5 for job in stack.jobs), 300)
    await ask(stack, fleet, chat("Hi", max_tokens=3))
    assert await asking == expected
    assert stack.metric("moves_total", reason="gave_way") == 1
    fleet.assert_no_block_is_pinned()

"""A probe that got no clear answer is made again, and does not keep a backend from serving."""

import asyncio

import pytest
from starlette.responses import Response

from gateway.backends.continuation import Continuation
from tests.support.engines import shown, start_engine, start_front
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BUSY = Response("busy", 503)


def resumes_chat(stack):
    (model,) = stack.gateway.cluster.catalog.by_name["emulated"]
    return all(each.settled and not each.why_not_chat for each in model.continuations)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("gateway.backends.server.FIRST_ANSWERS", 0.05)


async def test_a_slow_probe_holds_nothing_back_and_then_chats_fail_over(stack, impatient):
    slow, other = await start_front(stack), await stack.backend()
    slow.instead[CHAT] = answer = asyncio.Event()
    await stack.start_gateway([slow.url, other.url], policy="aggregated")
    assert all(backend["up"] for backend in shown(stack))
    answer.set()
    await eventually(lambda: resumes_chat(stack))
    body = streamed(chat(max_tokens=300, ignore_eos=True))
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    dying, living = (slow, other) if stack.jobs[0].backend == slow.name else (other, slow)
    await dying.kill()
    assert await asking == await stack.ask(body, living.url)


async def test_an_unsettled_probe_is_repeated_until_it_is_settled(stack, monkeypatch):
    unsettled = Continuation(settled=False)
    answers = [unsettled, unsettled, Continuation()]

    async def probe(client, model):
        return answers.pop(0)

    monkeypatch.setattr("gateway.backends.dialects.vllm.probe_continuation", probe)
    front = await start_front(stack)
    await stack.start_gateway([front.url], timeouts={"probe_interval": "20ms"})
    await eventually(lambda: resumes_chat(stack))
    # Nor is the same process asked again after it has been out of reach.
    front.instead["/health"] = BUSY
    await eventually(lambda: not shown(stack)[0]["up"])
    front.instead.clear()
    await eventually(lambda: shown(stack)[0]["up"])
    assert resumes_chat(stack)


async def test_one_that_dies_before_it_answers_does_not_limit_the_rest(stack, impatient):
    slow, other = await start_front(stack), await stack.backend()
    slow.instead[CHAT] = asyncio.Event()
    await stack.start_gateway([slow.url, other.url])
    assert not resumes_chat(stack)
    await slow.kill()
    await eventually(lambda: resumes_chat(stack))


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("/version", {}),
        ("/metrics", {}),
        (COMPLETIONS, {"rust": True, "lease_seconds": 0.1}),
        ("/query", {"connector": "mooncake-producer"}),
    ],
)
async def test_one_503_does_not_end_hand_offs_for_good(stack, path, options):
    front = await start_front(stack, **options)
    front.instead[path] = BUSY
    listed = {"url": front.url, "transfer": "export", "bootstrap": front.url, "engine": "vllm"}
    await stack.start_gateway([listed])
    assert not shown(stack)[0]["exports_kv"]
    front.instead.clear()
    await eventually(lambda: shown(stack)[0]["exports_kv"])


async def test_another_engines_unclear_answer_is_asked_for_again(stack):
    front = await start_front(stack)
    front.backend, front.instead["/props"] = await start_engine(stack, "llama.cpp"), BUSY
    await stack.start_gateway([front.url])
    assert shown(stack)[0]["max_sequences"] == 1
    front.instead.clear()
    await eventually(lambda: shown(stack)[0]["max_sequences"] == 2)


@pytest.mark.parametrize(("status", "most"), [(404, 1), (503, 12)])
async def test_a_clear_no_is_kept_and_an_unclear_one_is_asked_ever_less_often(stack, status, most):
    front = await start_front(stack)
    front.instead["/version"] = Response("", status)
    await stack.start_gateway([front.url], timeouts={"probe_interval": "10ms"})
    await eventually(lambda: front.calls["/health"] > 40)
    assert front.calls["/version"] <= most and shown(stack)[0]["up"]

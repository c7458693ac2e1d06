"""/v1/messages on an engine that has only chat."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.support.answers import events
from tests.support.chaos_requests import from_named_events
from tests.support.engines import render, start_engine
from tests.support.stack import chat

pytestmark = pytest.mark.virtual_time

PATH, HELLO = "/v1/messages", chat(model="m", max_tokens=9)
ONE, TWO = '{"n": 1}', '{"n": 2}'


def call(arguments, name=None, **more):
    return more | {"function": {"arguments": arguments} | ({"name": name} if name else {})}


async def answering(stack, name, answer):
    """`answer` takes a chat's body, and gives a response, or `None` for the usual."""
    engine = await start_engine(stack, name)
    usual, engine.chats = engine._answer, []

    async def instead(request):
        if request.scope["path"] == "/v1/chat/completions":
            engine.chats.append(await request.json())
            return answer(engine.chats[-1]) or await usual(request)
        return await usual(request)

    engine._answer = instead
    await stack.start_gateway([engine.url])
    return engine


def stream_of(*choices):
    lines = [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]
    return lambda _: StreamingResponse(iter(lines), media_type="text/event-stream")


@pytest.mark.parametrize(
    "parts",
    [
        [call(ONE, "f", index=0, id="a"), call(TWO, "f", index=0, id="b")],
        [call(ONE, "f"), call(TWO, "f")],
        [call({"n": 1}, "f", id="a"), call({"n": 2}, "f", id="b")],
        [call(ONE[:3], "f", id="a"), call(ONE[3:], "f", id="a"), call(TWO, "f", id="b")],
        [call("", id="a"), call(ONE, "f"), call("", id="b", index=1), call(TWO, "f", index=1)],
        [
            *(call(text[:3], "f", index=n, id=str(n)) for n, text in enumerate((ONE, TWO))),
            *(call(text[3:], index=n) for n, text in enumerate((ONE, TWO))),
        ],
    ],
    ids=["one index", "no index or id", "objects", "repeated name", "late name", "side by side"],
)
async def test_two_calls_are_two_blocks_however_they_are_streamed(stack, parts):
    deltas = [{"delta": {"tool_calls": [part]}} for part in parts]
    await answering(stack, "openai", stream_of(*deltas, {"delta": {}, "finish_reason": "stop"}))
    reply = await stack.http.post(stack.url + PATH, json=HELLO | {"stream": True})
    calls = [(name, json.loads(text)) for name, text in from_named_events(reply.text).tool_calls]
    assert calls == [("f", {"n": 1}), ("f", {"n": 2})]
    assert events(reply.text)[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("ending", "stop"),
    [
        ({"finish_reason": "stop", "matched_stop": "END"}, ("stop_sequence", "END")),
        ({"finish_reason": "stop", "matched_stop": 2}, ("end_turn", None)),
        ({"finish_reason": "stop_sequence"}, ("stop_sequence", None)),
    ],
)
async def test_a_stop_sequence_is_told_in_each_engines_words(stack, ending, stop):
    await answering(stack, "openai", stream_of({"delta": {"content": "a"}} | ending))
    reply = await stack.http.post(stack.url + PATH, json=HELLO | {"stream": True})
    assert tuple(events(reply.text)[-2]["delta"].values()) == stop


@pytest.mark.parametrize(
    ("arguments", "finish", "stop_reason"),
    [
        ("", "tool_calls", "tool_use"),
        (ONE[:4], "length", "max_tokens"),
        ("{n}", "tool_calls", None),
    ],
)
async def test_a_call_with_odd_arguments_is_generated_once(stack, arguments, finish, stop_reason):
    choice = {"message": {"tool_calls": [call(arguments, "f", id="a")]}, "finish_reason": finish}
    engine = await answering(stack, "openai", lambda _: JSONResponse({"choices": [choice]}))
    reply = await stack.http.post(stack.url + PATH, json=HELLO)
    assert len(engine.chats) == 1 and not stack.metric("leg_faults_total")
    if stop_reason:
        assert (reply.json()["stop_reason"], reply.json()["content"][0]["input"]) == (
            stop_reason,
            {},
        )
    else:
        assert reply.status_code == 502 and "not a JSON object" in reply.text


@pytest.mark.parametrize("template_refuses", [False, True])
async def test_a_system_turn_stays_in_its_place_if_the_template_lets_it(stack, template_refuses):
    def answer(body):
        is_inline = any(message["role"] == "system" for message in body["messages"][1:])
        return Response("", 500) if template_refuses and is_inline else None

    engine = await answering(stack, "llama.cpp", answer)
    more = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "On"}]
    for body in (HELLO, HELLO | {"messages": HELLO["messages"] + more}):
        reply = await stack.http.post(stack.url + PATH, json=body | {"system": "Be kind."})
        assert reply.status_code == 200
    first, second = engine.chats[0]["messages"], engine.chats[-1]["messages"]
    assert (second[: len(first)] == first) != template_refuses and "Be brief." in render(second)


@pytest.mark.parametrize(("name", "within"), [("sglang", 0), ("llama.cpp", 0), ("ollama", 0.5)])
async def test_tokens_are_counted(stack, name, within):
    await stack.start_gateway([(await start_engine(stack, name)).url])
    body = chat("Tell me more. " * 50, model="m")
    count = (await stack.http.post(f"{stack.url}{PATH}/count_tokens", json=body)).json()
    used = (await stack.http.post(stack.url + PATH, json=body | {"max_tokens": 1})).json()["usage"]
    assert count["input_tokens"] == pytest.approx(used["input_tokens"], rel=within)


async def test_what_vllm_would_take_is_taken(stack):
    engine = await answering(stack, "openai", lambda _: None)
    found = [{"type": "tool_reference", "tool_name": "look"}, {"type": "document"}]
    result = {"type": "tool_result", "tool_use_id": "t", "content": found}
    body = HELLO | {"messages": [{"role": "user", "content": [result]}], "tools": []}
    body |= {
        "cache_control": {"type": "ephemeral"},
        "thinking": {"type": "between_tools"},
        "new": 1,
    }
    assert (await stack.http.post(stack.url + PATH, json=body)).status_code == 200
    assert engine.chats[-1]["messages"][0]["content"] == "look"
    assert engine.chats[-1]["reasoning_effort"] == "none" and "tools" not in engine.chats[-1]


@pytest.mark.parametrize(("seconds", "status"), [(5, 200), (50, 503)])
async def test_a_message_waits_to_know_whether_the_route_is_there(stack, seconds, status):
    engine = await answering(stack, "openai", lambda _: None)
    usual = engine._answer

    async def slow(request):
        await asyncio.sleep(seconds * (request.scope["path"] == PATH))
        return await usual(request)

    engine._answer = slow
    assert (await stack.http.post(stack.url + PATH, json=HELLO)).status_code == status

"""What a coding agent needs: tool calls and responses that outlive a backend, and long waits."""

import asyncio
import json
from dataclasses import replace
from itertools import count, pairwise

import openai
import pytest

from gateway.apis import RESPONSES
from gateway.apis.body import Body
from gateway.lab.hardware.profile import A100
from gateway.prompts.text import prompt_text
from tests.support.chaos_requests import from_named_events
from tests.support.stack import chat, eventually, streamed
from tests.support.world import direct

TOOLS = [{"type": "function", "function": {"name": "look"}}]
WHOLE = {"classes": {"chat": {"whole_tool_calls": True}}}
SLOW = {"profile": A100}
RESPONSE = {
    "input": "Hi 12",
    "stream": True,
    "store": False,
    "max_output_tokens": 40,
    "ignore_eos": True,
    "made_up": 1,
}


def with_a_call():
    bodies = (streamed(chat(f"Hi {n}", tools=TOOLS)) for n in count())
    return next(body for body in bodies if direct(body).tool_calls)


async def serving(stack, backends, tokens):
    await eventually(lambda: stack.jobs and stack.jobs[0].generated >= tokens)
    return next(b for b in backends if b.name == stack.jobs[0].backend)


@pytest.mark.parametrize("how", ["killed", "drained", "killed, with calls not held"])
@pytest.mark.virtual_time
async def test_a_tool_call_is_made_again_elsewhere(stack, how):
    backends = await stack.fleet(2, "aggregated", SLOW, **{} if "not" in how else WHOLE)
    body = with_a_call() | {"return_token_ids": False}
    asking, expected = asyncio.create_task(stack.ask(body)), direct(body)
    backend = await serving(stack, backends, expected.usage[1] - 19)
    await (
        stack.admin("POST", f"/backends/{backend.name}/drain")
        if how == "drained"
        else backend.kill()
    )
    assert await asking == expected and stack.metric("moves_total") == 1
    assert stack.metric("moves_total", way="redo") == ("not" in how)


@pytest.mark.virtual_time
async def test_a_forwarded_response_that_is_cut_in_plain_text_fails_since_its_ids_are_not_known(
    stack,
):
    backends = await stack.fleet(2, "aggregated", SLOW)
    asking = asyncio.create_task(stack.http.post(f"{stack.url}/v1/responses", json=RESPONSE))
    await (await serving(stack, backends, 5)).kill()
    assert "cannot go on" in from_named_events((await asking).text).error["message"]
    assert sum(len(backend.legs) for backend in backends) == 1


@pytest.mark.virtual_time
async def test_codexs_new_kinds_of_item_are_text_and_do_not_pin_it(stack):
    await stack.fleet(2)
    look = {"type": "function", "name": "look", "description": "word " * 100}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [look]}
    said = {"type": "agent_message", "content": [{"type": "input_text", "text": "Done."}]}
    items = [
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "look"}},
        found,
        said,
    ]
    body = RESPONSE | {"input": [*items, {"role": "user", "content": "Hi"}]}
    text = prompt_text(Body(RESPONSES, json.dumps(body).encode()))
    assert not text.media_parts and text.size > 500
    assert not from_named_events(
        (await stack.http.post(f"{stack.url}/v1/responses", json=body)).text
    ).error
    assert stack.metric("handoffs_total", outcome="transferred") == 1


@pytest.mark.virtual_time
async def test_codexs_ordinary_tools_do_not_pin_it(stack):
    await stack.fleet()
    for kinds, handed_off in (
        (("namespace", "web_search", "custom"), 1),
        (("code_interpreter",), 1),
    ):
        body = RESPONSE | {
            "tools": [{"type": kind, "name": "a"} for kind in kinds],
            "stream": False,
        }
        assert (await stack.http.post(f"{stack.url}/v1/responses", json=body)).is_success
        assert stack.metric("handoffs_total", outcome="transferred") == handed_off


@pytest.mark.virtual_time
@pytest.mark.parametrize("more", [{}, {"store": False, "extra_body": {"made_up": 1}}])
async def test_a_long_wait_reaches_codex_as_events_of_one_response(stack, more):
    (backend,) = await stack.fleet(1, timeouts={"probe_interval": "60s"})

    async def in_five_minutes(body, reply):
        await asyncio.sleep(310)
        return "emulate"

    backend.script, now, times = in_five_minutes, asyncio.get_running_loop().time, []
    async with (
        openai.AsyncOpenAI(base_url=f"{stack.url}/v1", api_key="x") as client,
        client.responses.stream(model="emulated", input="Hi", **more) as stream,
    ):
        seen = [event async for event in stream if not times.append(now())]
        final = await stream.get_final_response()
    assert max(b - a for a, b in pairwise(times)) < 20 and len(seen) > 20
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert {e.response.id for e in seen if hasattr(e, "response")} == {final.id}
    assert final.output_text == direct(chat("Hi")).text


@pytest.mark.virtual_time
async def test_slack_comes_from_tokens_where_an_event_holds_several(stack):
    profile = replace(A100, draft_tokens=3, draft_acceptance=1.0)
    (backend,) = await stack.fleet(1, options={"profile": profile})
    body, url = RESPONSE | {"max_output_tokens": 200}, f"{stack.url}/v1/responses"
    for _ in range(8):
        await stack.http.post(url, json=body)
    before, asking = (
        backend.core.generated_tokens,
        asyncio.create_task(stack.http.post(url, json=body)),
    )
    await eventually(lambda: backend.core.generated_tokens > before + 100)
    (request,) = (await stack.admin("GET", "/status")).json()["requests"]
    assert 85 < request["tokens"] < 115
    await asking

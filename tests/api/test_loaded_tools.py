"""Claude Code loads most of its tools in mid-conversation. Such a turn is still a chat."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from tests.support.chaos_requests import from_named_events
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time
PATH = "/v1/messages"


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def turn(result="Done.", changes=()):
    call = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
    turns = [
        ("user", "Hi"),
        ("assistant", [call]),
        ("user", [{"type": "tool_result", "tool_use_id": "t", "content": result}]),
        ("system", list(changes)),
    ]
    tools = [tool("search"), tool("fetch", defer_loading=True), tool("old")]
    body = chat(max_tokens=40, min_tokens=40, stream=True, tools=tools)
    return body | {"messages": [{"role": role, "content": content} for role, content in turns]}


FOUND = [{"type": "text", "text": "Found."}, {"type": "tool_reference", "tool_name": "fetch"}]
NEW = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("new")}}


async def test_the_chat_has_the_references_and_the_tools_in_effect(stack):
    (backend,) = await stack.fleet(1)
    changes = [change("addition", "fetch"), NEW, change("removal", "old")]
    await stack.http.post(stack.url + PATH, json=turn(FOUND, changes))
    sent = backend.legs[-1]
    assert sent["messages"][-1]["content"] == [
        {"type": "tool_reference", "name": "fetch"},
        FOUND[0],
    ]
    assert [each["function"] for each in sent["tools"]] == [
        {"name": name, "parameters": {"type": "object"}} for name in ("search", "fetch", "new")
    ]


async def test_such_a_turn_outlives_its_backend(stack):
    backends = await stack.fleet(2, policy="aggregated")
    body = turn(FOUND, [NEW]) | {"tool_choice": {"type": "none"}}
    asking = asyncio.create_task(stack.http.post(stack.url + PATH, json=body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    dying, other = sorted(backends, key=lambda backend: not backend.legs)
    await dying.kill()
    direct = await stack.http.post(other.url + PATH, json=body)
    assert from_named_events((await asking).content) == from_named_events(direct.content)
    assert stack.metric("moves_total", reason="failover") == 1


@pytest.mark.parametrize(
    "body",
    [
        turn(changes=[change("addition", "unknown")]),
        turn(changes=[NEW | {"type": "tool_removal"}]),
        turn() | {"system": [NEW]},
    ],
)
async def test_a_wrong_change_is_left_for_the_backend_to_judge(stack, body):
    (backend,) = await stack.fleet(1)
    await stack.http.post(stack.url + PATH, json=body)
    assert backend.legs[-1] == body


async def test_only_such_turns_are_forwarded_to_a_vllm_that_lacks_these_blocks(stack):
    (backend,) = await stack.fleet(1)
    route = backend.emulator._route

    async def older(request, send):
        if b"tool_addition" in await request.body():
            return JSONResponse({"error": {"message": "Unknown block."}}, 400)
        return await route(request, send)

    backend.emulator._route = older
    for body, is_forwarded in ((turn(), False), (turn(FOUND), True), (turn(changes=[NEW]), True)):
        await stack.http.post(stack.url + PATH, json=body)
        assert (backend.legs[-1] == body) is is_forwarded

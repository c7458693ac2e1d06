"""/v1/messages is served as a chat, and so gets all that a chat gets."""

import asyncio
import json

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from gateway.lab.emulator.setup import Setup
from tests.support.answers import events
from tests.support.chaos_requests import from_message, from_named_events
from tests.support.engines import start_engine, start_front
from tests.support.stack import chat, eventually

PATH = "/v1/messages"
LOOK = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
STORY = chat("Hi 12", max_tokens=300, min_tokens=200, stream=True)


async def ask(stack, body, url=None):
    reply = await stack.http.post((url or stack.url) + PATH, json=body)
    streams = reply.headers["content-type"].startswith("text/event-stream")
    return from_named_events(reply.content) if streams else from_message(reply.json())


@pytest.mark.virtual_time
async def test_a_conversation_becomes_the_chat_that_vllm_would_make_of_it(stack):
    (backend,) = await stack.fleet(1)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    result = [{"type": "text", "text": "a"}, image, {"type": "text", "text": "b"}]
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "t", "name": "look", "input": {"at": "é"}},
    ]
    heard = [
        {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_result", "tool_use_id": "t", "content": result},
    ]
    turns = [("user", "Hi"), ("assistant", said), ("user", heard), ("system", "Be brief.")]
    body = chat(max_tokens=2000, stop_sequences=["."], tools=[LOOK], metadata={"user_id": "u"})
    body["messages"] = [{"role": role, "content": content} for role, content in turns]
    body["system"] = [
        {"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "A", "B")
    ]
    body |= {
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low"},
    }
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    reply = await stack.http.post(stack.url + PATH, json=body)
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    assert stack.metric("requests_total", route=PATH, code="200") == 1
    call = {"name": "look", "arguments": '{"at": "\\u00e9"}'}
    url = {"url": "data:image/png;base64,AA"}
    function = {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}
    assert backend.legs[-1] == {
        "messages": [
            {"role": "system", "content": "AB"},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "tool_calls": [{"id": "t", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "t", "content": "a\nb"},
            {"role": "user", "content": [{"type": "image_url", "image_url": url}]},
            {"role": "user", "content": "Go on."},
            {"role": "system", "content": "Be brief."},
        ],
        **{"model": "emulated", "max_tokens": 2000, "stop": ["."]},
        **{"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
        **{"parallel_tool_calls": False, "reasoning_effort": "low", "thinking_token_budget": 1024},
    }


@pytest.mark.parametrize("how", ["killed", "drained"])
@pytest.mark.parametrize("tokens", [5, 60])
@pytest.mark.virtual_time
async def test_it_is_handed_off_and_outlives_its_backend(stack, how, tokens):
    _, decoder, _ = [await stack.backend(setup=Setup(reasons=True)) for _ in range(3)]
    roles = zip(stack.backends, ("prefill", "decode", "prefill"), strict=True)
    await stack.start_gateway([{"url": b.url, "role": r} for b, r in roles], policy="disaggregated")
    asking = asyncio.create_task(stack.http.post(stack.url + PATH, json=STORY))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated >= tokens)
    await (
        decoder.kill()
        if how == "killed"
        else stack.admin("POST", f"/backends/{decoder.name}/drain")
    )
    ours = (await asking).content
    # The emulator's route has our translator, so this shows only that the moves left no mark.
    unmoved = (await stack.backend(setup=Setup(True))).url
    theirs = (await stack.http.post(unmoved + PATH, json=STORY)).content
    seen = from_named_events(ours)
    assert seen == from_named_events(theirs) and seen.reasoning and seen.text
    assert [e["type"] for e in events(ours)] == [e["type"] for e in events(theirs)]
    assert events(ours)[-2] == events(theirs)[-2]  # The stop reason and the usage.
    assert stack.metric("moves_total") == stack.metric("handoffs_total") == 1


@pytest.mark.parametrize(
    "unsure",
    [
        {"made_up": 1},
        {"mcp_servers": []},
        {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]},
    ],
)
@pytest.mark.virtual_time
async def test_what_we_cannot_be_sure_of_is_forwarded_as_it_came(stack, unsure):
    (backend,) = await stack.fleet(1)
    await stack.http.post(stack.url + PATH, json=STORY | unsure)
    assert backend.legs[-1] == STORY | unsure


@pytest.mark.virtual_time
async def test_a_route_that_makes_another_prompt_than_ours_is_used_as_it_is(stack):
    front = await start_front(stack)
    front.instead[f"{PATH}/count_tokens"] = JSONResponse({"input_tokens": 7})
    await stack.start_gateway([front.url])
    assert not (await ask(stack, STORY)).error
    assert front.backend.legs[-1] == STORY


@pytest.mark.virtual_time
async def test_with_no_tool_parser_only_a_message_with_tools_is_forwarded(stack):
    async def count_tokens(scope, receive, send):
        data = await Request(scope, receive).body()
        if "tools" in json.loads(data):
            error = {"message": '"auto" tool choice requires --enable-auto-tool-choice'}
            return await JSONResponse({"type": "error", "error": error}, 400)(scope, receive, send)

        async def again():
            return {"type": "http.request", "body": data}

        await front.backend(scope, again, send)

    front = await start_front(stack)
    front.instead[f"{PATH}/count_tokens"] = count_tokens
    await stack.start_gateway([front.url])
    body = chat(max_tokens=3, stream=True)
    assert not (await ask(stack, body)).error and front.backend.legs[-1]["return_token_ids"]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]}
    for more in ({"tools": [LOOK]}, {"messages": [result]}):
        await ask(stack, body | more)
        assert front.backend.legs[-1] == body | more


@pytest.mark.parametrize("stream", [True, False])
async def test_it_works_on_an_engine_that_lacks_the_route(stack, stream):
    engine = await start_engine(stack, "tgi")
    await stack.start_gateway([engine.url])
    body = chat(model="m", max_tokens=5, stream=stream)
    assert (await ask(stack, body)).text == (await stack.ask(body)).text
    refused = await ask(stack, body | {"mcp_servers": []})
    assert "mcp_servers is not supported" in refused.error["message"]


@pytest.mark.parametrize(("name", "as_chat"), [("sglang", True), ("llama.cpp", False)])
async def test_a_route_that_hides_aborts_gets_only_what_a_chat_cannot_do(stack, name, as_chat):
    engine = await start_engine(stack, name)
    engine.generates_on.add(PATH)
    await stack.start_gateway([engine.url])
    for more, is_chat in (({}, as_chat), ({"mcp_servers": []}, False)):
        body = chat(model="m", max_tokens=5, system="Be kind.", **more)
        await stack.http.post(stack.url + PATH, json=body)
        assert ("system" not in engine.legs[-1]) == is_chat


@pytest.mark.virtual_time
async def test_a_stop_sequence_and_an_error_have_anthropics_form(stack):
    await stack.fleet(1)
    body = chat(max_tokens=300, stop_sequences=[" the", ","])
    whole = (await stack.http.post(stack.url + PATH, json=body)).json()
    assert whole["stop_reason"] == "stop_sequence" and whole["stop_sequence"] in (" the", ",")
    refused = await stack.http.post(stack.url + PATH, json=body | {"temperature": -1})
    assert refused.status_code == 400 and json.loads(refused.text)["type"] == "error"


RESULT = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "search_result"}]}


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "more",
    [
        {"cache_control": {"type": "ephemeral"}},
        {"thinking": {"type": "between_tools"}},
        {"tools": [], "tool_choice": {"type": "auto"}},
        {"messages": [{"role": "user", "content": [RESULT]}]},
    ],
)
async def test_ordinary_extras_do_not_cost_it_its_failover(stack, more):
    (backend,) = await stack.fleet(1)
    assert not (await ask(stack, STORY | more)).error
    assert backend.legs[-1]["return_token_ids"]

"""/v1/responses is served as a chat, and so gets all that a chat gets.

The emulator's route has our translator. So it shows that moves leave no mark, and no more:
`tests/apis`, `tests/parsers` and `tests/real` compare the translation with vLLM's.
"""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from starlette.responses import JSONResponse, Response

from gateway.lab.emulator.setup import Setup
from gateway.lab.hardware.profile import A100
from tests.api.test_messages_on_other_engines import answering, call, stream_of
from tests.api.test_other_apis import without_ids
from tests.support.answers import events
from tests.support.chaos_requests import from_named_events, from_response
from tests.support.engines import start_engine, start_front
from tests.support.stack import chat, eventually

pytestmark = pytest.mark.virtual_time

PATH = "/v1/responses"
STORY = {"input": "Hi 12", "max_output_tokens": 200, "ignore_eos": True, "stream": True}
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
FOUND = {"type": "tool_search_output", "call_id": "c", "tools": [LOOK]}


def post(stack, body, url=None):
    return stack.http.post((url or stack.url) + PATH, json=body)


def outcome(reply):
    """Its kinds of event, and what it ends with, less what only vLLM's own route shows."""
    is_stream = reply.headers["content-type"].startswith("text/event-stream")
    seen = events(reply.text) if is_stream else [{"type": "", "response": reply.json()}]
    last = without_ids(seen[-1]["response"])
    return [event["type"] for event in seen], last["output"], last["status"], last["usage"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("how", ["killed", "drained"])
@pytest.mark.parametrize("tokens", [5, 60])
async def test_it_is_handed_off_and_outlives_its_backend(stack, how, tokens, stream):
    _, decoder, _ = [await stack.backend(setup=Setup(reasons=stream)) for _ in range(3)]
    roles = zip(stack.backends, ("prefill", "decode", "prefill"), strict=True)
    await stack.start_gateway([{"url": b.url, "role": r} for b, r in roles], policy="disaggregated")
    body = STORY | {"stream": stream}
    asking = asyncio.create_task(post(stack, body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated >= tokens)
    drain = f"/backends/{decoder.name}/drain"
    await (decoder.kill() if how == "killed" else stack.admin("POST", drain))
    ours = await asking
    seen = from_named_events(ours.text) if stream else from_response(ours.json())
    assert bool(seen.reasoning) == stream and seen.text
    unmoved = await stack.backend(setup=Setup(reasons=stream))
    assert outcome(ours) == outcome(await post(stack, body, unmoved.url))
    assert stack.metric("moves_total") == stack.metric("handoffs_total") == 1


async def test_openais_package_reads_it_and_can_send_it_back(stack):
    (backend,) = await stack.fleet(1, options={"setup": Setup(reasons=True)})
    asked = {"model": "emulated", "tools": [LOOK | {"strict": False}], "tool_choice": "required"}
    async with openai.AsyncOpenAI(
        base_url=f"{stack.url}/v1", api_key="x", _strict_response_validation=True
    ) as client:
        async with client.responses.stream(input="Hi", **asked) as stream:
            streamed = await stream.get_final_response()
        whole = await client.responses.create(input="Hi", **asked)
        assert streamed.output[-1].arguments == whole.output[-1].arguments
        heard = {"type": "function_call_output", "call_id": whole.output[-1].call_id, "output": "a"}
        async with client.responses.stream(model="emulated", input="Hi 12") as stream:
            thought = await stream.get_final_response()
        turns = [{"role": "user", "content": "Hi"}, *thought.output, *streamed.output, heard]
        await client.responses.create(input=turns, **asked)
    _, said, called, _ = backend.legs[-1]["messages"]
    assert (said["reasoning"], said["content"]) == tuple(i.content[0].text for i in thought.output)
    assert called["tool_calls"][0]["function"]["arguments"] == whole.output[-1].arguments


@pytest.mark.parametrize(
    "more",
    [
        {"made_up": 1},
        {"enable_response_messages": True},
        {"include": ["message.output_text.logprobs"]},
        {"tools": [{"type": "code_interpreter"}, LOOK]},
        {"tools": [LOOK], "tool_choice": {"type": "allowed_tools"}},
        {"input": [{"type": "item_reference", "id": "a"}]},
        {"input": [FOUND]},
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"max_output_tokens": 0},
        {"metadata": "a"},
    ],
)
async def test_what_we_cannot_be_sure_of_is_forwarded_as_it_came(stack, more):
    (backend,) = await stack.fleet(1)
    await post(stack, STORY | more)
    assert (STORY | more).items() <= backend.legs[-1].items()


@pytest.mark.parametrize("stores", [True, False])
@pytest.mark.parametrize("store", [None, True, False])
async def test_it_is_forwarded_only_if_its_backend_would_store_it(stack, stores, store):
    (backend,) = await stack.fleet(1, options={"setup": Setup(stores_responses=stores)})
    response = (await post(stack, {"input": "Hi", "store": store})).json()
    is_kept = stores and store is not False
    assert ("input" in backend.legs[-1]) == is_kept
    assert (await stack.http.get(f"{stack.url}{PATH}/{response['id']}")).is_success == is_kept


async def test_a_backend_that_comes_back_storing_is_noticed(stack):
    (old,) = await stack.fleet(1)
    await post(stack, STORY)
    await old.kill()
    await eventually(lambda: not stack.metric("backend_up"))
    new = await stack.backend(old.port, setup=Setup(stores_responses=True))
    await eventually(lambda: stack.metric("backend_up"))
    await post(stack, STORY)
    assert "messages" in old.legs[-1] and "input" in new.legs[-1]


async def test_the_loss_of_a_backend_sends_the_others_no_samples(stack):
    front, other = await start_front(stack), await stack.backend()
    await stack.start_gateway([front.url, other.url])
    await post(stack, STORY)
    before = front.calls[PATH]
    await other.kill()
    await eventually(lambda: stack.metric("backend_up") == 1)
    assert (await post(stack, STORY)).is_success and front.calls[PATH] == before


@pytest.mark.parametrize(
    "answer",
    [JSONResponse({"input_messages": [{"tokens": [7]}]}), Response(status_code=500), None],
    ids=["another prompt", "an error", "no answer"],
)
async def test_a_route_that_is_not_known_to_make_our_prompt_is_used_as_it_is(stack, answer):
    front = await start_front(stack)
    await stack.start_gateway([front.url])
    gate = asyncio.Event()

    async def only_samples(scope, receive, send):
        if b"x-request-id" in dict(scope["headers"]):
            return await front.backend(scope, receive, send)
        await (answer(scope, receive, send) if answer else gate.wait())

    front.instead[PATH] = only_samples
    assert not from_named_events((await post(stack, STORY)).text).error
    assert "input" in front.backend.legs[-1]


async def test_a_server_whose_chats_refuse_tools_gets_only_those_responses_forwarded(stack):
    front = await start_front(stack)

    async def with_no_parser(scope, receive, send):
        message = await receive()
        replay = [message]

        async def again():
            return replay.pop() if replay else await receive()

        is_refused = b'"tools"' in message["body"]
        await (Response(status_code=400) if is_refused else front.backend)(scope, again, send)

    front.instead["/v1/chat/completions"] = with_no_parser
    await stack.start_gateway([front.url])
    for more in ({}, {"tools": [LOOK]}):
        assert (await post(stack, STORY | more)).is_success
    assert ["input" in leg for leg in front.backend.legs] == [False, True]


async def test_a_body_with_line_breaks_gives_whole_events(stack):
    await stack.fleet(1)
    body = STORY | {"tools": [LOOK], "metadata": {"a": "100%\n"}, "instructions": "%d\r"}
    data = json.dumps(body, indent=1).replace("\n", "\r\n")
    last = events((await stack.http.post(stack.url + PATH, content=data)).text)[-1]["response"]
    assert [last[k] == body[k] for k in ("tools", "metadata", "instructions")] == [True] * 3


async def test_an_answer_that_cannot_go_on_fails_and_completes_nothing(stack):
    (backend,) = await stack.fleet(1, options={"profile": A100})
    asking = asyncio.create_task(post(stack, STORY))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    await backend.kill()
    reply = await asking
    first, *_, failed, _ = seen = events(reply.text)
    assert from_named_events(reply.text).error and not any(".done" in e["type"] for e in seen)
    assert failed["response"]["id"] == first["response"]["id"]


@pytest.mark.parametrize("words", [300, 3000], ids=["found by its backend", "found by us"])
async def test_context_overflow_has_the_form_that_codex_acts_on(stack, words):
    await stack.fleet(1, options={"profile": replace(A100, max_model_len=1024)})
    body = STORY | {"input": "word " * words, "max_output_tokens": 900}
    failed, error = events((await post(stack, body)).text)
    assert failed["response"]["error"]["code"] == "context_length_exceeded"
    refused = await post(stack, body | {"stream": False})
    assert refused.status_code == 400 and error["param"].startswith("input")


@pytest.mark.parametrize("stream", [True, False])
async def test_it_works_on_an_engine_that_has_only_chat(stack, stream):
    await stack.start_gateway([(await start_engine(stack, "tgi")).url])
    body = {"model": "m", "input": "Hello", "max_output_tokens": 5, "stream": stream, "new": 1}
    reply = await post(stack, body)
    seen = from_named_events(reply.text) if stream else from_response(reply.json())
    assert seen.text == (await stack.ask(chat(model="m", max_tokens=5))).text
    refused = await post(stack, body | {"previous_response_id": "resp_1"})
    assert refused.status_code == 400 and "previous_response_id is not" in refused.text


@pytest.mark.parametrize("template_refuses", [False, True])
async def test_another_engine_is_sent_only_what_any_chat_may_have(stack, template_refuses):
    def answer(body):
        is_inline = any(message["role"] == "system" for message in body["messages"][1:])
        return Response("", 500) if template_refuses and is_inline else None

    engine = await answering(stack, "openai", answer)
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    turns = [{"role": role, "content": parts} for role in ("developer", "user", "developer")]
    body = {"model": "m", "instructions": "One", "input": [*turns, FOUND]}
    assert (await post(stack, body | {"tools": [{"type": "web_search"}]})).is_success
    sent = engine.chats[-1]
    assert [(m["role"], m["content"]) for m in sent["messages"]] == [
        ("system", "One\n\na\nb" + "\n\na\nb" * template_refuses),
        ("user", "a\nb"),
        *[("system", "a\nb")] * (not template_refuses),
        ("tool", "look"),
    ]
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["look"]


async def test_calls_that_are_streamed_side_by_side_are_two_items(stack):
    texts = '{"n": 1}', '{"n": 2}'
    parts = [call(text[:3], "f", index=n) for n, text in enumerate(texts)]
    parts += [call(text[3:], index=n) for n, text in enumerate(texts)]
    deltas = [{"delta": {"tool_calls": [part]}} for part in parts]
    await answering(stack, "openai", stream_of(*deltas, {"delta": {}, "finish_reason": "stop"}))
    reply = await post(stack, {"model": "m", "input": "Hi", "stream": True})
    assert from_named_events(reply.text).tool_calls == [["f", text] for text in texts]
    assert len({item["call_id"] for item in events(reply.text)[-1]["response"]["output"]}) == 2


async def test_a_sample_that_could_not_be_read_is_tried_again(stack, monkeypatch):
    async def unreadable(*_):
        raise AttributeError

    await stack.fleet(1)
    body, bugs = {"input": "Hi", "max_output_tokens": 2}, []
    with monkeypatch.context() as patch:
        patch.setattr("gateway.apis.translating.Samples.examine", unreadable)
        patch.setattr("gateway.api.calls.report_bug", lambda _, error: bugs.append(type(error)))
        assert (await post(stack, body)).status_code == 500 and bugs == [AttributeError]
    assert (await post(stack, body)).status_code == 200

"""What each leg is sent, and what is made of odd answers to it."""

import asyncio
import json

import pytest

from tests.support.answers import events
from tests.support.stack import Served, chat, eventually, streamed

pytestmark = pytest.mark.virtual_time

WORDS = {"ignore_eos": True, "allowed_token_ids": [270]}


@pytest.mark.failure_case(name="only max_tokens is capped")
async def test_the_prefill_leg_is_held_to_one_token_by_the_newer_limit_too(stack):
    prefiller, decoder = await stack.fleet()
    before = prefiller.core.generated_tokens
    assert (await stack.ask(chat(max_completion_tokens=200, **WORDS))).usage[1] == 200
    assert prefiller.core.generated_tokens == before + 1
    assert decoder.legs[0]["max_completion_tokens"] == 199


@pytest.mark.failure_case(name="stream_options without stream")
async def test_a_prefill_leg_that_is_not_streamed_has_no_stream_options(stack):
    prefiller, _ = await stack.fleet()
    body = {"input": "Hi", "stream": True, "stream_options": {"include_obfuscation": False}}
    body["made_up"] = 1  # So that it is forwarded.
    reply = await stack.http.post(f"{stack.url}/v1/responses", json=body)
    assert events(reply.text)[-1]["response"]["usage"]
    assert not (prefiller.legs[0]["stream"] or prefiller.legs[0]["stream_options"])


@pytest.mark.parametrize("prompt", ["one", ["one", "two"], [311, 312], [[311, 312], [313]]])
@pytest.mark.failure_case(name="prompts of ids are refused")
async def test_every_form_of_prompt_gives_a_choice_for_each_in_order(stack, prompt):
    prefiller, _ = await stack.fleet()
    body = {"prompt": prompt, "max_tokens": 5}
    through, direct = [(await stack.post(body, url)).json() for url in (stack.url, prefiller.url)]
    assert through["choices"] == direct["choices"]
    assert through["usage"]["prompt_tokens"] == direct["usage"]["prompt_tokens"]


@pytest.mark.failure_case(name="a lease is left pinned")
async def test_a_decoder_that_refuses_leaves_no_lease(stack):
    prefiller, decoder = await stack.fleet()

    async def refuse(body, reply):
        await reply.write(b'{"error": "no"}', status=400, kind="application/json", last=True)

    decoder.script = refuse
    assert (await stack.post(chat(presence_penalty=1))).status_code == 400
    await eventually(lambda: not len(prefiller.core.leases))
    assert not prefiller.core.leases.expired


@pytest.mark.failure_case(name="the first token ends the answer")
async def test_a_prefill_that_stops_with_no_parameters_still_answers(stack):
    prefiller, decoder = await stack.fleet()

    async def stop(body, reply):
        prefiller.script = None
        await reply.token("", finish="stop")
        await reply.done()

    prefiller.script = stop
    body = streamed({"prompt": "Hi", "presence_penalty": 1})
    assert await stack.ask(body) == await stack.ask(body, decoder.url)
    assert stack.metric("handoffs_total", outcome="in_place") == 1


@pytest.mark.failure_case(name="a failed attempt is handed off")
async def test_a_failed_prefills_parameters_reach_no_decoder(stack):
    *prefillers, decoder, other = await stack.fleet(4)

    async def drop(body, reply):
        for each in prefillers:
            each.script = None
        await reply.write(b"", last=True)

    for each in prefillers:
        each.script = drop
    body = streamed(chat(max_tokens=9, **WORDS))
    assert await stack.ask(body) == await stack.ask(body, (await stack.backend()).url)
    legs = [leg for backend in (*prefillers, decoder, other) for leg in backend.legs]
    # The second attempt runs whole, so no parameters exist that could be stale.
    assert len(legs) == 2
    assert not any(leg.get("kv_transfer_params", {}).get("do_remote_prefill") for leg in legs)


@pytest.mark.failure_case(name="ids have gaps")
async def test_a_stream_whose_ids_fall_short_of_its_count_is_not_moved(stack):
    backends = await stack.fleet(policy="aggregated")
    go_on = asyncio.Event()

    async def skip_an_id(body, reply):
        for count, finish in ((1, None), (3, None), (4, "length")):
            choice = {"index": 0, "text": "a", "token_ids": [300], "finish_reason": finish}
            usage = {"prompt_tokens": 1, "completion_tokens": count}
            chunk = {
                "choices": [choice | {"prompt_token_ids": [301]}],
                "usage": usage,
                "created": 1,
                "object": "x",
            }
            if finish:
                await go_on.wait()
            await reply.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await reply.done()

    for backend in backends:
        backend.script = skip_an_id
    asking = asyncio.create_task(stack.ask({"prompt": "Hi", "stream": True}))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated == 3)
    route = f"/backends/{stack.jobs[0].backend}/drain"
    await stack.admin("POST", route)
    report = (await stack.admin("GET", f"{route}?wait=1s")).json()
    assert "every token id" in report["unmovable"][0]["reason"]
    go_on.set()
    assert (await asking).text == "aaa" and sum(len(b.legs) for b in backends) == 1


@pytest.mark.failure_case(name="text parts count as nothing")
async def test_text_in_parts_is_as_large_as_in_a_string(stack):
    (backend,) = await stack.fleet(1)
    text, backend.script = "word " * 8000, lambda body, reply: reply.hang_up()
    parts = [{"type": "text", "text": "word " * 1000}] * 8
    asking = [asyncio.create_task(stack.post(chat(each))) for each in (text, parts)]
    await eventually(lambda: len(stack.jobs) == 2)
    one, other = (job.prompt_tokens for job in stack.jobs)
    assert min(one, other) >= 8000 and abs(one - other) < 0.01 * one
    for task in asking:
        task.cancel()


@pytest.mark.failure_case(name="a tool turn is refused")
async def test_a_history_with_tool_turns_is_forwarded_unchanged(stack):
    backends = await stack.fleet()
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "42"}]},
    ]
    assert (await stack.post({"messages": messages})).status_code == 200
    assert [backend.legs[0]["messages"] for backend in backends] == [messages] * 2


@pytest.mark.failure_case(name="probes lack the key")
async def test_a_backend_that_wants_its_key_everywhere_gets_it(stack):
    backend, guard, paths = await stack.backend(), Served(), set()

    async def guarded(scope, receive, send):
        assert (b"authorization", b"Bearer inner") in scope["headers"]
        paths.add(scope["path"])
        await backend(scope, receive, send)

    await guard.serve(guarded)
    stack.push_async_callback(guard.kill)
    await stack.start_gateway([guard.url], backend_key="inner")
    assert (await stack.ask(chat("word " * 2000, max_tokens=2))).finish_reason
    assert {"/health", "/v1/models", "/version", "/metrics", "/tokenize"} <= paths

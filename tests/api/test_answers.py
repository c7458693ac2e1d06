"""The gateway gives what a backend gives, whether it pins or hands off."""

import asyncio

import openai
import pytest

from tests.support import answers
from tests.support.stack import chat, eventually, streamed

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
HISTORY = [
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "type": "function"}]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "sunny"}]},
]
BODIES = [
    chat(),
    chat(max_completion_tokens=20),
    chat(max_tokens=1),
    chat(stop=[" the", "e s"], max_tokens=200),
    chat(tools=TOOLS, ignore_eos=True, max_tokens=300),
    chat(tools=TOOLS, tool_choice="required"),
    chat(response_format={"type": "json_object"}),
    chat(structured_outputs={"choice": ["날씨 ☔ 🦙"]}),
    chat(logprobs=True, return_token_ids=True, max_tokens=30),
    chat() | {"messages": HISTORY},
    {"prompt": "once upon a time"},
    {"prompt": [11, 12, 13], "logprobs": 0},
    {"prompt": "once upon a time", "echo": True},
]


@pytest.mark.parametrize("policy", ["aggregated", "disaggregated", "taichi", "taichi-paper"])
@pytest.mark.virtual_time
@pytest.mark.failure_case(name="the wrong content type")
async def test_same_answers_as_a_direct_call(stack, policy):
    backends = await stack.fleet(policy=policy)
    for body in (*BODIES, *map(streamed, BODIES)):
        expected, seen = await asyncio.gather(stack.ask(body, backends[0].url), stack.ask(body))
        assert not expected.error and seen == expected, body
    if policy == "disaggregated":
        assert backends[1].core.transfers >= 20


async def test_the_openai_package_streams_through_a_hand_off(stack):
    _, decoder = await stack.fleet()
    async with openai.AsyncOpenAI(base_url=f"{stack.url}/v1/", api_key="x") as client:
        assert [model.id async for model in client.models.list()] == ["emulated"]
        assert (await client.models.retrieve("emulated")).id == "emulated"
        whole = await client.chat.completions.create(**chat())
        chunks = [
            chunk async for chunk in await client.chat.completions.create(**chat(stream=True))
        ]
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert not any(chunk.usage for chunk in chunks)
    assert decoder.core.transfers == 2


@pytest.mark.parametrize(
    "body",
    [
        chat(n=3, max_tokens=9),
        {"prompt": ["one", "two", "three"]},
        {"prompt": [[11], [12, 13], [14]]},
    ],
)
@pytest.mark.failure_case(name="samples share a transfer")
@pytest.mark.failure_case(name="prompts share a transfer")
async def test_several_choices_stay_on_one_backend_and_each_finishes_once(stack, body):
    backends = await stack.fleet()
    whole = (await stack.post(body)).json()
    direct = (await stack.post(body, backends[0].url)).json()["choices"]
    for choice in direct:  # OpenAI's specification forbids this null, so it is left out.
        choice.get("message", {}).pop("function_call", None)
    assert whole["choices"] == direct
    *chunks, usage, done = answers.events((await stack.post(streamed(body))).content)
    finished = [c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]]
    assert sorted(finished) == [0, 1, 2] and done == "[DONE]"
    assert usage["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    assert not any("kv_transfer_params" in leg for b in backends for leg in b.legs)


@pytest.mark.failure_case(name="our own usage chunk shows")
async def test_the_client_sees_none_of_our_bookkeeping(stack):
    await stack.fleet()
    response = await stack.post(chat(stream=True), headers={"X-Request-Id": "mine"})
    *chunks, _ = answers.events(response.content)
    assert {chunk["id"] for chunk in chunks} == {"chatcmpl-mine"}
    assert not any(c.get("usage") or c.get("prompt_token_ids") for c in chunks)
    assert not any(c["choices"][0].get("token_ids") for c in chunks)
    assert "127.0.0.1" not in response.text + str(response.headers)
    assert response.headers["x-request-id"] == "mine"
    assert response.headers["cache-control"] == "no-cache"
    assert response.headers["x-accel-buffering"] == "no"
    timed = [part.split(";")[0] for part in response.headers["server-timing"].split(", ")]
    assert timed == ["tokenize", "queue", "prefill"]


@pytest.mark.failure_case(name="unknown fields are lost")
async def test_unknown_fields_reach_every_leg_and_engine_fields_reach_none(stack):
    prefiller, decoder = await stack.fleet()
    made_up = {"deep": [{"é": 1e-7, "big": 2**70}]}
    body = chat(made_up=made_up, max_completion_tokens=200, ignore_eos=True, priority=-9)
    body |= {"kv_transfer_params": {"do_remote_prefill": True}}
    body |= {"vllm_xargs": {"kv_transfer_params": "x"}}
    secrets = {"authorization": "Bearer mine", "cookie": "mine"}
    assert (await stack.ask(body, headers=secrets)).usage[1] == 200
    (first,), (second,) = prefiller.legs, decoder.legs
    assert first["made_up"] == second["made_up"] == made_up
    assert (first["max_completion_tokens"], second["max_completion_tokens"]) == (1, 199)
    assert "max_tokens" not in second and "priority" not in second and second["vllm_xargs"] == {}
    assert "mine" not in str(prefiller.headers + decoder.headers)


@pytest.mark.failure_case(name="a limit is made up")
async def test_a_limit_that_the_client_left_out_stays_out(stack):
    _, decoder = await stack.fleet()
    await stack.ask(chat())
    assert not {"max_tokens", "max_completion_tokens"} & decoder.legs[0].keys()


@pytest.mark.parametrize("extra", [{}, {"tools": TOOLS}, {"stream": True}])
@pytest.mark.failure_case(name="transferred KV counts as cached")
async def test_cached_tokens_are_the_prefillers(stack, extra):
    await stack.fleet()
    body = chat("word " * 500, max_tokens=5, **extra)

    async def cached():
        response = await stack.post(streamed(body) if "stream" in extra else body)
        last = answers.events(response.content)[-2] if "stream" in extra else response.json()
        return last["usage"]["prompt_tokens_details"]["cached_tokens"], last["usage"][
            "prompt_tokens"
        ]

    assert (await cached())[0] == 0
    hit, prompt = await cached()
    assert prompt - 16 <= hit < prompt


async def test_running_usage_counts_across_a_seam(stack):
    await stack.fleet()
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "hi", "max_tokens": 5, "allowed_token_ids": [270], "stream": True}
    *chunks, _ = answers.events((await stack.post(body | {"stream_options": options})).content)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 5]
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {1}


async def test_text_offsets_go_on_across_a_seam(stack):
    backends = await stack.fleet()
    body = {"prompt": "hi", "logprobs": 0, "allowed_token_ids": [270, 275], "stream": True}

    async def offsets(url):
        *chunks, _ = answers.events((await stack.post(body, url)).content)
        return [chunk["choices"][0]["logprobs"]["text_offset"] for chunk in chunks]

    assert await offsets(stack.url) == await offsets(backends[0].url)


@pytest.mark.failure_case(name="a request id is reused")
async def test_two_requests_with_one_id_both_complete_and_one_may_leave(stack):
    (backend,) = await stack.fleet(1)
    seen = await asyncio.gather(*(stack.ask(chat(), headers={"x-request-id": "r"}) for _ in "ab"))
    assert seen[0] == seen[1] and seen[0].finish_reason
    assert len({headers["x-request-id"] for headers in backend.headers}) == 2
    backend.paused, body = True, streamed(chat())
    kept, left = (asyncio.create_task(stack.ask(body, headers={"x-request-id": "r"})) for _ in "ab")
    await eventually(lambda: len(backend.legs) == 4)
    left.cancel()
    await eventually(lambda: len(stack.jobs) == 1)
    backend.paused = False
    assert (await kept).text == seen[0].text

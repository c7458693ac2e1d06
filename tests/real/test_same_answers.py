"""Through the gateway, pinned or handed off, a greedy answer is the one vLLM gives directly."""

import json
import time
import uuid
from functools import cache

import httpx
import openai
import pytest

from tests.support import answers

pytestmark = pytest.mark.timeout(900)

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
SCHEMA = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 16} | fields


CASES = {
    "chat": chat("Write a short story about a cat."),
    "chat to its end": chat("What is the capital of France?", max_tokens=40),
    "newer limit": chat("Name three colours.", max_tokens=None, max_completion_tokens=6),
    "stop across the seam": chat("Write a short story about a cat.", stop=["ce upon", "zzz"]),
    "stop later": chat("Write a short story about a cat.", stop=","),
    "logprobs": chat("Count to five.", logprobs=True, max_tokens=6),
    "frequency penalty": chat("Say la la la la la.", frequency_penalty=1.5),
    "tools offered": chat("Weather in Paris?", tools=TOOLS, max_tokens=10),
    "tool call": chat(
        "Weather in Paris?",
        tools=TOOLS,
        max_tokens=80,
        extra_body={"structured_outputs": {"choice": [CALL]}},
    ),
    "json schema": chat("Weather in Rome?", response_format=SCHEMA, max_tokens=24),
    "completion": {"prompt": "The capital of France is"},
    "korean": {"prompt": "날씨 날씨 날씨 날씨 날씨 날씨 ", "max_tokens": 14},
    "emoji": {"prompt": "🦙☔🦙☔🦙☔🦙☔🦙☔🦙☔", "max_tokens": 12},
    "completion stop": {"prompt": "1, 2, 3, 4,", "stop": [" 7"], "max_tokens": 20},
}


def call(url, key, model, case, stream, salt=None):
    body = dict(CASES[case], model=model, temperature=0)
    body["extra_body"] = body.get("extra_body", {}) | {"cache_salt": salt or "direct"}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        create = client.chat.completions.create if "messages" in body else client.completions.create
        result = create(**body)
        if not stream:
            return answers.from_whole(result.to_dict())
        chunks = [f"data: {json.dumps(chunk.to_dict(warnings=False))}\n" for chunk in result]
    return answers.from_stream("".join(chunks) + "data: [DONE]\n")


direct = cache(call)


@pytest.fixture(scope="module", params=["aggregated", "disaggregated", "taichi"])
def gateway(request, fleet, processes):
    url = fleet.start_gateway(processes, request.param)
    yield request.param, url
    processes.kill(url)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("case", CASES)
def test_same_answer(fleet, gateway, case, stream):
    policy, url = gateway
    expected = direct(fleet.urls[0], fleet.key, fleet.model, case, stream)
    before = sum(map(fleet.imported_tokens, fleet.urls))
    seen = call(url, "none", fleet.model, case, stream, salt=uuid.uuid4().hex)
    assert seen.logprobs == pytest.approx(expected.logprobs, abs=0.05)
    seen.logprobs = expected.logprobs
    assert seen == expected
    if case in ("korean", "emoji"):
        assert not seen.text.isascii()
    fleet.assert_no_block_is_pinned()
    moved = sum(map(fleet.imported_tokens, fleet.urls)) - before
    if policy == "disaggregated":
        assert moved >= seen.usage[0] - 1
    elif policy == "aggregated":
        assert moved == 0


def test_whole_body_has_vllms_own_shape(fleet, gateway):
    forbidden_by_openai = [("function_call", None), ("completion_tokens_details", None)]

    def shape(value):
        if isinstance(value, dict):
            return {k: shape(v) for k, v in value.items() if (k, v) not in forbidden_by_openai}
        return [shape(each) for each in value] if isinstance(value, list) else None

    for path, case in (("chat/completions", "logprobs"), ("completions", "completion")):
        body = CASES[case] | {"model": fleet.model, "temperature": 0, "logprobs": True}
        ours, theirs = (
            fleet.http.post(f"{url}/v1/{path}", json=body).json()
            for url in (gateway[1], fleet.urls[0])
        )
        assert shape(ours) == shape(theirs)


def test_a_limit_that_cannot_fit_is_a_400_and_leaves_no_lease(fleet, gateway):
    body = chat("Hello", model=fleet.model, max_tokens=10**7, stream=True)
    response = fleet.http.post(f"{gateway[1]}/v1/chat/completions", json=body)
    assert response.status_code == 400 and "max_tokens" in response.json()["error"]["message"]
    fleet.assert_no_block_is_pinned()


def test_a_clients_transfer_parameters_do_not_reach_the_engine(fleet, gateway):
    body = chat("Hello", model=fleet.model, max_tokens=2)
    body |= {"kv_transfer_params": {"do_remote_prefill": True}}
    body |= {"vllm_xargs": {"kv_transfer_params": "x"}}
    assert fleet.http.post(f"{gateway[1]}/v1/chat/completions", json=body).status_code == 200


def test_hang_ups_around_the_hand_off_leave_no_block_pinned(fleet, gateway):
    body = chat("Tell a long story.", model=fleet.model, max_tokens=200)
    started = time.monotonic()
    fleet.http.post(
        f"{gateway[1]}/v1/chat/completions", json=body | {"max_tokens": 2, "cache_salt": "t"}
    )
    seconds = time.monotonic() - started
    for step in range(1, 11):
        with pytest.raises(httpx.ReadTimeout):
            salted = body | {"cache_salt": uuid.uuid4().hex, "ignore_eos": True}
            timeout = httpx.Timeout(5, read=seconds * step / 8)
            fleet.http.post(f"{gateway[1]}/v1/chat/completions", json=salted, timeout=timeout)
        fleet.assert_no_block_is_pinned()
    assert all(fleet.http.get(f"{url}/health").is_success for url in fleet.urls)


@pytest.mark.parametrize("limit", [1, 12])
def test_reasoning_that_is_cut_short_is_in_the_same_field(fleet, processes, limit):
    """It can differ only under a reasoning parser. These words open granite's."""
    said = "Here is my thought process: the sky is blue, so I will say that it is blue."
    turn = [{"role": "user", "content": "Repeat it."}, {"role": "assistant", "content": said}]
    body = {"model": fleet.model, "messages": [*turn, *turn, turn[0]], "temperature": 0}
    body["max_tokens"] = limit
    ours, theirs = (
        answers.from_response(fleet.http.post(f"{url}/v1/chat/completions", json=body))
        for url in (fleet.start_gateway(processes, "aggregated"), fleet.urls[0])
    )
    assert ours == theirs

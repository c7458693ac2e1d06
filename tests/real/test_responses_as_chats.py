"""/v1/responses, served as a chat, against real vLLM's own route. OpenAI's package reads both."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby, product
from uuid import uuid4

import httpx
import openai
import pytest

from gateway.apis.responses.samples import AS_CHAT
from tests.parsers.test_responses_prompts import habits_of
from tests.support.collector import wait_for

pytestmark = pytest.mark.timeout(900)


def exchange(city, number, kind="function_call", **call):
    said = [{"type": "output_text", "text": "I will look that up for you now, with my tool."}]
    call = call or {"name": "weather", "arguments": f'{{"city": "{city}"}}'}
    return [
        {"role": "user", "content": f"What is the weather in {city}?"},
        {"type": "message", "role": "assistant", "content": said},
        {"type": kind, "call_id": f"call{number}", **call},
        {"type": f"{kind}_output", "call_id": f"call{number}", "output": "Rain."},
        {"role": "assistant", "content": "It rains."},
    ]


def imitating(kind="function_call", **call):
    """A small model calls a tool only in imitation."""
    turns = [item for n, city in enumerate(CITIES) for item in exchange(city, n, kind, **call)]
    return [*turns, {"role": "user", "content": "What is the weather in Rome?"}]


CITIES = "Oslo", "Lima", "Kyiv"
STORY = "Write a long story about a lighthouse keeper and her cat."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
STRICT = WEATHER | {"strict": True, "parameters": CITY | {"additionalProperties": False}}
SPACE = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [STRICT]}
BODIES = {
    "plain text": {"input": STORY, "instructions": "You tell stories.", "metadata": {"a": "b"}},
    "an end of turn": {"input": "Say yes.", "reasoning": {"effort": "low"}},
    "a stop string": {"input": STORY, "stop": [" the", "."]},
    "a tool call": {"tools": [WEATHER, {"type": "web_search"}], "input": imitating()},
    "a named tool in a namespace": {
        "tools": [SPACE],
        "input": "Is it raining?",
        "tool_choice": {"type": "function", "name": "weather"},
    },
    "a custom tool": {
        "tools": [{"type": "custom", "name": "weather"}],
        "input": imitating("custom_tool_call", name="weather", input="today"),
    },
    "a schema": {
        "input": "Name a city.",
        "text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}},
    },
}
SAME = ("status", "incomplete_details", "instructions", "metadata", "model", "max_output_tokens")
SAME += ("temperature", "top_p", "parallel_tool_calls", "truncation", "service_tier", "reasoning")


def ask(fleet, url, name, streamed=True, action=None):
    """`action` runs after 10 tokens."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=fleet.key, max_retries=0, timeout=600)
    extra = BODIES[name] | {"cache_salt": uuid4().hex}
    given = {"model": fleet.model, "max_output_tokens": 48, "temperature": 0, "store": False}
    given |= {"input": "", "extra_body": extra}
    if not streamed:
        return comparable(client.responses.create(**given), [], url in fleet.urls)
    with client.responses.stream(**given) as stream:
        seen = []
        for event in stream:
            if action and not seen:
                wait_for(lambda: fleet.status(url)["requests"][0]["tokens"] >= 10, 120)
                action()
            seen.append(event)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    # vLLM merges the deltas that wait to be read.
    kinds = [kind for kind, _ in groupby(event.type for event in seen)]
    return comparable(seen[-1].response, kinds, url in fleet.urls)


@cache
def direct(fleet, name, streamed):
    return ask(fleet, fleet.urls[0], name, streamed)


def comparable(response, kinds, is_direct):
    """OpenAI's specification has an empty list where vLLM has null."""
    assert ("output_messages" in response.model_extra) == is_direct, "it was forwarded"
    own = {"id": True, "call_id": True, "content": {"__all__": {"logprobs"}}}
    items = [i.model_dump(exclude=own, exclude_none=True, warnings=False) for i in response.output]
    usage = response.usage.input_tokens, response.usage.output_tokens
    return kinds, items, usage, {name: getattr(response, name) for name in SAME}


def start(fleet, processes, policy):
    url = fleet.start_gateway(processes, policy)
    fleet.http.post(f"{url}/v1/responses", json={})  # Has the samples tried, which takes a while.
    wait_for(lambda: not any(fleet.metric(u, "vllm:num_requests_running") for u in fleet.urls), 300)
    return url


@pytest.fixture(scope="module")
def handed_off(fleet, processes):
    """Every body's answer. They run together, since a step on a CPU costs much the same for six."""
    url, cases = start(fleet, processes, "disaggregated"), list(product(BODIES, [True, False]))
    with ThreadPoolExecutor(6) as threads:
        for case in cases:
            threads.submit(direct, fleet, *case)
        answers = {case: threads.submit(ask, fleet, url, *case) for case in cases}
    fleet.assert_no_block_is_pinned()
    assert fleet.metric(url, "taichi_handoffs_total", outcome="transferred") >= len(BODIES)
    return answers


@pytest.fixture(scope="module")
def pinning(fleet, processes):
    return start(fleet, processes, "aggregated")


def test_the_samples_find_all_that_its_version_has(fleet):
    async def examine():
        headers = {"authorization": f"Bearer {fleet.key}", "content-type": "application/json"}
        async with httpx.AsyncClient(base_url=fleet.urls[0], headers=headers) as client:
            return await AS_CHAT.samples(client, fleet.model).examine(True)

    found = asyncio.run(examine()).habits
    known = habits_of(fleet.http.get(f"{fleet.urls[0]}/version").json()["version"])
    assert found.features == known.features
    assert found.reads_min_tokens == known.reads_min_tokens
    body = {"input": "Hi", "max_output_tokens": 1}
    made = fleet.http.post(f"{fleet.urls[0]}/v1/responses", json=body).json()["id"]
    assert found.stores == fleet.http.get(f"{fleet.urls[0]}/v1/responses/{made}").is_success


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", BODIES)
def test_it_is_what_a_direct_call_gives(fleet, handed_off, name, streamed):
    _, items, *_ = theirs = direct(fleet, name, streamed)
    assert handed_off[name, streamed].result() == theirs
    assert ("tool" in name) == items[-1]["type"].endswith("_call")


def test_a_drain_in_mid_answer_changes_nothing(fleet, pinning):
    expected = direct(fleet, "plain text", True)
    with fleet.moves(pinning, 1, reason="drain"):
        assert ask(fleet, pinning, "plain text", action=lambda: fleet.drain(pinning)) == expected
    fleet.assert_no_block_is_pinned()


def test_a_kill_in_mid_answer_changes_nothing(fleet, pinning, kill):
    expected = direct(fleet, "plain text", True)
    with fleet.moves(pinning, 1, reason="failover"):
        assert ask(fleet, pinning, "plain text", action=lambda: kill(pinning)) == expected

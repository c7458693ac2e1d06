"""/v1/messages, served as a chat, against real vLLM's own route. Anthropic's package reads both."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from uuid import uuid4

import pytest

from tests.support.collector import wait_for

anthropic = pytest.importorskip("anthropic")
pytestmark = pytest.mark.timeout(900)


def says(role, *blocks):
    listed = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"role": role, "content": listed}


def asks_for_weather(city, number):
    call = {"type": "tool_use", "id": f"call{number}", "name": "weather", "input": {"city": city}}
    thought = {"type": "thinking", "thinking": "The tool will know.", "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": f"call{number}", "content": "Rain, 9 °C."}
    return [
        says("user", f"What is the weather in {city}?"),
        says("assistant", thought, "I will look that up for you right now, with my tool.", call),
        says("user", result),
    ]


STORY = [says("user", "Write a long story about a lighthouse keeper", " and her cat.")]
SYSTEM = [
    {"type": "text", "text": "x-anthropic-billing-header: cc_version=1"},
    {"type": "text", "text": "You tell stories. ", "cache_control": {"type": "ephemeral"}},
    {"type": "text", "text": "They are long."},
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = {"tools": [{"name": "weather", "description": "Tells it.", "input_schema": CITY}]}
# A small model calls a tool only in imitation.
CALLS = [
    turn
    for number, city in enumerate(["Oslo", "Lima", "Kyiv"])
    for turn in [*asks_for_weather(city, number), says("assistant", "It rains.")]
]
PAGES = [{"type": "search_result", "source": "s"}, {"type": "document", "source": {"data": "Rain"}}]
FOUND = {"type": "tool_result", "tool_use_id": "call0", "content": PAGES}
MAY_MOVE = {
    "system blocks": {"system": SYSTEM, "messages": STORY},
    "a system turn": {"system": "Be kind.", "messages": [*STORY, says("system", "Go on."), *STORY]},
    "a tool's result": TOOLS | {"messages": [*asks_for_weather("Oslo", 0), *STORY]},
    "a tool call": TOOLS | {"messages": [*CALLS, says("user", "What is the weather in Rome?")]},
    "a stop sequence that never comes": {"messages": STORY, "stop_sequences": ["qq"]},
    "thinking": {"messages": STORY, "thinking": {"type": "adaptive"}},
    "what has no part in a chat": {
        "messages": [*asks_for_weather("Oslo", 0)[:2], says("user", FOUND), *STORY],
        "thinking": {"type": "between_tools"},
        "cache_control": {"type": "ephemeral"},
        "tools": [],
    },
}
BODIES = MAY_MOVE | {
    "a stop sequence": {"messages": STORY, "stop_sequences": [" the", "."]},
    "an end of turn": {"messages": [says("user", "Say yes.")]},
    "no thinking": {"messages": STORY, "thinking": {"type": "disabled"}},
    "the most effort": {"messages": STORY, "output_config": {"effort": "max"}},
    "a named tool": TOOLS | {"messages": STORY, "tool_choice": {"type": "tool", "name": "weather"}},
}


def ask(fleet, url, name, streamed=True, action=None):
    """`action` runs after 20 tokens, which in "a tool call" is inside the call."""
    client = anthropic.Anthropic(base_url=url, api_key=fleet.key, max_retries=0, timeout=600)
    extra = BODIES[name] | {"temperature": 0, "cache_salt": uuid4().hex}
    arguments = {"model": fleet.model, "max_tokens": 60, "messages": [], "extra_body": extra}
    if not streamed:
        return comparable(client.messages.create(**arguments))
    with client.messages.stream(**arguments) as stream:
        for number, _ in enumerate(stream):
            if action and number == 0:
                wait_for(lambda: fleet.status(url)["requests"][0]["tokens"] >= 20, 120)
                action()
        return comparable(stream.get_final_message())


@cache
def direct(fleet, name, streamed):
    return ask(fleet, fleet.urls[0], name, streamed)


def comparable(message):
    own = {"id", "signature"}
    blocks = [block.model_dump(exclude=own, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.model_dump()


@pytest.fixture(scope="module")
def handed_off(fleet, processes):
    """Every body's answer. They run together, since a step on a CPU costs much the same for six."""
    url = fleet.start_gateway(processes, "disaggregated")
    cases = list(product(BODIES, [True, False]))
    with ThreadPoolExecutor(6) as threads:
        for case in cases:
            threads.submit(direct, fleet, *case)
        answers = {case: threads.submit(ask, fleet, url, *case) for case in cases}
    fleet.assert_no_block_is_pinned()
    assert fleet.metric(url, "taichi_handoffs_total", outcome="transferred") >= len(MAY_MOVE)
    return answers


@pytest.fixture(scope="module")
def pinning(fleet, processes, tmp_path_factory):
    config = tmp_path_factory.mktemp("messages") / "gateway.yaml"
    config.write_text("version: 1\nclasses: {chat: {whole_tool_calls: true}}")
    return fleet.start_gateway(processes, "aggregated", "--config", str(config))


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("name", BODIES)
def test_it_is_what_a_direct_call_gives(fleet, handed_off, name, streamed):
    assert handed_off[name, streamed].result() == direct(fleet, name, streamed)


@pytest.mark.parametrize("name", MAY_MOVE)
def test_a_drain_in_mid_answer_changes_nothing(fleet, pinning, name):
    expected = direct(fleet, name, True)
    with fleet.moves(pinning, 1, reason="drain"):
        assert ask(fleet, pinning, name, action=lambda: fleet.drain(pinning)) == expected
    fleet.assert_no_block_is_pinned()


@pytest.mark.parametrize("name", ["system blocks", "a tool call"])
def test_a_kill_in_mid_answer_changes_nothing(fleet, pinning, kill, name):
    expected = direct(fleet, name, True)
    with fleet.moves(pinning, 1, reason="failover"):
        assert ask(fleet, pinning, name, action=lambda: kill(pinning)) == expected

"""Streams that move between real vLLM servers."""

import json
import uuid

import pytest

from tests.support import answers

pytestmark = pytest.mark.timeout(900)

STORY = "Write a long story about a lighthouse keeper and her cat. " * 6
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CHAT = {"messages": [{"role": "user", "content": STORY}]}
BODIES = {
    "chat": CHAT,
    "completion": {"prompt": STORY},
    "korean": {"prompt": "오늘 날씨 ☔ " * 12},
    "penalty, stop and logprobs": CHAT | {"frequency_penalty": 0.8, "stop": "qq", "logprobs": True},
    "text before a tool call": CHAT | {"tools": TOOLS},
}
UNCAPPED = 120
# An answer that is made to begin by thinking.
THINKING = {"messages": [*CHAT["messages"], {"role": "assistant", "content": "<think>"}]}
THINKING |= {"continue_final_message": True, "add_generation_prompt": False}
LIMITED = {
    "the server's cap": CHAT | {"max_tokens": UNCAPPED},
    "a thinking budget": THINKING | {"thinking_token_budget": 20},
}


@pytest.fixture
def gateway(fleet, processes):
    """A new one each time, since one that has timed a slow link moves streams by recompute."""
    url = fleet.start_gateway(processes, "aggregated")
    yield url
    processes.kill(url)


def stream(fleet, url, name, actions=()):
    """Each action runs once the stream has given seven more events."""
    body = {"model": fleet.model, "temperature": 0, "max_tokens": 70} | (BODIES | LIMITED)[name]
    body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    lines, actions = [], list(actions)
    with fleet.http.stream(
        "POST", url + path, json=body | {"cache_salt": uuid.uuid4().hex}
    ) as reply:
        if reply.is_error:
            return answers.from_whole(json.loads(reply.read()))
        for line in filter(None, reply.iter_lines()):
            if not lines and line.startswith('data: {"error"'):
                return answers.from_whole(json.loads(line[6:]))
            lines.append(line)
            if actions and len(lines) % 7 == 0:
                actions.pop(0)()
    assert not actions, "the answer ended too soon"
    seen = answers.from_stream("\n".join(lines))
    seen.logprobs = len(seen.logprobs)
    return seen


@pytest.mark.parametrize("name", BODIES)
def test_there_and_back_by_drains_with_kv(fleet, gateway, name):
    expected = stream(fleet, fleet.urls[0], name)
    before = {url: fleet.imported_tokens(url) for url in fleet.urls}
    visited = []

    def drain():
        visited.append(fleet.drain(gateway)["url"])

    with fleet.moves(gateway, 2, reason="drain", way="kv"):
        assert stream(fleet, gateway, name, [drain, drain]) == expected
    assert fleet.imported_tokens(visited[1]) - before[visited[1]] >= expected.usage[0]
    fleet.assert_no_block_is_pinned()


@pytest.mark.parametrize("name", ["chat", *LIMITED])
def test_kill_in_mid_answer(fleet, gateway, kill, name):
    expected = stream(fleet, fleet.urls[0], name)
    if expected.error or (name == "the server's cap" and expected.usage[1] == UNCAPPED):
        pytest.skip("the backends have no such limit")
    with fleet.moves(gateway, 1, reason="failover"):
        seen = stream(fleet, gateway, name, [lambda: kill(gateway)])
    assert (seen.reasoning, seen.text) == (expected.reasoning, expected.text)
    assert (seen.finish_reason, seen.usage[:2]) == (expected.finish_reason, expected.usage[:2])
    if name == "a thinking budget":
        assert seen.reasoning and seen.text

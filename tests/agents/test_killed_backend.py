"""Each agent finishes its task although a backend dies in mid-answer."""

import asyncio

import pytest

from tests.agents.programs import CONTENT, FIRST_TEXT, LAST_TEXT
from tests.support.stack import eventually

IN_TEXT, IN_CALL = "put the table in a file", "High water comes"


async def run_with_a_kill(stack, agents, name, words, whole_tool_calls=False):
    """Two prefill-heavy and two decode-heavy backends, so that every turn can be handed off."""
    await stack.fleet(4, **agents.settings(whole_tool_calls))
    killing = asyncio.create_task(agents.script.kill_after(words))
    try:
        async with asyncio.timeout(150):
            result = await agents.run(name)
        assert killing.done() and killing.result() is None
    finally:
        killing.cancel()
    await eventually(lambda: len(agents.requests(name)) == stack.metric("requests_total"))
    return result


def assert_done(result):
    code, output, written = result
    assert (code, written) == (0, f"{CONTENT}\n") and LAST_TEXT in output


def assert_rescued(stack, agents, name):
    """The agent saw no failure, and sent the first answer back whole in its second turn."""
    assert stack.metric("moves_total", reason="failover") == 1
    assert {request["status"] for request in agents.requests(name)} == {200}
    turns = list(dict.fromkeys(conversation for conversation, _ in agents.script.legs))
    assert len(turns) == 2 and turns[1].count(FIRST_TEXT) == 1
    assert any(IN_TEXT in given for _, given in agents.script.legs)
    assert stack.metric("handoffs_total", outcome="transferred") == len(agents.requests(name))


@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "qwen"])
async def test_a_kill_in_plain_text_is_not_seen(stack, agents, name):
    assert_done(await run_with_a_kill(stack, agents, name, IN_TEXT))
    assert_rescued(stack, agents, name)


@pytest.mark.parametrize("is_held", [False, True], ids=["streamed", "held"])
@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "qwen"])
async def test_a_kill_inside_a_tool_call_is_not_seen(stack, agents, name, is_held):
    assert_done(await run_with_a_kill(stack, agents, name, IN_CALL, whole_tool_calls=is_held))
    assert_rescued(stack, agents, name)
    assert stack.metric("moves_total", way="redo") == (not is_held)

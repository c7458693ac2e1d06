"""A turn that extends an earlier one is read only for what it adds."""

import json

import pytest

from gateway.apis import CHAT, MESSAGES, RESPONSES
from gateway.apis.body import Body
from gateway.prompts.counting import TokenCounter
from gateway.prompts.sizing import read_prompt
from gateway.prompts.text import prompt_text
from tests.scheduling.sessions import AGENT, Agents
from tests.support.prefixes import prefix_marks
from tests.support.stack import chat, streamed


def conversation(turns, size=9000, first="Hello"):
    texts = [first, *(f"turn {n}: " + "the river " * (size // 10) for n in range(turns))]
    return chat() | {"messages": [{"role": "user", "content": text} for text in texts]}


async def nobody(*_):
    return None


async def read(counter, body, cache="", indent=None):
    body = Body(CHAT, json.dumps(body, indent=indent).encode())
    prompt = await read_prompt(body, counter, cache, None, nobody)
    prompt.counted(counter, prompt.count.tokens, is_same_text=True)
    return body, prompt


@pytest.mark.parametrize(("size", "indent"), [(9000, None), (9000, 2), (150_000, None)])
async def test_its_marks_are_those_of_the_whole_prompt(size, indent):
    counter = TokenCounter(nobody)
    for turns in (2, 3, 3, 5, 12, 45):
        body, prompt = await read(counter, conversation(turns, size), indent=indent)
        assert (prompt.count.method == "turn") == (turns > 2)
        tokens = prompt.count.tokens
        whole = dict(prefix_marks(body, prompt_text(body), tokens))
        assert dict(prompt.hashes.marks(tokens)) == pytest.approx(whole, rel=0.01, abs=10)


async def test_another_prompt_tenant_or_tool_list_is_not_taken_for_it():
    counter, later = TokenCounter(nobody), conversation(5)
    await read(counter, conversation(4))
    edited = conversation(5)
    edited["messages"][4]["content"] = edited["messages"][4]["content"].replace("turn 3", "turn 9")
    others = [(conversation(5, first="Howdy"), ""), (later, "red"), (later | {"tools": [{}]}, "")]
    for body, cache in (*others, (edited, "")):
        assert (await read(counter, body, cache))[1].count.method != "turn"
    assert (await read(counter, later))[1].count.method == "turn"


@pytest.mark.parametrize(
    "setting", [{"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}]
)
async def test_another_setting_of_the_template_shares_no_prefix(setting):
    counter, marks = TokenCounter(nobody), []
    for body in conversation(4), conversation(5) | setting, conversation(6) | setting:
        _, prompt = await read(counter, body)
        marks.append({mark for mark, _ in prompt.hashes.marks(prompt.count.tokens)})
    assert not marks[0] & marks[1] and marks[1] < marks[2]


def answer_in(form, thought):
    said = {"role": "assistant", "content": "Done."}
    blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Done."}]
    item = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]}
    return {
        "block": (MESSAGES, [said | {"content": blocks}]),
        "item": (RESPONSES, [item, said]),
        "field": (CHAT, [said | {"reasoning": thought}]),
        "tag": (CHAT, [said | {"content": f"<think>{thought}</think>Done."}]),
    }[form]


@pytest.mark.parametrize("form", ["block", "item", "field", "tag"])
@pytest.mark.parametrize(("thought", "answered"), [(2_000_000, 3), (8000, 2003)])
async def test_a_turn_is_priced_by_what_it_adds_beside_reasoning(form, thought, answered):
    """The backend's template drops all reasoning, whether or not it was the last answer's."""
    counter, fleet = TokenCounter(nobody), Agents()
    api, answer = answer_in(form, "x" * thought)
    messages = [{"role": "user", "content": "word" * 20_000}]
    for now in range(3):
        body = Body(api, json.dumps({"max_tokens": 9, api.prompt_field: messages}).encode())
        prompt = await read_prompt(body, counter, "", 32_768, nobody)
        tokens = min(prompt.count.tokens, 32_768)
        job = fleet.arrive(now, tokens, AGENT, prefix=prompt.hashes.marks(tokens))
        assert not now or job.turn.added_tokens == pytest.approx(100, abs=20)
        assert fleet.started(now) == [job]
        fleet.scheduler.tokens_came(job, answered, now)
        fleet.scheduler.finished(job, now, completed=True)
        prompt.counted(counter, 20_000 + 110 * now, True, answered)
        messages += [*answer, {"role": "user", "content": "word" * 96}]


@pytest.mark.virtual_time
async def test_later_turns_are_not_sent_to_be_counted_and_can_still_move(stack):
    await stack.fleet()
    for turns in range(2, 6):
        body = streamed(conversation(turns) | {"max_tokens": 9})
        assert await stack.ask(body) == await stack.ask(body, stack.backends[0].url)
    assert stack.metric("prompt_counts_total", method="turn") == 3
    assert stack.metric("handoffs_total", outcome="transferred") == 4

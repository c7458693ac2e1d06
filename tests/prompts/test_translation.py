import json

import pytest

from gateway.apis import MESSAGES
from gateway.apis.body import Body
from gateway.apis.messages.to_chat import Habits, Untranslatable, as_chat


def tool_message(**result):
    block = {"type": "tool_result", "tool_use_id": "t", **result}
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [block]}]}
    data = json.dumps(body, indent=2).encode()
    return as_chat(Body(MESSAGES, data), Habits()).get("messages")[0]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": 'é "a"\n['}, 'é "a"\n['),
        ({"content": [{"type": "text", "text": text} for text in "ab"]}, "a\nb"),
        (
            {"content": [{"type": "search_result", "source": "s"}, {"type": "text", "text": "a"}]},
            "a",
        ),
        *((empty, "") for empty in ({}, {"content": None}, {"content": ""}, {"content": []})),
    ],
)
def test_a_tools_result_becomes_text(result, text):
    assert tool_message(**result) == {"role": "tool", "tool_call_id": "t", "content": text}


@pytest.mark.parametrize("content", [5, {}, ["a"], "\ud83d"])
def test_an_odd_result_is_not_translated(content):
    with pytest.raises(Untranslatable):
        tool_message(content=content)

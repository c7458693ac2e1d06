"""A chat's answer is shown as vLLM 0.36's own route shows it. See `record_responses.py`."""

import json
import re
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.apis import RESPONSES
from gateway.apis.body import Body
from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.samples import AS_CHAT
from tests.support.answers import events

LINES = Path(__file__).with_name("vllm_responses.jsonl").read_text().splitlines()
ANSWERS = [json.loads(line) for line in LINES]
each_answer = pytest.mark.parametrize("answer", ANSWERS, ids=lambda a: a["name"])


def form_for(tools):
    body = Body(RESPONSES, json.dumps({"input": "Hi", "tools": tools}).encode())
    chat, form = AS_CHAT.translate(body, Habits(frozenset(Feature)))
    form.take_request(chat, "m", True)
    return form


def stream(tools, deltas, finish):
    form, choices = form_for(tools), [*({"delta": d} for d in deltas), {"finish_reason": finish}]
    return events(b"".join(form.write({"choices": [c]}) for c in choices) + form.closing())


def comparable(value):
    """Each random id becomes its place among them. An empty list is as good as none."""
    ids = {}
    text = re.sub(
        r'"([a-z]+)_[0-9a-f]{16}"',
        lambda found: f'"{found[1]}{ids.setdefault(found[0], len(ids))}"',
        json.dumps(value),
    )
    return json.loads(
        text,
        object_hook=lambda d: {k: v for k, v in d.items() if v != [] and k != "sequence_number"},
    )


@each_answer
def test_a_stream(answer):
    ours = stream(answer["tools"], answer["deltas"], answer["finish"])
    assert comparable(ours[2:-1]) == comparable(answer["events"])
    done = [event["item"] for event in ours if event["type"] == "response.output_item.done"]
    assert ours[-1]["response"]["output"] == done
    assert [event["sequence_number"] for event in ours] == list(range(len(ours)))
    TypeAdapter(list[ResponseStreamEvent]).validate_python(ours)


@each_answer
def test_an_answer_in_one_piece(answer):
    choice = {"message": answer["message"], "finish_reason": answer["finish"]}
    ours = form_for(answer["tools"]).whole({"choices": [choice]})
    # In one piece, vLLM gives reasoning no status.
    items = [i | {"status": []} if i["type"] == "reasoning" else i for i in ours["output"]]
    assert comparable(items) == comparable(answer["items"])
    assert ours["status"] == ("incomplete" if answer["finish"] == "length" else "completed")
    Response.model_validate(ours | {"tools": []})


def test_a_custom_tools_input_is_the_same_wherever_its_arguments_are_split():
    dice = Random(1)
    for _ in range(200):
        text = "".join(dice.choices('a "\\\n\té\N{GRINNING FACE}{u', k=12))
        arguments = json.dumps({"input": text}, ensure_ascii=dice.random() < 0.5)
        cuts = [0, *sorted(dice.sample(range(len(arguments)), 8)), None]
        pieces = [arguments[a:b] for a, b in pairwise(cuts)]
        deltas = [{"tool_calls": [{"function": {"name": "p", "arguments": p}}]} for p in pieces]
        ours = stream([{"type": "custom", "name": "p"}], deltas, "tool_calls")
        assert "".join(event.get("delta", "") for event in ours) == text
        assert ours[-1]["response"]["output"][0]["input"] == text

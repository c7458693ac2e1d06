"""A chat's answer is shown as vLLM 0.35's own converter shows it. See `record_messages.py`."""

import json
import re
from pathlib import Path

import pytest

from gateway.apis.messages.from_chat import MessagesFromChat
from tests.support.answers import events

LINES = Path(__file__).with_name("vllm_messages.jsonl").read_text().splitlines()
ANSWERS = [json.loads(line) for line in LINES]
each_answer = pytest.mark.parametrize("answer", ANSWERS, ids=lambda a: a["name"])


def unsigned(text):
    return re.sub(r'"signature": ?"\w+"', '"signature":"random"', text)


@each_answer
def test_a_stream(answer):
    form = MessagesFromChat()
    ours = b"".join(map(form.write, answer["chunks"])) + form.closing()
    assert events(unsigned(ours.decode())) == events(unsigned(answer["events"]))


@each_answer
def test_an_answer_in_one_piece(answer):
    ours, theirs = map(json.dumps, (MessagesFromChat().whole(answer["chat"]), answer["message"]))
    assert json.loads(unsigned(ours)) == json.loads(unsigned(theirs))

import json

import pytest

from gateway.apis import CHAT
from gateway.apis.body import Body
from gateway.backends.continuation import Continuation, Defaults
from gateway.prompts.seams import seam_rules
from gateway.prompts.text import prompt_text

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def with_parts(*parts):
    return [{"role": "user", "content": parts}]


INLINE = image("data:image/png;base64,AAAA")


@pytest.mark.parametrize(
    ("fields", "may"),
    [
        ({}, "cut"),
        ({"seed": 1, "repetition_penalty": 1.1, "logprobs": True, "cache_salt": "s"}, "cut"),
        ({"stop": ["a"], "frequency_penalty": 1, "min_tokens": 2, "n": 1}, "cut"),
        ({"tools": TOOLS, "tool_choice": "auto", "presence_penalty": 0}, "cut"),
        ({"made_up": {"nested": 1}, "team": "search", "other": None}, "cut"),
        ({"typical_p": 0.9}, "hand off"),
        ({"guided_regex": "a+"}, "hand off"),
        ({"presence_penalty": 0.1}, "hand off"),
        ({"frequency_penalty": 1, "repetition_penalty": 1.1}, "hand off"),
        ({"response_format": {"type": "json_object"}}, "hand off"),
        ({"tools": TOOLS, "tool_choice": "required"}, "hand off"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "cut"),
        ({"tools": TOOLS, "stop": "a"}, "hand off"),
        ({"tools": TOOLS, "stream": False}, "hand off"),
        ({"stop": "</think>"}, "hand off"),
        ({"include_reasoning": False}, "hand off"),
        ({"bad_words": ["a b"]}, "hand off"),
        ({"n": 2}, "pin"),
        ({"echo": True}, "pin"),
        ({"prompt_logprobs": 0}, "pin"),
        ({"use_beam_search": True}, "pin"),
        ({"messages": with_parts(image("https://a/b.png"))}, "pin"),
        ({"messages": with_parts(INLINE, INLINE)}, "hand off"),
        ({"messages": with_parts(INLINE | {"uuid": "a"})}, "pin"),
        ({"messages": with_parts(INLINE, {"type": "video_url", "video_url": {}})}, "pin"),
        ({"messages": with_parts(image("https://a/b.png") | {"also": INLINE})}, "pin"),
    ],
)
def test_the_seam_table(fields, may):
    assert verdict(fields) == may


def test_speculative_decoding_rules_out_stops():
    assert verdict({"stop": "a"}, speculative=True) == "hand off"


def verdict(fields, speculative=False):
    fields = {"messages": [{"role": "user", "content": "hi"}], "stream": True} | fields
    body = Body(CHAT, json.dumps(fields).encode())
    rules = seam_rules(body, prompt_text(body), Continuation(Defaults()), None, speculative)
    return "pin" if rules.why_pinned else "hand off" if rules.why_uncut else "cut"

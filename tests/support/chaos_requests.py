"""The fault simulation's requests, each with the check of what its client got."""

import json
from dataclasses import dataclass

from gateway.lab.emulator import pooling, vocabulary
from tests.support import answers, engines, world
from tests.support.stack import chat, path_of, streamed

TOOLS = [{"type": "function", "function": {"name": "look"}}]
SAMPLED = {"temperature": 1, "seed": 3}
WITH_IMAGE = [
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/,"}}]}
]
EXTRAS = (
    *({}, {}, {}, {"stop": ["the"]}, {"tools": TOOLS}, {"frequency_penalty": 0.5}),
    *({"response_format": {"type": "json_object"}}, {"logprobs": True}, {"min_tokens": 3}),
    # These are made again after a failure, by forcing or by replay.
    *({"presence_penalty": 1, **SAMPLED}, {"tools": TOOLS, **SAMPLED}, {"messages": WITH_IMAGE}),
    *({"tools": TOOLS, "tool_choice": "required", **SAMPLED}, {"include_reasoning": False}),
)


@dataclass
class Case:
    path: str
    body: dict
    # What is right, and how to read what came: from a stream, and from a whole body.
    right: answers.Seen
    read_stream: callable = answers.from_stream
    read_whole: callable = answers.from_whole


def for_vllm(dice, setup):
    text, limit = random_text(dice), dice.randint(4, 60)
    kind, streams = dice.random(), dice.random() < 0.8
    if kind < 0.1:
        return pooled(text, dice.choice(["input", "documents"]))
    if kind < 0.45:
        return on_other_api(dice, setup, chat(text, max_tokens=limit, stream=streams))
    body = chat(text, **dice.choice(EXTRAS)) if kind < 0.85 else {"prompt": text}
    body = (streamed(body) if streams else body) | {"max_tokens": limit}
    return Case(path_of(body), body, world.direct(body, setup))


def on_other_api(dice, setup, same):
    """`same` is the chat that gives the same answer."""
    kind, text = (
        dice.choice(["message", "forwarded message", "response"]),
        same["messages"][0]["content"],
    )
    tools = dice.random() < 0.4
    function = {"name": "look"} | ({} if kind == "response" else {"parameters": {"type": "object"}})
    expected = world.direct(
        same | {"tools": [{"type": "function", "function": function}] * tools}, setup
    )
    right = answers.Seen(expected.text, expected.reasoning, expected.tool_calls, "done")
    if kind == "response":
        body = {"input": text, "max_output_tokens": same["max_tokens"], "stream": same["stream"]}
        body |= {"tools": [{"type": "function", "name": "look"}]} if tools else {}
        body |= dice.choice([{}, {"store": False}, {"made_up": 1}])
        return Case("/v1/responses", body, right, from_named_events, from_response)
    body = same | ({"tools": [{"name": "look", "input_schema": {}}]} if tools else {})
    body |= {"made_up": 1} if kind == "forwarded message" else {}
    if not same["stream"]:  # In one piece, half a call has no input.
        right.tool_calls = [[name, _whole_or_empty(text)] for name, text in right.tool_calls]
    return Case("/v1/messages", body, right, from_named_events, from_message)


def _whole_or_empty(arguments):
    try:
        return json.dumps(json.loads(arguments))
    except ValueError:
        return "{}"


def for_other_engine(dice, weights):
    text, limit = random_text(dice), dice.randint(4, 60)
    body = chat(text, model="m") if dice.random() < 0.7 else {"model": "m", "prompt": text}
    ids = vocabulary.encode(body.get("prompt") or engines.render(body["messages"]))
    words = "".join(engines.words_after(ids, limit, weights))
    right = answers.Seen(words, finish_reason="length", usage=(len(ids), limit, None))
    body = (streamed(body) if dice.random() < 0.8 else body) | {"max_tokens": limit}
    return Case(path_of(body), body, right)


def random_text(dice):
    return f"{dice.random()} " + "Tell me more. " * dice.choice([1, 10, 25])


def pooled(text, field):
    def read(body):
        found = body.get("data") or body.get("results")
        return answers.Seen(json.dumps(found) if found else "", error=body.get("error"))

    path = "/v1/embeddings" if field == "input" else "/v1/rerank"
    right = read(pooling.answer([vocabulary.encode(text)], "emulated", field))
    return Case(path, {field: [text]}, right, read_whole=read)


def from_named_events(stream):
    events, seen = answers.events(stream), answers.Seen()
    kinds = [event["type"] for event in events]
    assert kinds.count("message_start") + kinds.count("response.created") <= 1, "it began twice"
    for number, event in enumerate(events):
        assert event.get("sequence_number", number) == number
        delta, begun = event.get("delta"), event.get("content_block") or event.get("item") or {}
        if "name" in begun and not event["type"].endswith("done"):
            seen.tool_calls.append([begun["name"], ""])
        if isinstance(delta, str):
            field = {"output_text": "text", "reasoning_text": "thinking"}
            delta = {field.get(event["type"].split(".")[1], "partial_json"): delta}
        seen.text += (delta or {}).get("text", "")
        seen.reasoning += (delta or {}).get("thinking", "")
        if "partial_json" in (delta or {}):
            seen.tool_calls[-1][1] += delta["partial_json"]
    if kinds[-1] == "error":
        seen.error = events[-1]["error"]
        return seen
    assert kinds[-1] in ("message_stop", "response.completed", "response.incomplete")
    seen.finish_reason = "done"
    assert kinds[-1] == "message_stop" or from_response(events[-1]["response"]) == seen
    return seen


def from_message(body):
    if body.get("error"):
        return answers.Seen(error=body["error"])
    assert body["stop_reason"]
    texts = ["".join(b.get(kind, "") for b in body["content"]) for kind in ("text", "thinking")]
    calls = [[b["name"], json.dumps(b["input"])] for b in body["content"] if "input" in b]
    return answers.Seen(*texts, calls, "done")


def from_response(body):
    if body.get("error"):
        return answers.Seen(error=body["error"])
    assert body["status"] in ("completed", "incomplete")
    parts = [part for item in body["output"] for part in item.get("content", ())]
    calls = [[item["name"], item["arguments"]] for item in body["output"] if "arguments" in item]
    kinds = ("output_text", "reasoning_text")
    texts = ["".join(part["text"] for part in parts if part["type"] == kind) for kind in kinds]
    return answers.Seen(*texts, calls, "done")

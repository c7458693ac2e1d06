"""Reduces an answer, streamed or whole, to what its client cares about."""

import json
from dataclasses import dataclass, field


@dataclass
class Seen:
    text: str = ""
    reasoning: str = ""
    tool_calls: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: str | None = None
    usage: tuple | None = None
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    error: dict | None = None


def events(stream):
    text = stream.decode() if isinstance(stream, bytes | bytearray) else stream
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def _usage(usage):
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return usage["prompt_tokens"], usage["completion_tokens"], reasoning


def _add_choice(seen, choice):
    message = choice.get("delta") or choice.get("message") or {}
    seen.text += choice.get("text") or message.get("content") or ""
    seen.reasoning += message.get("reasoning") or ""
    for call in message.get("tool_calls") or ():
        if call["function"].get("name"):
            seen.tool_calls.append([call["function"]["name"], ""])
        seen.tool_calls[-1][1] += call["function"].get("arguments") or ""
    seen.token_ids += choice.get("token_ids") or ()
    logprobs = choice.get("logprobs") or {}
    seen.logprobs += logprobs.get("token_logprobs") or ()
    seen.logprobs += [entry["logprob"] for entry in logprobs.get("content") or ()]
    if choice.get("finish_reason"):
        seen.finish_reason, seen.stop_reason = choice["finish_reason"], choice.get("stop_reason")


def from_whole(body):
    seen = Seen(error=body.get("error"))
    assert not body.get("kv_transfer_params")
    for choice in body.get("choices", ()):
        _add_choice(seen, choice)
    seen.usage = _usage(body["usage"]) if "usage" in body else None
    return seen


def from_stream(stream):
    """Also checks that it reads as one response."""
    *chunks, last = events(stream)
    seen = Seen()
    if last != "[DONE]":
        seen.error = last["error"]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) <= 1
    roles = []
    for index, chunk in enumerate(chunks):
        assert not chunk.get("kv_transfer_params")
        if not chunk["choices"]:
            assert index == len(chunks) - 1, "the usage chunk comes last, and once"
            seen.usage = _usage(chunk["usage"])
        elif "timings" in chunk and chunk.get("usage"):  # How llama.cpp ends a completion.
            seen.usage = _usage(chunk["usage"])
        for choice in chunk["choices"]:
            assert seen.finish_reason is None, "a chunk came after the finish"
            roles += [index] * ("role" in choice.get("delta", {}))
            _add_choice(seen, choice)
    if chunks and chunks[0]["object"] == "chat.completion.chunk":
        assert roles == [0]
    assert seen.error or seen.finish_reason
    return seen


def from_response(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        return from_stream(response.content)
    assert response.headers["content-type"] == "application/json"
    return from_whole(response.json())

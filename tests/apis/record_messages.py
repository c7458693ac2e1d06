"""Records how vLLM's own converter shows some chats as messages. It runs in vLLM's Python.

python tests/apis/record_messages.py > tests/apis/vllm_messages.jsonl
"""

import asyncio
import json

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)

HEAD = {"id": "chatcmpl-1", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 40, "completion_tokens": 5, "total_tokens": 45}
USAGE["prompt_tokens_details"] = {"cached_tokens": 32, "created_cache_tokens": 0}


def call(index, name, *pieces):
    first = {"index": index, "id": f"call{index}", "type": "function", "function": {"name": name}}
    rest = [{"index": index, "function": {"arguments": piece}} for piece in pieces]
    return [{"tool_calls": [part]} for part in (first, *rest)]


TEXT = [{"content": "It "}, {"content": "rains."}]
THOUGHT = [{"reasoning": "Let me "}, {"reasoning": "see."}]
CALLS = [*call(0, "look", '{"at": ', '"é"}'), *call(1, "wait", "{}")]
ANSWERS = {
    "text": (TEXT, {"finish_reason": "stop"}),
    "its limit": (TEXT, {"finish_reason": "length"}),
    "a stop sequence": (TEXT, {"finish_reason": "stop", "stop_reason": "END"}),
    "a stop token": (TEXT, {"finish_reason": "stop", "stop_reason": 7}),
    "thought and text": (THOUGHT + TEXT, {"finish_reason": "stop"}),
    "only thought": (THOUGHT, {"finish_reason": "length"}),
    "two calls": (CALLS, {"finish_reason": "tool_calls"}),
    "all three": (THOUGHT + TEXT + CALLS, {"finish_reason": "tool_calls"}),
}


def in_one_piece(deltas):
    message = {"role": "assistant"}
    for kind in ("reasoning", "content"):
        message[kind] = "".join(delta.get(kind, "") for delta in deltas) or None
    for part in [part for delta in deltas for part in delta.get("tool_calls", ())]:
        if "id" in part:
            function = part["function"] | {"arguments": ""}
            message.setdefault("tool_calls", []).append({"id": part["id"], "function": function})
        else:
            function["arguments"] += part["function"]["arguments"]
    return message


async def record(name, deltas, ending):
    opening = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
    chunks = [opening | {"usage": USAGE | {"completion_tokens": 0, "total_tokens": 40}}]
    chunks += [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, **ending}]}, {"choices": [], "usage": USAGE}]
    chunks = [HEAD | chunk for chunk in chunks]
    choice = {"index": 0, "message": in_one_piece(deltas), **ending}
    chat = HEAD | {"choices": [choice], "usage": USAGE}

    async def stream():
        for chunk in chunks:
            yield ChatCompletionStreamResponse(**chunk)

    serving = object.__new__(AnthropicServingMessages)
    events = "".join([event async for event in serving.message_stream_converter(stream())])
    whole = serving.messages_full_converter(ChatCompletionResponse(**chat))
    theirs = {"events": events, "message": whole.model_dump(exclude_none=True)}
    print(json.dumps({"name": name, "chunks": chunks, "chat": chat} | theirs))


if __name__ == "__main__":
    for name, answer in ANSWERS.items():
        asyncio.run(record(name, *answer))

"""Records the items and events that vLLM's own route makes of some deltas. It runs in its Python.

python tests/apis/record_responses.py > tests/apis/vllm_responses.jsonl
"""

import asyncio
import json
from types import SimpleNamespace

from record_messages import CALLS, TEXT, THOUGHT, call, in_one_piece
from vllm.entrypoints.generate.base.protocol import DeltaMessage, FunctionCall
from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.openai.responses.utils import build_response_output_items

MEMBERS = [{"type": "function", "name": "look"}, {"type": "custom", "name": "patch"}]
TOOLS = [
    *MEMBERS,
    {"type": "namespace", "name": "eye", "description": "Sees.", "tools": MEMBERS},
    {"type": "tool_search", "execution": "client"},
]
PATCH = '{"in', 'put": "', "a\\", "nb\\u00", "e9\\ud83d", '\\ude00\\"', '"}'
ANSWERS = {
    "text": (TEXT, "stop"),
    "its limit": (TEXT, "length"),
    "nothing": ([], "stop"),
    "thought and text": (THOUGHT + TEXT, "stop"),
    "only thought": (THOUGHT, "length"),
    "all three": (THOUGHT + TEXT + CALLS, "stop"),
    "text between calls": (call(0, "look", "{}") + TEXT + call(1, "look", "{}"), "stop"),
    "half a call": (TEXT + call(0, "look", '{"at'), "length"),
    "a namespace": (call(0, "eye__look", "{}") + call(1, "eye__patch", *PATCH), "stop"),
    "a custom tool": (call(0, "patch", *PATCH), "stop"),
    "a custom tool with other arguments": (call(0, "patch", '{"a":', " 1}"), "stop"),
    "a search": (call(0, "tool_search", '{"query": ', '"é"}'), "stop"),
}


async def streamed(request, deltas, finish):
    context = SimpleContext(response_parser=SimpleNamespace())
    context.record_first_content_token = lambda _: None

    async def steps():
        for delta, reason in [*((delta, None) for delta in deltas), ({}, finish)]:
            output = SimpleNamespace(finish_reason=reason, text="", token_ids=[])
            context.last_output = SimpleNamespace(
                outputs=[output], prompt_token_ids=[], metrics=None
            )
            context.response_parser.parse_delta = lambda delta=delta, **_: DeltaMessage(**delta)
            yield context

    events = object.__new__(OpenAIServingResponses)._process_simple_streaming_events(
        request, None, steps(), context, "m", None, None, 1, lambda event: event
    )
    return [event.model_dump(exclude_none=True) async for event in events]


async def record(name, deltas, finish):
    request, said = ResponsesRequest(input="Hi", tools=TOOLS), in_one_piece(deltas)
    calls = [FunctionCall(id=each["id"], **each["function"]) for each in said.get("tool_calls", ())]
    items = build_response_output_items(
        said["reasoning"], said["content"], calls, tools=request.tools, finish_reason=finish
    )
    given = {"name": name, "tools": TOOLS, "deltas": deltas, "message": said, "finish": finish}
    theirs = {"events": await streamed(request, deltas, finish)}
    print(json.dumps(given | theirs | {"items": [i.model_dump(exclude_none=True) for i in items]}))


if __name__ == "__main__":
    for name, answer in ANSWERS.items():
        asyncio.run(record(name, *answer))

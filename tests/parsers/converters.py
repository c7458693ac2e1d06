"""What vLLM would give its template and its engine for a response, and for a chat.

It runs in vLLM's Python. Each line in has the two bodies, and each line out the two results.
"""

import json
import logging
import sys
from inspect import signature
from types import SimpleNamespace

from vllm import __version__
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_input_messages, construct_tool_dicts
from vllm.renderers.chat_utils.chat_message import _postprocess_messages, parse_chat_message_content

MODEL = SimpleNamespace(enable_prompt_embeds=False, max_model_len=100)


class Media:
    """Stands for both the tracker and its parser, which would fetch an image."""

    model_config = MODEL

    def __init__(self):
        self.images = []

    def create_parser(self, **_):
        return self

    def parse_image(self, url, uuid):
        self.images.append([url, uuid])


def prepared(request, messages, tools):
    media = Media()
    turns = [t for m in messages for t in parse_chat_message_content(m, media, "openai", False)]
    _postprocess_messages(turns)
    needs_template = signature(request.build_chat_params).parameters
    params = request.build_chat_params(*(None, "auto") if needs_template else ())
    choice = params.tool_choice
    if not isinstance(choice, str | None):
        choice = getattr(choice, "function", choice).name
    return {
        # As text, since the order of a schema's keys is part of the prompt.
        "tools": json.dumps(tools),
        "turns": turns,
        "images": media.images,
        "settings": {k: v for k, v in params.chat_template_kwargs.items() if v is not None},
        "effort": getattr(params, "reasoning_effort", None),
        "tool_choice": tools and [choice, params.parallel_tool_calls],
        "truncation": request.build_tok_params(MODEL).truncate_prompt_tokens,
        "sampling": repr(request.to_sampling_params(50, {})).replace("args={}", "args=None"),
    }


def of_response(body):
    request = ResponsesRequest.model_validate(body)
    messages = construct_input_messages(
        request_instructions=request.instructions, request_input=request.input
    )
    tools = construct_tool_dicts(request.template_tools(), request.tool_choice)
    limit, request.max_output_tokens = request.max_output_tokens, None
    return prepared(request, messages, tools) | {"limit": limit}


def of_chat(body):
    request = ChatCompletionRequest.model_validate(body)
    tools = request.tools and [tool.model_dump() for tool in request.tools]
    return prepared(request, request.messages, tools) | {"limit": request.__dict__["max_tokens"]}


def or_refusal(convert, body):
    try:
        return convert(body)
    except Exception as error:
        return {"refused": repr(error)[:500]}


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    print("version", __version__, flush=True)
    for response, chat in map(json.loads, sys.stdin.readlines()):
        print(json.dumps([or_refusal(of_response, response), or_refusal(of_chat, chat)]))

"""Writes a /v1/responses request as the chat that vLLM's own route would make of it."""

from typing import Annotated, Any, Literal

import msgspec

from gateway.apis.body import Body
from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.items import Conversation, Item
from gateway.apis.responses.tools import Callee, Functions, Tool, with_added
from gateway.apis.translating import Untranslatable, chat_of, typed_field
from gateway.backends.legs import Json

_SAME_IN_CHAT = frozenset(
    """
    model stream temperature top_p top_k min_p seed stop stop_token_ids ignore_eos logit_bias
    presence_penalty frequency_penalty repetition_penalty thinking_token_budget include_reasoning
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output structured_outputs
    chat_template_kwargs media_io_kwargs mm_processor_kwargs cache_salt session_id vllm_xargs
    watermarking
    """.split()
)
# Only a server that keeps responses, or that shows their ids, can honour these.
_NEEDS_THE_ROUTE = (
    *("background", "previous_response_id", "conversation", "prompt"),
    *("enable_response_messages", "previous_input_messages"),
)
# What vLLM does not act on. A value of another type is left for it to refuse.
_IGNORED: dict[str, Any] = {
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), str),
    **dict.fromkeys(("max_tool_calls", "top_logprobs"), int),
    **dict.fromkeys(("client_metadata", "stream_options", "prompt_cache_options"), Json),
    "prompt_cache_retention": str,
    "service_tier": str,
    "metadata": dict[str, str],
    "context_management": list[Json],
}
TRANSLATED = _SAME_IN_CHAT.union(
    _IGNORED,
    """
    input instructions tools tool_choice parallel_tool_calls max_output_tokens min_tokens reasoning
    text truncation include store
    """.split(),
)
_LOGPROBS = "message.output_text.logprobs"


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(msgspec.Struct):
    format: _Format | None = None


def as_chat(body: Body, habits: Habits) -> tuple[Body, dict[str, Callee]]:
    """With the tool that each of the chat's functions stands for."""
    _require_known_fields(body, habits)
    given = typed_field(body, "input", str | list[Item])
    if given is None:
        raise Untranslatable("input is required")
    items = [Item(role="user", content=given)] if isinstance(given, str) else given
    try:
        turns = Conversation(typed_field(body, "instructions", str), items, habits)
        tools = typed_field(body, "tools", list[Tool]) or []
        functions = Functions(with_added(tools, turns.tools) if turns.tools else tools, habits)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Untranslatable(f"a tool or its output: {error!s:.200}") from None
    chat: Json = {"messages": turns.messages} | _limits(body, habits) | _format(body, habits)
    parallel = typed_field(body, "parallel_tool_calls", bool)
    chat |= functions.fields(body.get("tool_choice"), parallel)
    if turns.is_unfinished:
        habits.require(Feature.UNFINISHED)
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if effort := (typed_field(body, "reasoning", _Reasoning) or _Reasoning()).effort:
        habits.require(Feature.REASONING)
        chat["reasoning_effort"] = effort
    same = _SAME_IN_CHAT | {"min_tokens"} if habits.reads_min_tokens else _SAME_IN_CHAT
    return chat_of(body, same, chat), functions.callees


def _require_known_fields(body: Body, habits: Habits) -> None:
    # A field that is not listed may mean something to a newer vLLM.
    others = sorted(body.fields.keys() - TRANSLATED - {*_NEEDS_THE_ROUTE}) if habits.is_vllm else []
    unknown = next((name for name in others if body.get(name) is not None), None)
    if name := body.first_set(_NEEDS_THE_ROUTE) or unknown:
        raise Untranslatable(f"{name:.60} is not supported")
    for name in body.fields.keys() & _IGNORED:
        typed_field(body, name, _IGNORED[name])
    if typed_field(body, "store", bool) is not False and habits.stores:
        raise Untranslatable("it is to be stored")
    if _LOGPROBS in (typed_field(body, "include", list[str]) or ()):
        raise Untranslatable(f"{_LOGPROBS} is not supported")
    # A chat drops such a value, and the route itself gives it to the template.
    settings = typed_field(body, "chat_template_kwargs", Json) or {}
    if habits.is_vllm and any(value in (None, "auto") for value in settings.values()):
        raise Untranslatable("chat_template_kwargs has a null or auto")


def _limits(body: Body, habits: Habits) -> Json:
    limit = typed_field(body, "max_output_tokens", Annotated[int, msgspec.Meta(ge=1)])
    fields = {"max_tokens": limit} if limit else {}
    truncates = typed_field(body, "truncation", Literal["auto", "disabled"]) == "auto"
    return fields | ({"truncate_prompt_tokens": -1} if truncates and habits.is_vllm else {})


def _format(body: Body, habits: Habits) -> Json:
    given = (typed_field(body, "text", _Text) or _Text()).format
    if given and body.get("structured_outputs") is not None:
        raise Untranslatable("text.format cannot be used with structured_outputs")
    if given is None or given.type == "text":
        return {}
    habits.require(Feature.FORMATS)
    if given.type == "json_object":
        return {"response_format": {"type": "json_object"}}
    if given.name is None or given.schema is None:
        raise Untranslatable("text.format needs a name and a schema")
    fields = msgspec.structs.asdict(given) | {"type": None}
    named = {name: value for name, value in fields.items() if value is not None}
    return {"response_format": {"type": "json_schema", "json_schema": named}}

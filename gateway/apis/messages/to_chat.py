"""Writes a /v1/messages request as the chat that vLLM's own route would make of it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from gateway.apis.body import Body
from gateway.apis.translating import BILLING, Untranslatable, chat_of, typed_field
from gateway.backends.legs import Json

_SAME_IN_CHAT = frozenset(
    """
    model max_tokens stream temperature top_p top_k min_tokens cache_salt chat_template_kwargs
    vllm_xargs watermarking
    """.split()
)
TRANSLATED = _SAME_IN_CHAT.union(
    "messages system tools tool_choice thinking output_config stop_sequences".split()
)
# Anthropic's own, which vLLM ignores. A field that is not listed may mean something to a newer one.
_IGNORED = frozenset(
    """
    metadata context_management service_tier cache_control inference_geo speed betas
    anthropic_beta anthropic_version
    """.split()
)
# These ask for tools that only Anthropic runs. No other field is a reason to refuse a request.
_NEEDS_ANTHROPIC = frozenset(("mcp_servers", "container"))
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_LEAST_BUDGET = 1024


@dataclass(frozen=True, slots=True)
class Habits:
    """The steps that depend on a server's chat template or version. `None` means unknown."""

    # System messages in mid-conversation join the first.
    merges_system: bool | None = None
    # The `reasoning_effort` that stands for thinking that is turned off.
    disabled_effort: str | None = None
    # It takes the blocks with which Claude Code loads a tool in mid-conversation.
    loads_tools: bool = False
    # An empty list of tools gives the same prompt as none. A chat cannot have one.
    ignores_no_tools: bool = False
    # Another engine has no prompt of its own to match, and gets only what any chat may have.
    is_vllm: bool = True
    # A server with no tool parser refuses the sample that has tools.
    takes_tools: bool = True


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _NamedTool(msgspec.Struct, tag="tool_reference"):
    name: str


class _NewTool(msgspec.Struct, tag="tool_definition"):
    definition: _Tool


class _Block(msgspec.Struct):
    type: Literal[
        "text",
        "image",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "tool_addition",
        "tool_removal",
    ]
    text: str | None = None
    source: Json | None = None
    id: str | None = None
    tool_use_id: str | None = None
    name: str | None = None
    input: Json | None = None
    # A tool's result. Most of a conversation's bytes are these, and text is sent on as it came.
    content: msgspec.Raw = msgspec.Raw(b"null")
    thinking: str | None = None
    tool_name: str | None = None
    tool: _NamedTool | _NewTool | None = None


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _ResultPart(msgspec.Struct):
    """vLLM passes over the kinds that it does not know, such as a document."""

    type: str | None = None
    text: str | None = None
    source: Json | str | None = None
    name: str | None = None
    tool_name: str | None = None


_decode_result = msgspec.json.Decoder(list[_ResultPart] | None).decode


def as_chat(body: Body, habits: Habits) -> Body:
    unknown = body.fields.keys() - TRANSLATED - _IGNORED
    if unknown := unknown if habits.is_vllm else unknown & _NEEDS_ANTHROPIC:
        raise Untranslatable(f"{min(unknown):.60} is not supported")
    if not body.model or type(body.get("max_tokens")) is not int:
        raise Untranslatable("model and max_tokens are required")
    try:
        messages = typed_field(body, "messages", list[_Message])
        chat = {"messages": _conversation(body, messages, habits)} | _effort(body, habits)
        chat |= _tools(_tools_in_effect(body, messages, habits), body.get("tool_choice"))
        if not habits.takes_tools and _has_tools(chat):
            raise Untranslatable("tools are not supported")
        chat |= {"stop": stops} if (stops := typed_field(body, "stop_sequences", list[str])) else {}
        return chat_of(body, _SAME_IN_CHAT, chat)
    except msgspec.DecodeError as error:
        raise Untranslatable(f"a tool_result: {error!s:.200}") from None
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise Untranslatable(
            "thinking, tool_choice, output_config or an image is malformed"
        ) from None


def _has_tools(chat: Json) -> bool:
    return "tools" in chat or any(
        m["role"] == "tool" or "tool_calls" in m for m in chat["messages"]
    )


def _conversation(body: Body, messages: list[_Message], habits: Habits) -> list[Json]:
    system = typed_field(body, "system", str | list[_Block]) or ""
    if _tool_changes(system):
        raise Untranslatable("system adds or removes a tool")
    system = system if isinstance(system, str) else _system_text(system)
    chat: list[Json] = []
    for message in messages:
        if message.role != "system":
            _add_turn(message, chat, habits)
        elif habits.merges_system is None:
            raise Untranslatable("a system message is in mid-conversation")
        elif habits.merges_system:
            system += _system_text(message.content)
        elif text := _system_text(message.content):
            chat.append({"role": "system", "content": text})
    return [{"role": "system", "content": system}, *chat] if system else chat


def _system_text(content: str | list[_Block]) -> str:
    texts = [content] if isinstance(content, str) else [b.text for b in content if b.type == "text"]
    return "".join([text for text in texts if text and not text.startswith(BILLING)])


def _add_turn(message: _Message, chat: list[Json], habits: Habits) -> None:
    if isinstance(message.content, str):
        return chat.append({"role": message.role, "content": message.content})
    turn: Json = {"role": message.role}
    parts: list[Json] = []
    for block in message.content:
        if block.type == "tool_result" and message.role == "user":
            _add_result(block, chat, habits)  # Before the user's own text.
        elif block.type == "tool_use" and block.id:
            function = {"name": block.name or "", "arguments": json.dumps(block.input or {})}
            call = {"id": block.id, "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        elif block.type == "thinking" and block.thinking is not None:
            turn["reasoning"] = turn.get("reasoning", "") + block.thinking
        elif block.type == "text" and block.text:
            parts.append({"type": "text", "text": block.text})
        elif block.type == "image" and block.source:
            parts.append(_image(block.source))
        elif block.type.startswith("tool_") and block.type != "tool_reference":
            raise Untranslatable(f"a {block.type} has no id, or is in the wrong turn")
    if "reasoning" in turn and not habits.is_vllm:
        turn["reasoning_content"] = turn["reasoning"]
    if parts:
        turn["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    if parts or message.role != "user":
        chat.append(turn)


def _add_result(result: _Block, chat: list[Json], habits: Habits) -> None:
    content: Any = result.content
    images = []
    if memoryview(content)[0] != ord('"'):
        blocks = _decode_result(content) or []
        images = [_image(block.source or {}) for block in blocks if block.type == "image"]
        content = "\n".join([block.text or "" for block in blocks if block.type == "text"])
        if names := [b.tool_name or b.name for b in blocks if b.type == "tool_reference"]:
            if not (habits.loads_tools and all(names)):
                raise Untranslatable("a tool_reference is not supported")
            text = [{"type": "text", "text": content}] if content else []
            parts = [{"type": "tool_reference", "name": name} for name in names] + text
            # As vLLM shows them to a template that takes only text.
            as_text = "\n".join([*map(str, names), *[content] * bool(content)])
            content = parts if habits.is_vllm else as_text
    chat.append({"role": "tool", "tool_call_id": result.tool_use_id or "", "content": content})
    if images:
        chat.append({"role": "user", "content": images})


def _image(source: Any) -> Json:
    if source.get("type") == "url":
        return {"type": "image_url", "image_url": {"url": source["url"]}}
    url = f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_changes(content: str | list[_Block]) -> list[_Block]:
    blocks = () if isinstance(content, str) else content
    return [block for block in blocks if block.type in ("tool_addition", "tool_removal")]


def _tools_in_effect(body: Body, messages: list[_Message], habits: Habits) -> list[_Tool]:
    """A template sees one list of tools, so it gets the one that the conversation ends with."""
    tools: list[_Tool] | None = typed_field(body, "tools", list[_Tool])
    if changes := [c for m in messages if m.role == "system" for c in _tool_changes(m.content)]:
        if not habits.loads_tools:
            raise Untranslatable(f"a {changes[0].type} is not supported")
        tools = _changed(tools or [], changes)
    if tools == [] and not habits.ignores_no_tools:
        raise Untranslatable("an empty list of tools is not supported")
    for tool in () if habits.is_vllm else tools or ():
        tool.defer_loading = None
    return tools or []


def _changed(listed: list[_Tool], changes: list[_Block]) -> list[_Tool]:
    tools, is_kept = {tool.name: tool for tool in listed}, dict[str, bool]()
    for change in changes:
        adds = change.type == "tool_addition"
        if isinstance(change.tool, _NewTool) and adds:
            tool = tools[change.tool.definition.name] = change.tool.definition
        elif isinstance(change.tool, _NamedTool) and change.tool.name in tools:
            tool = tools[change.tool.name]
            tool.defer_loading = None if adds else tool.defer_loading
        else:
            raise Untranslatable(f"a {change.type} names no known tool")
        is_kept[tool.name] = adds
    return [tool for tool in tools.values() if is_kept.get(tool.name, True)]


def _tools(tools: list[_Tool], choice: Any) -> Json:
    if not tools:
        if choice and choice["type"] not in ("auto", "none"):
            raise Untranslatable("tool_choice needs tools")
        return {}
    fields: Json = {"tools": [{"type": "function", "function": _function(tool)} for tool in tools]}
    if choice:
        named = choice["type"] == "tool" and {
            "type": "function",
            "function": {"name": choice["name"]},
        }
        fields["tool_choice"] = named or _CHOICES[choice["type"]]
        fields["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return fields


def _function(tool: _Tool) -> Json:
    tool.input_schema.setdefault("type", "object")
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    given = function | {"strict": tool.strict, "defer_loading": tool.defer_loading}
    return {name: value for name, value in given.items() if value is not None}


def _effort(body: Body, habits: Habits) -> Json:
    fields: Json = {}
    output, thinking = body.get("output_config") or {}, body.get("thinking") or {"type": "adaptive"}
    if schema := (output.get("format") or {}).get("schema"):
        named = {"name": "json_schema", "schema": schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    if output.get("effort"):
        fields["reasoning_effort"] = output["effort"]
    if thinking["type"] == "enabled":
        if not _LEAST_BUDGET <= thinking["budget_tokens"] < body.get("max_tokens"):
            raise Untranslatable(f"budget_tokens must be from {_LEAST_BUDGET} to under max_tokens")
        fields["thinking_token_budget"] = thinking["budget_tokens"]
    elif thinking["type"] in ("disabled", "between_tools") and habits.disabled_effort is not None:
        fields |= {"reasoning_effort": habits.disabled_effort} if habits.disabled_effort else {}
    elif thinking["type"] != "adaptive":
        raise Untranslatable(f"thinking of type {thinking['type']!s:.40} is not supported")
    return fields

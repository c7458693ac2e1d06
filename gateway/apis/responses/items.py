"""A response's input items as a chat's messages."""

import json
from typing import Any

import msgspec

from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.responses.tools import SEARCH, Tool, flat_name
from gateway.apis.translating import BILLING, Untranslatable
from gateway.backends.legs import Json

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_SYSTEM_ROLES = ("system", "developer")


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    image_url: str | None = None
    detail: str | None = None
    uuid: str | None = None
    encrypted_content: str | None = None


class Item(msgspec.Struct):
    type: str = "message"
    role: str | None = None
    status: str | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    # Most of a conversation's bytes are these, and text is sent on as it came.
    output: msgspec.Raw = msgspec.Raw(b"null")
    tools: list[Tool] | None = None
    task: str | None = None


_decode_output = msgspec.json.Decoder(list[_Part]).decode


class Conversation:
    def __init__(self, instructions: str | None, items: list[Item], habits: Habits) -> None:
        self.messages: list[Json] = []
        # The tools that its items bring. And whether the model is to go on with the last item.
        self.tools: list[Tool] = []
        self.is_unfinished = False
        self._habits = habits
        # The texts of the first system message.
        self._system = [instructions] if instructions else []
        for item in items:
            self._add(item)
        if self._system:
            self.messages.insert(0, {"role": "system", "content": "\n\n".join(self._system)})
        if not self.messages:
            raise Untranslatable("input is empty")

    def _add(self, item: Item) -> None:
        kind, habits = item.type, self._habits
        if kind == "additional_tools" and item.tools is not None:
            habits.require(Feature.ADDED_TOOLS)
            self.tools += item.tools
            return
        is_said = kind in ("message", "reasoning")
        self.is_unfinished = is_said and item.status in ("in_progress", "incomplete")
        if kind in _CALLS and item.call_id:
            self._add_call(item)
        elif kind in _OUTPUTS and item.call_id:
            self._add_output(item)
        elif kind == "reasoning":
            self._add_reasoning(item)
        elif kind == "message" and item.role == "assistant" and item.content is not None:
            self._assistant("content")["content"] = self._said(item.content)
        elif kind == "message" and item.content is not None:
            self._add_message(item, item.content)
        elif kind == "agent_message" and isinstance(item.content, list):
            habits.require(Feature.AGENT_MESSAGES)
            self.messages.append({"role": "user", "content": self._content(_joined(item.content))})
        elif kind == "tool_search_output" and item.call_id and item.tools is not None:
            habits.require(Feature.LOADED_TOOLS if item.tools else Feature.TOOL_SEARCH)
            self.tools += item.tools
            names = "\n".join([tool.name for tool in item.tools])
            self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": names})
        else:
            raise Untranslatable(f"an item of type {kind:.40} is incomplete, or is not supported")

    def _assistant(self, field: str) -> Json:
        """Items that follow each other make one message, until a field of it comes again."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or (field in last and field != "tool_calls"):
            self.messages.append(last := {"role": "assistant"})
        return last

    def _add_call(self, item: Item) -> None:
        name, arguments, habits = item.name, item.arguments, self._habits
        habits.require(Feature.TOOLS)
        if item.type == "tool_search_call":
            habits.require(Feature.TOOL_SEARCH)
            name, item.namespace = SEARCH, None
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments or {}, ensure_ascii=False)
        elif item.type == "custom_tool_call":
            is_newer = item.namespace or Feature.GRAMMARS in habits.features
            habits.require(Feature.GRAMMARS if is_newer else Feature.CUSTOM_TOOLS)
            arguments = json.dumps({"input": item.input or ""}, ensure_ascii=False)
        if not (name and isinstance(arguments, str)):
            raise Untranslatable(f"a {item.type} lacks its name or its arguments")
        if item.namespace:
            habits.require(Feature.NAMESPACES)
        function = {"name": flat_name(item.namespace, name), "arguments": arguments}
        call = {"id": item.call_id, "type": "function", "function": function}
        self._assistant("tool_calls").setdefault("tool_calls", []).append(call)

    def _add_output(self, item: Item) -> None:
        content: Any = item.output
        images: list[_Part] = []
        if memoryview(content)[0] != ord('"'):
            parts = _decode_output(content)
            if not self._habits.is_vllm:  # A tool's message may have only text.
                images = [part for part in parts if part.type == "input_image"]
                parts = [part for part in parts if part.type != "input_image"]
            content = self._content(parts)
        self.messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        if images:
            self.messages.append({"role": "user", "content": self._content(images)})

    def _add_reasoning(self, item: Item) -> None:
        self._habits.require(Feature.REASONING)
        is_vllm = self._habits.is_vllm
        if isinstance(item.content, str) or (item.encrypted_content and is_vllm):
            raise Untranslatable("a reasoning item is encrypted, or has no list of parts")
        text = self._said(item.content or item.summary or "")
        if is_vllm:
            self._assistant("reasoning")["reasoning"] = text
        elif text:
            self._assistant("reasoning").update(reasoning=text, reasoning_content=text)

    def _said(self, content: str | list[_Part]) -> str:
        if isinstance(content, str):
            return content
        # vLLM drops every part but the first.
        parts = content[:1] if self._habits.is_vllm else content
        if any(part.text is None for part in parts):
            raise Untranslatable("an assistant's item has a part with no text")
        return "".join([part.text or "" for part in parts])

    def _add_message(self, item: Item, given: str | list[_Part]) -> None:
        if item.role != "user" and item.role not in _SYSTEM_ROLES:
            raise Untranslatable("a message has no known role")
        if item.role == "developer":
            self._habits.require(Feature.DEVELOPER)
        content = given if isinstance(given, str) else self._content(given)
        if self._habits.is_vllm:
            parts = given if item.role == "system" and isinstance(given, list) else ()
            is_billed = any((part.text or "").startswith(BILLING) for part in parts)
            # On its own route vLLM would show that line, and these three, to its template.
            if is_billed or (item.name, item.task, item.tools) != (None, None, None):
                raise Untranslatable("a message has more than its role and its content")
        elif item.role in _SYSTEM_ROLES:
            return self._add_system(content)
        self.messages.append({"role": item.role, "content": content})

    def _add_system(self, text: str | list[Json]) -> None:
        """Many templates know no developer, and take one system message, at the start."""
        merges = not self.messages or self._habits.merges_system
        if merges is None or not isinstance(text, str):
            raise Untranslatable("a system message is in mid-conversation, or has an image")
        if merges:
            self._system.append(text)
        else:
            self.messages.append({"role": "system", "content": text})

    def _content(self, given: list[_Part]) -> str | list[Json]:
        parts = [_part(part, self._habits.is_vllm) for part in given]
        may_join = len(parts) == 1 or not self._habits.is_vllm
        if may_join and all("text" in part for part in parts):
            return "\n".join([part["text"] for part in parts])
        return parts


def _part(part: _Part, is_vllm: bool) -> Json:
    if _is_text(part):
        return {"type": "text", "text": part.text}
    if part.type != "input_image" or not part.image_url:
        raise Untranslatable(f"a part of type {part.type:.40} is empty, or is not supported")
    url = {"url": part.image_url}
    image = {"type": "image_url", "image_url": url}
    if is_vllm:
        image["detail"] = part.detail or "auto"  # Here it reaches the template.
    elif part.detail in ("low", "high"):
        url["detail"] = part.detail
    return image if part.uuid is None else image | {"uuid": part.uuid}


def _joined(given: list[_Part]) -> list[_Part]:
    """Another agent's texts become one. Codex calls some encrypted, though they are not."""
    runs: list[list[_Part]] = []
    for part in given:
        if part.type == "encrypted_content":
            part = _Part("input_text", part.encrypted_content)
        if runs and _is_text(part) and _is_text(runs[-1][0]):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [
        run[0] if len(run) == 1 else _Part("input_text", "".join([p.text or "" for p in run]))
        for run in runs
    ]


def _is_text(part: _Part) -> bool:
    return part.type == "input_text" and part.text is not None

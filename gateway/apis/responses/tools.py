"""A response's tools as the functions that its model is shown, and the way back from a call."""

from typing import Any, Literal, NamedTuple

import msgspec

from gateway.apis.responses.habits import Feature, Habits
from gateway.apis.translating import Untranslatable
from gateway.backends.legs import Json

SEARCH = "tool_search"
_NULL = msgspec.Raw(b"null")
# The words below are part of vLLM's prompt, and so have to be its very own.
_SEARCH_ABOUT = "Search for tools that are not loaded yet and load the matching ones."
_QUERY = {"type": "string", "description": "What to search the available tools for."}
_SEARCH_PARAMETERS = {"type": "object", "properties": {"query": _QUERY}, "required": ["query"]}
_GRAMMAR = "The `input` argument must match this {} grammar:\n{}"
_INPUT_ABOUT = "The {}text payload for this tool."


class _Format(msgspec.Struct):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: msgspec.Raw = _NULL
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _Format | None = None
    execution: Literal["client", "server"] | None = None
    tools: list["Tool"] = []


class Callee(NamedTuple):
    """The tool that a function stands for."""

    kind: str
    name: str
    namespace: str | None = None


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def with_added(tools: list[Tool], added: list[Tool]) -> list[Tool]:
    """A tool that is given again takes its earlier place. A namespace gains what is new in it."""
    for listed in (tools, *(tool.tools for tool in tools)):
        if len({(tool.type, tool.name) for tool in listed}) < len(listed):
            raise Untranslatable("a tool is listed twice")
    latest: dict[tuple[str, str], Tool] = {}
    members: dict[tuple[str, str], dict[tuple[str, str], Tool]] = {}
    for tool in (*tools, *added):
        latest[key := (tool.type, tool.name)] = tool
        members.setdefault(key, {}).update({(each.type, each.name): each for each in tool.tools})
    for key, tool in latest.items():
        tool.tools = list(members[key].values())
    return list(latest.values())


class Functions:
    def __init__(self, tools: list[Tool], habits: Habits) -> None:
        # By the name that the model calls.
        self.callees: dict[str, Callee] = {}
        self._habits, self._listed = habits, list[Json]()
        for tool in tools:
            habits.require(Feature.TOOLS)
            if tool.type == "namespace" and tool.name:
                habits.require(Feature.NAMESPACES)
                for member in tool.tools:
                    self._add(member, tool.name)
            # vLLM shows neither of these to the model. Codex always lists the first.
            elif tool.type != "web_search" and (tool.type != SEARCH or tool.execution == "client"):
                self._add(tool, None)
        if tools and not self._listed and habits.is_vllm:
            raise Untranslatable("none of its tools is a function")

    def fields(self, choice: Any, parallel: bool | None) -> Json:
        if not self._listed:
            if choice not in (None, "auto", "none"):
                raise Untranslatable("tool_choice needs tools")
            return {}
        fields = {"tool_choice": self._choice(choice), "parallel_tool_calls": parallel}
        return {"tools": self._listed} | {k: v for k, v in fields.items() if v is not None}

    def _add(self, tool: Tool, namespace: str | None) -> None:
        is_search = tool.type == SEARCH and not namespace
        if not (is_search or (tool.type in ("function", "custom") and tool.name)):
            raise Untranslatable(f"a tool of type {tool.type:.40} has no name, or is not supported")
        name = SEARCH if is_search else flat_name(namespace, tool.name)
        callee = Callee(tool.type, tool.name, namespace)
        if self.callees.setdefault(name, callee) != callee:
            raise Untranslatable(f"two tools are called {name:.60}")
        if is_search:
            function = self._search(tool)
        else:
            function = self._custom(tool, namespace) if tool.type == "custom" else _function(tool)
        if not self._habits.is_vllm:
            function.pop("defer_loading", None)
        given = {key: value for key, value in function.items() if value is not None}
        self._listed.append({"type": "function", "function": {"name": name} | given})

    def _search(self, tool: Tool) -> Json:
        self._habits.require(Feature.TOOL_SEARCH)
        parameters = _parameters(tool) if msgspec.json.decode(tool.parameters) else None
        about = tool.description or _SEARCH_ABOUT
        return {"description": about, "parameters": parameters or _SEARCH_PARAMETERS}

    def _custom(self, tool: Tool, namespace: str | None) -> Json:
        """A function of one string."""
        about, is_newer = tool.description, Feature.GRAMMARS in self._habits.features
        grammar = tool.format if tool.format and tool.format.type == "grammar" else None
        needs_newer = is_newer or grammar or namespace
        self._habits.require(Feature.GRAMMARS if needs_newer else Feature.CUSTOM_TOOLS)
        if grammar:
            rule = _GRAMMAR.format(grammar.syntax, grammar.definition)
            about = f"{about}\n\n{rule}" if about else rule
        text = {
            "type": "string",
            "description": _INPUT_ABOUT.format("" if is_newer else "freeform "),
        }
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        function = {"description": about, "parameters": schema | {"additionalProperties": False}}
        return function | {"defer_loading": tool.defer_loading if is_newer else None}

    def _choice(self, choice: Any) -> Any:
        if choice in (None, "auto", "none", "required"):
            return choice
        if not isinstance(choice, dict) or choice.get("type") not in ("function", "custom"):
            raise Untranslatable("this kind of tool_choice is not supported")
        asked = choice.get("name")
        names = [name for name in self.callees if name == asked != SEARCH]
        names = names or [name for name, callee in self.callees.items() if callee.name == asked]
        if len(names) != 1 or not asked:
            raise Untranslatable("tool_choice does not name exactly one tool")
        return {"type": "function", "function": {"name": names[0]}}


def _function(tool: Tool) -> Json:
    function = {"description": tool.description, "parameters": _parameters(tool)}
    return function | {"strict": tool.strict, "defer_loading": tool.defer_loading}


def _parameters(tool: Tool) -> msgspec.Raw | None:
    if tool.parameters == _NULL:
        return None
    if memoryview(tool.parameters)[0] != ord("{"):
        raise Untranslatable("a tool's parameters are not an object")
    return tool.parameters

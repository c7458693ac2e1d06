"""What has been found out about the way in which a backend serves a response."""

from dataclasses import dataclass, field
from enum import StrEnum

from gateway.apis.translating import Untranslatable
from gateway.backends.legs import Json


class Feature(StrEnum):
    """A part of a request that becomes a chat only where that gives the route's own prompt."""

    DEVELOPER = "the role developer"
    REASONING = "reasoning"
    TOOLS = "a tool"
    NAMESPACES = "a namespace"
    ADDED_TOOLS = "additional_tools"
    CUSTOM_TOOLS = "a custom tool"
    # These came with vLLM 0.36, which also describes any custom tool in other words.
    GRAMMARS = "a custom tool with a grammar, or in a namespace"
    AGENT_MESSAGES = "an agent_message"
    TOOL_SEARCH = "tool_search"
    # vLLM tells its parser of such a tool, and not its template. A chat has one list for both.
    LOADED_TOOLS = "a tool that a search has loaded"
    UNFINISHED = "a last item that is not complete"
    FORMATS = "text.format"


@dataclass(frozen=True, slots=True)
class Habits:
    features: frozenset[Feature] = frozenset()
    # It keeps a response unless it is told not to, which it does only on its own route.
    stores: bool = False
    reads_min_tokens: bool = False
    # The sampling settings that a response shows when its request has none.
    defaults: Json = field(default_factory=dict)
    # Another engine has no prompt of its own to match, and gets only what any chat may have.
    is_vllm: bool = True
    # There, system messages in mid-conversation join the first. `None` means unknown.
    merges_system: bool | None = None

    def require(self, feature: Feature) -> None:
        if feature not in self.features:
            raise Untranslatable(f"{feature} is not supported")

"""The flags of a vLLM server that change its answers, and that no route reports."""

from dataclasses import dataclass, field
from enum import StrEnum


class Habit(StrEnum):
    """What one of vLLM's parsers does that a seam can turn into a wrong answer."""

    # On a leg that begins in mid-answer: reasoning goes on as content; or content as reasoning.
    FORGETS_REASONING = "forgets-reasoning"
    REOPENS_REASONING = "reopens-reasoning"
    # Every leg's text begins with an opening tag.
    ADDS_TAG = "adds-tag"
    # With tools, a leg that begins with a bracket loses all its text.
    SWALLOWS_LISTS = "swallows-lists"
    # It holds back what may become a tool call, even with no tools.
    HOLDS_TAGS = "holds-tags"
    # Blanks before a tool call are dropped, unless the leg has had other content.
    DROPS_BLANKS = "drops-blanks"
    # In an answer that is not streamed, reasoning that has not ended is content.
    NEEDS_END_OF_REASONING = "needs-end-of-reasoning"


@dataclass(frozen=True)
class Setup:
    # The path that it loaded. Other weights give other answers.
    weights: str = field(default="emulated", kw_only=True)
    # The model thinks before each chat answer.
    reasons: bool = False
    habit: Habit | None = None
    # As with `enable_in_reasoning`, and with --tool-strict-level.
    grammar_in_reasoning: bool = field(default=False, kw_only=True)
    strict_tools: bool = field(default=False, kw_only=True)
    # From the model's generation config. As with --override-generation-config, `caps` makes the
    # limit one that no request can raise.
    token_limit: int | None = None
    caps: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    # As with VLLM_ENABLE_RESPONSES_API_STORE=1.
    stores_responses: bool = False

"""Text of a given length in tokens, shared between requests just where the workload says."""

from functools import lru_cache
from random import Random
from typing import Any

from gateway.lab.workloads.base import Request

# With a space before it, each of these is one token in every common tokenizer.
_WORDS = """
    the and for you not are but can one all new use get has was his her our out now how who
    any day way old two see man end set run top put big own off try few too let far why
""".split()
_SHORT_REPLY = {"role": "assistant", "content": "go"}


@lru_cache(maxsize=2048)
def _text(seed: str, tokens: int) -> str:
    return " " + " ".join(Random(seed).choices(_WORDS, k=max(tokens, 1)))


class Prompts:
    def __init__(self, salt: str, overhead: int, chat: bool, turn_overhead: int = 0) -> None:
        """Another `salt` finds the cache cold.

        The server adds `overhead` tokens to a prompt, and `turn_overhead` for each later message
        of a user's, with the short reply before it.
        """
        self.answers: dict[object, str] = {}
        self._salt, self._overhead, self._chat = salt, overhead, chat
        self._turn_overhead = turn_overhead

    def fields(self, index: int, request: Request) -> dict[str, Any]:
        own = request.prompt - sum(length for _, length in request.segments)
        segments: list[tuple[object, int]] = [
            *request.segments,
            *[(f"own {index}", own)] * (own > 0),
        ]
        # The template comes before the text, so its tokens are taken from the first segment.
        segments[0] = segments[0][0], segments[0][1] - self._overhead
        if self._chat and request.session:
            return {"messages": self._conversation(segments)}
        texts = [
            self.answers[name] if name in self.answers else _text(f"{self._salt} {name}", length)
            for name, length in segments
        ]
        if not self._chat:
            return {"prompt": "".join(texts)}
        if request.answer_segment is None:
            return {"messages": [{"role": "user", "content": "".join(texts)}]}
        roles = ["system", *["user", "assistant"] * len(texts)]
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    def _conversation(self, segments: list[tuple[object, int]]) -> list[dict[str, str]]:
        """Each turn appends messages, as an agent does. Some templates need roles to alternate."""
        messages: list[dict[str, str]] = []
        for name, length in segments:
            if name in self.answers:
                messages.append({"role": "assistant", "content": self.answers[name]})
                continue
            if messages and messages[-1]["role"] == "user":
                messages.append(_SHORT_REPLY)
            tokens = length - self._turn_overhead if messages else length
            messages.append({"role": "user", "content": _text(f"{self._salt} {name}", tokens)})
        return messages

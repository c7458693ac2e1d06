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


@lru_cache(maxsize=2048)
def _text(seed: str, tokens: int) -> str:
    return " " + " ".join(Random(seed).choices(_WORDS, k=max(tokens, 1)))


class Prompts:
    def __init__(self, salt: str, overhead: int, chat: bool) -> None:
        """`overhead` is the tokens that the server adds. Another `salt` finds its cache cold."""
        self.answers: dict[object, str] = {}
        self._salt, self._overhead, self._chat = salt, overhead, chat

    def fields(self, index: int, request: Request) -> dict[str, Any]:
        own = request.prompt - sum(length for _, length in request.segments)
        segments: list[tuple[object, int]] = [
            *request.segments,
            *[(f"own {index}", own)] * (own > 0),
        ]
        # The template comes before the text, so its tokens are taken from the first segment.
        segments[0] = segments[0][0], segments[0][1] - self._overhead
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

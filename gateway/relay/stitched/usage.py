"""The whole answer's token counts, from legs that each count only their own."""

from gateway.backends.faults import token_count
from gateway.backends.legs import Json


class Usage:
    def __init__(self) -> None:
        self.prompt_tokens: int | None = None
        self.completion_tokens = 0
        # The output that the current leg was given as part of its prompt.
        self.before_leg = 0
        self._legs = 0
        self._counts_reasoning = False
        self._prompt_details: Json = {}
        self._reported: Json = {}
        self.by_choice: dict[int, int] = {}

    @property
    def cached_tokens(self) -> int | None:
        cached = self._prompt_details.get("cached_tokens")
        return cached if type(cached) is int and 0 <= cached < 2**31 else None

    def begin_leg(self, kept: int) -> None:
        self._legs += 1
        self.before_leg = self.completion_tokens = kept
        self._reported, self.by_choice = {}, {}

    def reported(self, usage: Json) -> None:
        if usage is self._reported:
            return
        prompt_tokens = token_count(usage["prompt_tokens"])
        token_count(usage["completion_tokens"])  # `count` relies on it.
        self._reported = usage
        if not self.before_leg:
            self.prompt_tokens = prompt_tokens
            details = usage.get("completion_tokens_details")
            self._counts_reasoning |= bool(details and details.get("reasoning_tokens"))
            # A later leg counts the KV that it was sent as cached.
            if self._legs == 1 and usage.get("prompt_tokens_details"):
                self._prompt_details = dict(usage["prompt_tokens_details"])

    def count(self, choice: int, seen: int, running: Json | None = None) -> bool:
        """Adds the tokens `seen` in an event. Returns False if the backend has counted others."""
        before = self.by_choice.get(choice, 0)
        total = max(running["completion_tokens"], before) if running else before + seen
        self.by_choice[choice] = total
        self.completion_tokens += total - before
        return total == before + seen

    def so_far(self, reasoning_tokens: int, with_details: bool) -> Json:
        prompt, output = self.prompt_tokens or 0, self.completion_tokens
        usage = self._reported | {"prompt_tokens": prompt, "total_tokens": prompt + output}
        usage["completion_tokens"] = output
        usage.pop("prompt_tokens_details", None)
        if with_details and self._prompt_details:
            details = self._prompt_details.items()
            usage["prompt_tokens_details"] = {k: v for k, v in details if v is not None}
        # vLLM counts no reasoning that began before its leg, and under some parsers none at all.
        if reasoning_tokens and self.before_leg and self._counts_reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        elif with_details and usage.get("completion_tokens_details") is None:
            usage.pop("completion_tokens_details", None)
        return usage

    def final(self, reasoning_tokens: int, reported_last: bool) -> Json:
        if self._legs == 1 and reported_last and self._reported:
            return {name: value for name, value in self._reported.items() if value is not None}
        return self.so_far(reasoning_tokens, with_details=True)

    def correct_whole(self, usage: Json) -> None:
        """For an answer that came in one piece."""
        self.prompt_tokens = token_count(usage.get("prompt_tokens") or 0)
        self.completion_tokens = token_count(usage.get("completion_tokens") or 0)
        if details := usage.get("prompt_tokens_details"):
            if self._legs > 1:
                details |= self._prompt_details or {"cached_tokens": 0}
            self._prompt_details = dict(details)

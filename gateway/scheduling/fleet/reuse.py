"""How much of the recent prompts was found cached, in contexts large enough to matter."""

from gateway.scheduling import thresholds as tuned


class Reuse:
    """Unlike `Sessions`, it also sees turns that are not known as such, as when each prompt
    rewrites the end of the one before.
    """

    def __init__(self) -> None:
        self._found = self._asked = 0.0

    @property
    def is_common(self) -> bool:
        return self._found > tuned.COMMON_REUSE * self._asked

    def started(self, prompt_tokens: int, found: int) -> None:
        keep = 1 - 1 / tuned.REUSE_MEMORY
        self._found = keep * self._found + found
        self._asked = keep * self._asked + prompt_tokens

"""The backend's own token ids so far, and the last point at which they may be cut."""

from array import array

# Enough ids for `_TAIL` characters of four bytes each, a byte to a token.
_IDS_TO_CHECK, _TAIL = 64, 12


class Progress:
    """vLLM leaks the whole prompt as output when it is given ids that end inside a character,
    and loses text that a parser was holding back. So only ids whose text has come out count.
    """

    def __init__(self) -> None:
        self.prompt_ids: array[int] | None = None
        self.output_ids: array[int] = array("i")
        # Ids since the last text. They are dropped at a cut.
        self.pending: list[int] = []
        self.characters = 0
        self.reasoning_tokens = 0
        # Text came with the last ids, but perhaps not all of theirs: /detokenize can tell.
        self.in_doubt = False
        self._kind = ""
        self.tail = ""
        self._last_event_ids = 0

    def ids(self) -> list[int]:
        return [*(self.prompt_ids or ()), *self.output_ids]

    def advance(self, ids: list[int], text: str, kind: str, parsed: bool) -> None:
        """Takes an event with text. `parsed` says that a parser may be holding some back."""
        if self.pending:
            self.output_ids.extend(self.pending)
            # Before the first reasoning text come the tokens that open it, which do not count.
            self.reasoning_tokens += len(self.pending) * (kind == self._kind == "reasoning")
            self.pending = []
        self.output_ids.extend(ids)
        self.characters += len(text)
        if kind == "reasoning":
            self.reasoning_tokens += len(ids)
        self.tail = (self.tail + text)[-_TAIL:] if kind == self._kind else text[-_TAIL:]
        self._kind, self._last_event_ids = kind, len(ids)
        self.in_doubt = parsed or len(ids) != 1 or text[-1] == "\ufffd"

    def ids_to_check(self) -> list[int]:
        return self.output_ids[-_IDS_TO_CHECK:].tolist()

    def confirm(self, detokenized: str) -> bool:
        """Lifts the doubt if the ids' text is just what the client has."""
        self.in_doubt = detokenized.endswith("\ufffd") or not detokenized.endswith(
            self.tail.lstrip() or self.tail
        )
        return not self.in_doubt

    def drop_last_id(self) -> bool:
        """An event with several ids can end in some that gave no text yet."""
        if self._last_event_ids < 2:
            return False
        self._last_event_ids -= 1
        self.reasoning_tokens -= self._kind == "reasoning"
        self.output_ids.pop()
        return True

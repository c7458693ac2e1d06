"""What an answer's client has, and what is held back from it. A new leg goes on from here."""

from array import array
from collections import deque
from collections.abc import Callable
from itertools import starmap

import msgspec

from gateway.apis.form import Form
from gateway.backends.legs import Json
from gateway.relay.commands import Command, Send

_TAIL = 12


class CommitPoint:
    def __init__(
        self,
        form: Form,
        emit: Callable[[Command], None],
        gather: Callable[[Json], None] | None = None,
    ) -> None:
        """`gather` takes the events of an answer that its client will get in one piece."""
        # It has a token; and nothing more will be generated.
        self.has_begun = self.is_final = False
        self._form, self._emit, self._gather = form, emit, gather

        # What the client has. Only ids whose text has come out count: vLLM leaks the whole prompt
        # as output if it is given ids that end inside a character, and loses what a parser held.
        self.ids: array[int] = array("i")
        self.characters = self.reasoning_tokens = self.ids_before_leg = self.last_event_ids = 0
        # The field of the last text, content or reasoning; and the last texts in that field. The
        # shortcut leaves them as JSON, which saves it a decoding.
        self.kind = ""
        self.texts: deque[str | bytes] = deque(maxlen=_TAIL)
        # Even with no parser, not all of the last ids' text may have come: /detokenize can tell.
        self.in_doubt = False

        # What is held: events, each with its bytes if it is unchanged; and ids with no text yet.
        self.held: list[tuple[Json, bytes]] = []
        self.held_ids: list[int] = []
        # All is held until the answer ends, so that a new leg can write its tool calls again.
        self.holds_the_rest = False

    @property
    def is_sent(self) -> bool:
        """Its client has had something, so it cannot start again."""
        return self.has_begun and not self._gather

    @property
    def tail(self) -> str:
        """The end of the text that the client has in the present field."""
        texts = [msgspec.json.decode(t) if isinstance(t, bytes) else t for t in self.texts]
        return "".join(texts)[-_TAIL:]

    def advance(self, ids: list[int], text: str, kind: str) -> None:
        """Takes the ids of an event with text, and those that were held before them."""
        if self.held_ids:
            self.ids.extend(self.held_ids)
            # Before the first reasoning text come the tokens that open it, which do not count.
            self.reasoning_tokens += len(self.held_ids) * (kind == self.kind == "reasoning")
            self.held_ids = []
        self.ids.extend(ids)
        self.characters += len(text)
        if kind == "reasoning":
            self.reasoning_tokens += len(ids)
        if kind != self.kind:
            self.texts.clear()
        self.texts.append(text[-_TAIL:])
        self.kind, self.last_event_ids = kind, len(ids)
        self.in_doubt = len(ids) != 1 or text[-1] == "\ufffd"

    def release(self) -> None:
        """The held events become the client's."""
        held, self.held = self.held, []
        if self._gather:
            for event, _ in held:
                self._gather(event)
        elif held:
            self._emit(Send(b"".join(starmap(self._form.write, held))))

    def drop_held(self) -> None:
        """For a new leg, which writes it again."""
        self.held, self.held_ids, self.holds_the_rest = [], [], False
        self.ids_before_leg = len(self.ids)

"""What an answer's client has, and what is held back from it. A new leg goes on from here."""

from array import array
from collections.abc import Callable
from copy import copy
from itertools import starmap
from typing import Self

from gateway.apis.form import Form
from gateway.backends.legs import Json
from gateway.relay.commands import Command, Send
from gateway.relay.transcript import Field, Transcript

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

        # What the client has, up to the last place where it can be cut. Only ids whose text has
        # come out count: vLLM leaks the whole prompt as output if it is given ids that end inside
        # a character, and loses what a parser held.
        self.ids: array[int] = array("i")
        self.characters = self.reasoning_tokens = self.ids_before_leg = self.last_event_ids = 0
        # The field of the last text there, content or reasoning.
        self.kind = ""
        # Even with no parser, not all of the last ids' text may have come: /detokenize can tell.
        self.in_doubt = False

        # All its text, and where the cut is in that, once the client has more. That more is what a
        # redo makes again. Some requests hide its ids, and show only how many tokens they have had.
        self.said = Transcript()
        self._cut: dict[Field, int] | None = None
        self.later_ids: array[int] = array("i")
        self.has_every_id, self.tokens = True, 0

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
        """The end of the text before the cut, in that text's field."""
        end = None if self._cut is None else self._cut.get(self.kind, 0)
        return self.said.text(self.kind, 0, end)[-_TAIL:]

    @property
    def is_past_its_cut(self) -> bool:
        return self._cut is not None

    def copy(self) -> Self:
        """One whose cut can be moved while the answer runs on."""
        other = copy(self)
        other.ids, other.later_ids = self.ids[:], self.later_ids[:]
        return other

    def last_ids(self, count: int) -> list[int]:
        """Of all that have come, cut or no cut."""
        return [*self.ids[-count:], *self.later_ids[-count:], *self.held_ids][-count:]

    def later_texts(self) -> dict[Field, str]:
        return {} if self._cut is None else self.said.since(self._cut)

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
        self.kind, self.last_event_ids = kind, len(ids)
        self.in_doubt = len(ids) != 1 or text[-1] == "\ufffd"

    def go_past_cut(self, ids: list[int], tokens: int) -> None:
        """As `advance`, for an event after which no cut can come. It comes before its text."""
        if self._cut is None:
            self._cut = self.said.ends()
        self.later_ids.extend(self.held_ids + ids)
        self.held_ids, self.tokens = [], tokens

    def move_cut_past_reasoning(self, count: int) -> None:
        """Over that many tokens with no text."""
        if count:
            self.ids += self.later_ids[:count]
            del self.later_ids[:count]
            self.kind, self.last_event_ids, self.in_doubt = "content", 1, False

    def go_back_to_start(self) -> None:
        self.ids, self.later_ids, self._cut = array("i"), self.ids + self.later_ids, {}
        self.characters = self.reasoning_tokens = 0
        self.kind = ""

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

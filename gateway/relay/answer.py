"""What the life cycle needs of an answer: its legs, and what to make of their events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from gateway.backends.connectors.base import Connector
from gateway.backends.legs import Asking, Json, Leg
from gateway.relay.commands import Command
from gateway.relay.commit_point import CommitPoint
from gateway.relay.hand_off import HandOff
from gateway.relay.resume.base import Resume
from gateway.relay.resume.redo import Redo

# Turns a plain token's event into the client's. It gives `None` for any other event.
Shortcut = Callable[[bytes], bytes | None]


class Answer(ABC):
    """It decides nothing of the request's life. What it has to say goes into `commands`."""

    commit: CommitPoint
    resume: Resume
    # For when that cannot go on, and the client has had something.
    redo: Redo | None = None
    # Nothing more need be read; and that is for a stop string which its backend does not know of.
    is_over = stopped_here = False
    # The prompt's tokens and the answer's, where a backend has counted them.
    counts: tuple[int | None, int | None] = None, None
    # The events with tokens, where an event does not say how many it has.
    token_events = 0
    # For its trace.
    id: str | None = None
    finish_reasons: Sequence[str] = ()

    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.hand_off = HandOff(self.commands.append)

    @property
    def way(self) -> Resume:
        """How it would go on if its leg ended now."""
        if self.redo and self.commit.is_sent and self.resume.why_not_now():
            return self.redo
        return self.resume

    @property
    def why_not_elsewhere(self) -> str | None:
        """Why it can neither go on nor start again."""
        why = self.commit.is_sent and self.way.why_not_now()
        return why or None

    @abstractmethod
    def restart(self) -> None:
        """Begins with a new `commit` and `resume`."""

    @abstractmethod
    def leg(self, backend: str, exporter: Connector | None) -> Leg | None:
        """The next one, unless no token is left. With `exporter`, it is an export."""

    @abstractmethod
    def take(self, chunk: Json, data: bytes) -> Asking[None] | None:
        """One event of a leg's. Later ones wait for the steps that it returns. It may raise."""

    @abstractmethod
    def take_whole(self, data: bytes) -> Asking[None] | None: ...

    @abstractmethod
    def close(self) -> bytes | None:
        """Sends a stream's last events, or returns the whole body."""

    def shortcut(self) -> Shortcut | None:
        return None

    def survives_failure(self) -> bool:
        """Whether it is whole although its leg broke off, with at most its usage missing."""
        return False

"""What the life cycle needs of an answer: its legs' bodies, and what to make of their events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from random import getrandbits
from typing import Any, TypeVar

from gateway.backends.connectors.base import Connector, Lease
from gateway.errors import Refusal
from gateway.relay.commands import Ask, Command, OpenLeg
from gateway.relay.faults import Fault

Json = dict[str, Any]
Result = TypeVar("Result")
# Yields a question and is sent its answer; or yields `None`, to wait for the leg's next event.
Check = Generator[Ask | None, Any, Result]


class LegFailed(Exception):
    def __init__(self, cause: Fault | Refusal) -> None:
        self.cause = cause


class Answer(ABC):
    """It decides nothing of the request's life. What it has to say goes into `commands`."""

    # It has a token; and its client has had something, so that it cannot start again.
    started = sent = False
    # Nothing more will be generated; and nothing more need be read.
    finished = over = False
    # It is over because we found a stop string, which its backend does not know of.
    stopped_here = False
    # The open leg was an export, and has given all that it will.
    exported = False
    # KV that waits for the next leg, until that leg has read it.
    lease: Lease | None = None
    # The prompt's tokens and the answer's, where a backend has counted them.
    counts: tuple[int | None, int | None] = None, None
    why_uncut: str | None = None
    # For its trace.
    id: str | None = None
    finish_reasons: Sequence[str] = ()
    # It is a background response that its backend has begun, and not yet ended.
    runs_on = False
    # Its backend has stored it as completed, though it had cut it short.
    was_aborted = False
    # The events with tokens, where an event does not say how many it has.
    token_events = 0

    def __init__(self) -> None:
        self.commands: list[Command] = []

    @property
    def kept_tokens(self) -> int:
        """Those from which the next leg would go on."""
        return 0

    @abstractmethod
    def leg(self, backend: str, exporter: Connector | None) -> OpenLeg:
        """The next leg. With `exporter`, it asks for one token and a lease."""

    @abstractmethod
    def take(self, chunk: Json, data: bytes) -> Check[None] | None:
        """One event of a leg's. Later ones wait for the check that it returns. May raise."""

    @abstractmethod
    def take_whole(self, data: bytes) -> Check[None] | None: ...

    @abstractmethod
    def close(self) -> bytes | None:
        """Sends a stream's last events, or returns the whole body."""

    @abstractmethod
    def restart(self) -> None: ...

    def shortcut(self) -> Callable[[bytes], bytes | None] | None:
        """Turns a plain token's event into the client's. It gives `None` for any other event."""
        return None

    def survives_failure(self) -> bool:
        """Whether it is whole although its leg broke off, with at most its usage missing."""
        return False

    def why_not_resumable(self) -> str | None:
        return self.why_uncut

    def check_cut(self, backend: str) -> Check[str | None]:
        """Ends at a point where the running leg can be cut, or with the reason why it cannot."""
        yield from ()
        return self.why_uncut

    def prepare(self, backend: str) -> Check[Fault | None]:
        """Whatever has to be asked of a backend before a leg can be opened there."""
        yield from ()
        return None


def leg_headers(lease: Lease | None = None) -> dict[str, str]:
    """vLLM keys a request by this id, so each leg has its own, unless its lease names one."""
    return {"x-request-id": (lease and lease.leg_id) or f"{getrandbits(128):032x}"}

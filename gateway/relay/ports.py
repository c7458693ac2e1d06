"""What a journey asks of the world. No call may come back into the journey before it returns."""

from typing import Protocol

from gateway.backends.nixl import Lease
from gateway.errors import Refusal
from gateway.relay.faults import Fault
from gateway.relay.legs import Leg


class Ports(Protocol):
    # To the backends

    def open_leg(self, leg: Leg) -> None: ...

    def close_leg(self, ended: bool) -> None:
        """After this, no event of that leg arrives. `ended` says that it ran to its end."""

    def free_lease(self, lease: Lease) -> None: ...

    def detokenize(self, backend: str, ids: list[int]) -> None:
        """Answered by `Journey.detokenized`."""

    # To the client

    def send(self, events: bytes) -> None: ...

    def end(self, body: bytes | None, refusal: Refusal | None) -> None:
        """The last call: with a whole body, with a refusal, or with neither after a stream."""

    # To the scheduler

    def prompt_counted(self, tokens: int, cached: int | None) -> None: ...

    def tokens_came(self, count: int) -> None: ...

    def tokens_dropped(self, kept: int) -> None: ...

    def exported(self, leased: bool) -> None:
        """Answered by `Journey.land`."""

    def was_cut(self, kept: int) -> None: ...

    def move_declined(self) -> None: ...

    def retry(self, kept: int, fault: Fault) -> None:
        """Answered by `Journey.start`, or by `Journey.give_up`."""

"""What a life cycle asks of its driver, as plain data. They are carried out in order.

A `Leg` is a command too. A request has at most one open leg that is read as it comes, and one whose
reply is awaited. A new one of those, or the other's closing, drops that one.
"""

from msgspec import Struct

from gateway.backends.connectors.base import Lease
from gateway.backends.faults import Fault
from gateway.backends.legs import Leg
from gateway.errors import Refusal


class CloseLeg(Struct):
    ran_to_its_end: bool


class FreeLease(Struct):
    lease: Lease


class Retry(Struct):
    """Answered by `Started`, or by `GaveUp`. With no cause, its backend is being drained."""

    cause: Fault | Refusal | None
    kept_tokens: int


class Send(Struct):
    events: bytes


class End(Struct):
    """The last command: with a whole body, with a refusal, or with neither after a stream."""

    body: bytes | None = None
    refusal: Refusal | None = None


class News(Struct):
    """The rest are only for a request that is scheduled."""


class CountPrompt(News):
    tokens: int | None
    cached: int | None = None


class CountTokens(News):
    count: int


class Repeated(News):
    """A redo has given an event that the client has already."""

    is_forced: bool


class Rewind(News):
    kept_tokens: int


class CheckWeights(News):
    """Answered by `WeightsChecked`."""

    backend: str


class NoteLease(News):
    lease: Lease


class ChooseDecoder(News):
    """Answered by `Landed`."""

    has_lease: bool


class EndMove(News):
    """The leg was cut after that many tokens; or, with `None`, the move is declined."""

    kept_tokens: int | None


class EndSlice(News):
    """Answered by `Started` or `SliceOrdered`. `cached` is what its backend already had."""

    cached: int | None
    declined: bool = False


class EndPull(News):
    """Answered, however it went, by the `Started` or `SliceOrdered` that it came before."""

    outcome: str


class Remember(News):
    """The open leg's backend keeps a response under this id."""

    response_id: str


Command = Leg | CloseLeg | FreeLease | Retry | Send | End | News

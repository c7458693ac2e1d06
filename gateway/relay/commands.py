"""What a life cycle asks of its driver, as plain data. They are carried out in order.

A `Leg` is a command too. A request has at most one open leg that is read as it comes, and one whose
reply is awaited. A new one of those, or the other's closing, drops that one.
"""

from dataclasses import dataclass

from gateway.backends.connectors.base import Lease
from gateway.backends.faults import Fault
from gateway.backends.legs import Leg
from gateway.errors import Refusal


@dataclass(slots=True)
class CloseLeg:
    ran_to_its_end: bool


@dataclass(slots=True)
class FreeLease:
    lease: Lease


@dataclass(slots=True)
class Retry:
    """Answered by `Started`, or by `GaveUp`."""

    cause: Fault | Refusal
    kept_tokens: int


@dataclass(slots=True)
class Send:
    events: bytes


@dataclass(slots=True)
class End:
    """The last command: with a whole body, with a refusal, or with neither after a stream."""

    body: bytes | None = None
    refusal: Refusal | None = None


# The rest are only for a request that is scheduled.


@dataclass(slots=True)
class CountPrompt:
    tokens: int | None
    cached: int | None = None


@dataclass(slots=True)
class CountTokens:
    count: int


@dataclass(slots=True)
class Rewind:
    kept_tokens: int


@dataclass(slots=True)
class CheckWeights:
    """Answered by `WeightsChecked`."""

    backend: str


@dataclass(slots=True)
class NoteLease:
    lease: Lease


@dataclass(slots=True)
class ChooseDecoder:
    """Answered by `Landed`."""

    has_lease: bool


@dataclass(slots=True)
class EndMove:
    """The leg was cut after that many tokens; or, with `None`, the move is declined."""

    kept_tokens: int | None


@dataclass(slots=True)
class EndSlice:
    """Answered by `Started` or `SliceOrdered`. `cached` is what its backend already had."""

    cached: int | None
    declined: bool = False


@dataclass(slots=True)
class EndPull:
    """Answered, however it went, by the `Started` or `SliceOrdered` that it came before."""

    outcome: str


@dataclass(slots=True)
class Remember:
    """The open leg's backend keeps a response under this id."""

    response_id: str


News = (CountPrompt | CountTokens | Rewind | CheckWeights | NoteLease | ChooseDecoder) | (
    EndMove | EndSlice | EndPull | Remember
)
Command = Leg | CloseLeg | FreeLease | Retry | Send | End | News

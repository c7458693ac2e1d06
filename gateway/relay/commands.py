"""What a life cycle asks of its driver, as plain data. They are carried out in order."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from gateway.backends.connectors.base import Lease
from gateway.errors import Refusal
from gateway.relay.faults import Fault


@dataclass(slots=True)
class OpenLeg:
    backend: str
    path: str
    body: bytes
    streamed: bool
    headers: Mapping[str, str]
    exports: bool = False
    # A leg that claims a lease must never be sent twice.
    claims_lease: bool = False
    method: str = "POST"


@dataclass(slots=True)
class CloseLeg:
    ran_to_its_end: bool


@dataclass(slots=True)
class FreeLease:
    lease: Lease


@dataclass(slots=True)
class Ask:
    """Answered by `ANSWERED`. A new question, or a leg's closing, drops the one before."""

    backend: str
    question: Callable[[httpx.AsyncClient], Awaitable[Any]]
    # The running leg's events wait for the answer.
    holds_leg: bool = False


@dataclass(slots=True)
class Retry:
    """Answered by `STARTED`, or by `GAVE_UP`."""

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


# The rest tell the scheduler.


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
class ChooseDecoder:
    """Answered by `LANDED`."""

    lease: Lease | None


@dataclass(slots=True)
class EndMove:
    """The leg was cut after that many tokens; or, with `None`, the move is declined."""

    kept_tokens: int | None


@dataclass(slots=True)
class EndSlice:
    """Answered by `STARTED` or `SLICE_ORDERED`. `cached` is what its backend already had."""

    cached: int | None
    declined: bool = False


@dataclass(slots=True)
class EndPull:
    """Answered, however it went, by the `STARTED` or `SLICE_ORDERED` that it came before."""

    outcome: str


@dataclass(slots=True)
class Remember:
    """The open leg's backend keeps a response under this id."""

    response_id: str


News = CountPrompt | CountTokens | Rewind | ChooseDecoder | EndMove | EndSlice | EndPull | Remember
Command = OpenLeg | CloseLeg | FreeLease | Ask | Retry | Send | End | News

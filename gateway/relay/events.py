"""What can happen to a request."""

from dataclasses import dataclass

from gateway.backends.faults import Fault
from gateway.backends.legs import Json, Reply
from gateway.errors import Refusal
from gateway.relay.commands import EndPull, EndSlice

# From the scheduler


@dataclass(slots=True)
class Started:
    backend: str
    hand_off: bool = False


@dataclass(slots=True)
class SliceOrdered:
    backend: str
    # The prompt is prefilled up to this token.
    end: int


@dataclass(slots=True)
class PullOrdered:
    backend: str
    source: str
    # Of the prompt, since the scheduler's count of its tokens may be an estimate.
    share: float
    block_size: int
    # How long the export may take, and the import.
    seconds: tuple[float, float]


@dataclass(slots=True)
class Landed:
    backend: str


@dataclass(slots=True)
class MoveOrdered:
    target: str
    with_kv: bool


# From a backend


@dataclass(slots=True)
class ChunkCame:
    chunk: Json
    data: bytes


@dataclass(slots=True)
class WholeCame:
    data: bytes


class LegEnded:
    pass


@dataclass(slots=True)
class LegFailed(Exception):
    """An answer raises this when it finds that its leg has gone wrong."""

    cause: Fault | Refusal


@dataclass(slots=True)
class Replied:
    reply: Reply


@dataclass(slots=True)
class WeightsChecked:
    are_the_same: bool


# From the client, or the gateway


@dataclass(slots=True)
class HungUp:
    # An export that is under way is let to end, so that its lease can be freed.
    linger: bool = False


@dataclass(slots=True)
class GaveUp:
    refusal: Refusal


# From the life cycle itself, as the outcome of one of those


@dataclass(slots=True)
class CacheFilled:
    news: EndSlice | EndPull


class ReadyToExport:
    pass


class ReadyToRun:
    pass


class Exported:
    pass


class Doubted:
    pass


@dataclass(slots=True)
class Interrupted:
    cause: Fault | Refusal


class Finished:
    pass


Event = (
    (Started | SliceOrdered | PullOrdered | Landed | MoveOrdered)
    | (ChunkCame | WholeCame | LegEnded | LegFailed | Replied | WeightsChecked | HungUp | GaveUp)
    | (CacheFilled | ReadyToExport | ReadyToRun | Exported | Doubted | Interrupted | Finished)
)

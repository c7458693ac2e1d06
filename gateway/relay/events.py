"""What can happen to a request."""

from msgspec import Struct

from gateway.backends.faults import Fault
from gateway.backends.legs import Json, Reply
from gateway.errors import Refusal
from gateway.relay.commands import EndPull, EndSlice


class Event(Struct):
    pass


# From the scheduler


class Started(Event):
    backend: str
    hand_off: bool = False
    keeps_first_token: bool = True


class SliceOrdered(Event):
    backend: str
    # The prompt is prefilled up to this token.
    end: int


class PullOrdered(Event):
    backend: str
    source: str
    # Of the prompt, since the scheduler's count of its tokens may be an estimate.
    share: float
    block_size: int
    # How long the export may take, and the import.
    seconds: tuple[float, float]


class Landed(Event):
    backend: str


class MoveOrdered(Event):
    # With none, it is to wait in the queue again.
    target: str
    with_kv: bool


# From a backend


class ChunkCame(Event):
    chunk: Json
    data: bytes


class WholeCame(Event):
    data: bytes


class LegEnded(Event):
    """Its backend has sent all that it will."""


class LegFailed(Event):
    cause: Fault | Refusal


class Replied(Event):
    reply: Reply


class WeightsChecked(Event):
    are_the_same: bool


# From the client, or the gateway


class HungUp(Event):
    # An export that is under way is let to end, so that its lease can be freed.
    linger: bool = False


class Evicted(Event):
    """A drain's wait is running out, and the answer could not be moved at a cut."""


class GaveUp(Event):
    refusal: Refusal


# From the life cycle itself, as the outcome of one of those


class CacheFilled(Event):
    news: EndSlice | EndPull


class ReadyToExport(Event):
    """The next leg is to stop after one token, and earn a lease."""


class ReadyToRun(Event):
    """The next leg is to run to the answer's end."""


class Exported(Event):
    """An export has ended, and its answer has not."""


class Paused(Event):
    """It has been cut to make room for others."""


class Doubted(Event):
    """A question is out, and the running leg's events must wait for its reply."""


class Interrupted(Event):
    cause: Fault | Refusal | None


class Finished(Event):
    """Its answer is whole, or its client has left."""

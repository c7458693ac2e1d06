"""What the scheduler tells its driver to do. Each decision is already booked in the ledger."""

from dataclasses import dataclass

from gateway.errors import Refusal
from gateway.scheduling.job import Job


@dataclass(slots=True)
class Start:
    """Send the prefill. With `hand_off`, stop at the first token and ask for a decoder."""

    job: Job
    backend: str
    reason: str
    hand_off: bool
    placement_reason: str
    predicted_seconds: float
    # Prefill only up to this token of the prompt, and then call `sliced`.
    slice_end: int | None = None
    # First fetch about this many of the prompt's leading tokens from that backend's cache.
    pull_from: str = ""
    pull_tokens: int = 0
    # If not, its decoder makes that token again, and the transfer counts toward TTFT.
    keeps_first_token: bool = True
    # Later prefills will be held back for its pace.
    guarded: bool = False


@dataclass(slots=True)
class Move:
    """Move a running stream at its next safe cut."""

    job: Job
    target: str
    with_kv: bool
    reason: str
    predicted_pause: float = 0.0


@dataclass(slots=True)
class Pause:
    """Cut a running answer at its next safe cut, and call `paused`. It is started again later."""

    job: Job


@dataclass(slots=True)
class Refuse:
    job: Job
    refusal: Refusal


@dataclass(slots=True)
class Landing:
    """Where a job goes after an export. Its own backend means that it decodes in place."""

    backend: str
    reason: str
    predicted_pause: float = 0.0


Decision = Start | Move | Pause | Refuse

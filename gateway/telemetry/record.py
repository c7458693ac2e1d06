"""The lines of the request log, version 1: a request that has ended, or an admin's action."""

from collections.abc import Sequence
from math import isinf

import msgspec


class FleetRecord(msgspec.Struct, kw_only=True):
    """What a replay needs of a fleet, and cannot learn from its requests' times."""

    # Those in service, and the requests on them from any replica or from anyone else.
    backends: int
    requests: int
    # The median backend's.
    chunk_size: int
    kv_tokens: int | None
    max_sequences: int
    transfers: bool


class RequestRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    # Unix time of its arrival.
    timestamp: float
    request_id: str
    route: str
    tenant: str
    model: str
    slo_class: str
    ttft_slo_ms: float | None = None
    tpot_slo_ms: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    stall_ms: float = 0.0
    queue_ms: float = 0.0
    duration_ms: float
    # The backend of each leg, in order.
    legs: list[str] = []
    status: int
    # met, missed, failed, or left (it does not count: it was invalid, over its tenant's limit or
    # not scheduled, or the client hung up)
    outcome: str
    stall_limit_met: bool = True
    # The code of the error that its client got.
    error_code: str | None = None
    # Its key's name, or a fingerprint of a key that has none.
    key: str | None = None
    # The client's own word for its user.
    user: str | None = None
    trace_id: str | None = None
    session: str | None = None
    # What it adds to its session.
    added_tokens: int = 0
    # Of `input_tokens`: the backend's count if it is reported, and otherwise our prediction.
    cached_tokens: int = 0
    cached_is_reported: bool = False
    # Why its context was not cached: new, evicted, elsewhere or backend_gone.
    cold: str | None = None
    # If it missed or failed: the main cause, the backend that was slow or failed, and, if it was
    # queued, where its time went.
    cause: str | None = None
    cause_backend: str | None = None
    spent_ms: dict[str, float] | None = None
    # What an idle backend would have taken, where even that misses the SLO.
    idle_ttft_ms: float | None = None
    idle_tpot_ms: float | None = None
    # The client's own word for the model, where that is not `model`.
    requested_model: str | None = None
    policy: str | None = None
    # What kind of request it was, if it was queued. A resumable answer outlives its backend, and
    # one that can move does so at a cut.
    streamed: bool | None = None
    guarded: bool | None = None
    resumable: bool | None = None
    can_move: bool | None = None
    # Its backend gave it all at once, so its first token's time is only a prediction.
    in_one_piece: bool | None = None
    predicted_ttft_ms: float | None = None
    can_hand_off: bool | None = None
    has_tools: bool | None = None
    # Its fleet as it ended, in one line every few seconds.
    fleet: FleetRecord | None = None
    # Some points of its prompt: an id for all the text up to there, and the tokens of that text.
    prefix: Sequence[tuple[int, int]] = ()


class AdminRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    timestamp: float
    # add, drain, drain_new_sessions, undrain, remove or reload
    action: str
    backend: str | None = None
    client: str | None = None


def milliseconds(seconds: float | None) -> float | None:
    # Rounding to a whole number is several times quicker than rounding to places.
    return None if seconds is None or isinf(seconds) else round(seconds * 100_000) / 100

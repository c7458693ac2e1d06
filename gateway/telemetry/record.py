"""The lines of the request log, version 1: a request that has ended, or an admin's action."""

from math import isinf

import msgspec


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


class AdminRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    timestamp: float
    # add, drain, undrain, remove or reload
    action: str
    backend: str | None = None
    client: str | None = None


def milliseconds(seconds: float | None) -> float | None:
    # Rounding to a whole number is several times quicker than rounding to places.
    return None if seconds is None or isinf(seconds) else round(seconds * 100_000) / 100

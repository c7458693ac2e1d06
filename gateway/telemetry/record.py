"""What is known of a request once it has ended. It is also one line of the request log."""

import msgspec


class RequestRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    # Unix time of its arrival.
    timestamp: float
    request_id: str
    route: str
    model: str
    slo_class: str
    ttft_slo_ms: float | None
    tpot_slo_ms: float | None
    input_tokens: int
    output_tokens: int
    ttft_ms: float | None
    tpot_ms: float | None
    stall_ms: float
    queue_ms: float
    # The backend of each leg, in order.
    legs: list[str]
    status: int
    # met, missed, failed, or left (the client hung up, or the request was invalid)
    outcome: str
    stall_limit_met: bool = True


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None or abs(seconds) == float("inf") else round(seconds * 1000, 2)

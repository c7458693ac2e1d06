"""A replica's record of its live requests' slack, version 1."""

import msgspec

EXPIRY = 5.0


class RequestSlack(msgspec.Struct):
    request_id: str
    slo_class: str
    stage: str
    backend: str
    tokens: int
    # `None` where there is no such SLO, and for TPOT before the first token.
    ttft_slack_ms: float | None
    tpot_slack_ms: float | None


class Snapshot(msgspec.Struct, kw_only=True):
    version: int = 1
    replica: str
    timestamp: float
    requests: list[RequestSlack]


def slack_key(replica: str) -> str:
    return f"slack:{replica}"

"""One request as the dashboard remembers it: packed small, beside the words that find it."""

from enum import StrEnum
from sys import getsizeof
from time import monotonic
from typing import Any

import msgspec

from gateway.dashboard.names import names_of
from gateway.telemetry.record import RequestRecord, milliseconds
from gateway.telemetry.spans import Phase

_REFUSED_WITH_503 = ("no_backend", "shutting_down", "request_quarantined")
# An entry's own object and numbers, and the heads of its strings.
_OVERHEAD_BYTES = 400
_FIELDS = RequestRecord.__struct_fields__

_encoder, _buffer = msgspec.msgpack.Encoder(), bytearray()


class Result(StrEnum):
    """The log's outcome, with refusals apart: a flood of them must not hide anything else."""

    RUNNING = "running"
    MET = "met"
    MISSED = "missed"
    FAILED = "failed"
    REFUSED = "refused"
    LEFT = "left"


class Entry(msgspec.Struct, gc=False, order=True):
    arrived: float
    number: int
    ended: float
    result: Result
    cause: str | None
    tenant: str
    session: str | None
    # In lower case, and one to a line.
    names: str
    ids: str
    packed: bytes

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + getsizeof(self.names) + len(self.ids) + len(self.packed)

    def row(self) -> dict[str, Any]:
        values, phases, now, message = msgspec.msgpack.decode(self.packed)
        row: dict[str, Any] = dict(zip(_FIELDS, values, strict=True))
        row["phases"] = _timeline([Phase(**phase) for phase in phases], row["duration_ms"], now)
        return row | {"number": self.number, "result": self.result, "message": message}


def result_of(record: RequestRecord) -> Result:
    if record.status == 429 or (record.error_code in _REFUSED_WITH_503 and not record.legs):
        return Result.REFUSED
    return Result.FAILED if record.status >= 500 else Result(record.outcome)


def pack(number: int, record: RequestRecord, phases: list[Phase], error_message: str = "") -> Entry:
    # Any other error may be in a backend's words, which can quote the prompt.
    is_ours = record.status in (408, 429, 500, 502, 503, 504)
    message = error_message if is_ours else ""
    values = msgspec.structs.astuple(msgspec.structs.replace(record, prefix=()))
    # `encode` would leave up to half as much again allocated behind the bytes.
    _encoder.encode_into((values, phases, monotonic(), message), _buffer)
    ids = "", record.request_id, record.session or "", record.trace_id or "", ""
    return Entry(
        record.timestamp,
        number,
        record.timestamp + record.duration_ms / 1000,
        result_of(record),
        record.cause or record.error_code,
        record.tenant,
        record.session,
        names_of(record, phases),
        "\n".join(ids).casefold(),
        bytes(_buffer),
    )


def _timeline(phases: list[Phase], duration_ms: float, now: float) -> list[dict[str, Any]]:
    """End to end, from its arrival until `now`."""
    if not phases:
        return []
    # The tokens of an answer in one piece come when it is over, and so begin no phase.
    if len(phases) > 1 and phases[-1].name == "decode" and "with_decode" in phases[-2].attributes:
        phases[-2].attributes |= phases.pop().attributes
    arrived = min(now - duration_ms / 1000, phases[0].began)
    phases.insert(0, Phase("upload", arrived, arrived, {}))
    ends = [phase.began for phase in phases[1:]] + [now]
    return [
        {"name": phase.name, "ms": milliseconds(end - phase.began), **phase.attributes}
        for phase, end in zip(phases, ends, strict=True)
    ]

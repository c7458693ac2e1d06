"""The lines of a request log as a report reads them, from any release."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from gateway.lab.workloads.request_logs import Prefix
from gateway.lab.workloads.traces import MAX_TOKENS

LONGEST_MS = 1e9
_Ms = Annotated[float, Meta(ge=0, le=LONGEST_MS)]
_Tokens = Annotated[int, Meta(ge=0, le=1000 * MAX_TOKENS)]
_Size = Annotated[int, Meta(ge=1, le=10**12)]
_START = '{"version":'

ADMIN, NEWER, CUT, FOREIGN = "admin", "newer_version", "cut_short", "not_a_request"


class Line(msgspec.Struct, kw_only=True, gc=False):
    """What has no default has been in every release."""

    version: Annotated[int, Meta(ge=1, le=1)]
    timestamp: Annotated[float, Meta(ge=0, le=1e10)]
    request_id: str
    tenant: str
    model: str
    slo_class: str
    input_tokens: _Tokens
    output_tokens: _Tokens
    stall_ms: _Ms
    queue_ms: _Ms
    duration_ms: _Ms
    status: int
    outcome: Literal["met", "missed", "failed", "left"]
    ttft_slo_ms: Annotated[float, Meta(ge=0)] | None = None
    tpot_slo_ms: Annotated[float, Meta(ge=0)] | None = None
    ttft_ms: _Ms | None = None
    tpot_ms: _Ms | None = None
    cached_tokens: _Tokens = 0
    cause: str | None = None
    policy: str | None = None
    guarded: bool | None = None
    resumable: bool | None = None

    @property
    def ended(self) -> float:
        return self.timestamp + self.duration_ms / 1000

    @property
    def is_batch(self) -> bool:
        """A request that was refused early has no SLOs in its line, whatever its class."""
        return (
            self.ttft_slo_ms is None
            and self.tpot_slo_ms is None
            and (self.outcome in ("met", "missed") or self.slo_class == "batch")
        )


class Fleet(msgspec.Struct, gc=False):
    backends: Annotated[int, Meta(ge=1, le=100_000)]
    requests: Annotated[int, Meta(ge=0, le=10**9)]
    chunk_size: _Size
    max_sequences: _Size
    transfers: bool
    kv_tokens: _Size | None = None


class FullLine(Line, kw_only=True, gc=False):
    """With what only a replay needs, which takes as long again to read."""

    legs: list[str] = []
    session: str | None = None
    prefix: Prefix = []
    cached_is_reported: bool = False
    streamed: bool | None = None
    can_hand_off: bool | None = None
    can_move: bool | None = None
    in_one_piece: bool | None = None
    has_tools: bool | None = None
    fleet: Fleet | None = None


class _Other(msgspec.Struct):
    version: int = 1
    action: str | None = None


AnyLine = TypeVar("AnyLine", bound=Line)


class Parser(Generic[AnyLine]):
    def __init__(self, kind: type[AnyLine]) -> None:
        self._decode = msgspec.json.Decoder(kind, strict=False).decode

    def parse(self, texts: Iterable[str]) -> tuple[list[AnyLine], Counter[str]]:
        """The requests, and why each other line that is not empty was left out."""
        lines, left_out, decode = list[AnyLine](), Counter[str](), self._decode
        for text in texts:
            try:
                lines.append(decode(text))
            except (msgspec.DecodeError, RecursionError):
                self._salvage(text, lines, left_out)
        return lines, left_out

    def first_fault(self, texts: Iterable[str]) -> tuple[int, str]:
        """The place of the first line that is not understood, and what is wrong with it."""
        for place, text in enumerate(texts):
            try:
                self._decode(text)
            except (msgspec.DecodeError, RecursionError) as error:
                if self.parse([text])[1][FOREIGN]:
                    return place, str(error)[:200]
        raise LookupError("every line is understood")

    def _salvage(self, text: str, lines: list[AnyLine], left_out: Counter[str]) -> None:
        """Where files were joined, a cut line or a BOM may stand in front of a whole one."""
        start = max(text.rfind(_START), 0)
        for part in (text[:start], text[start:]):
            if part := part.strip("\ufeff\0\x1a \t"):
                try:
                    lines.append(self._decode(part))
                except (msgspec.DecodeError, RecursionError):
                    left_out[_why_not(part)] += 1


def _why_not(text: str) -> str:
    try:
        other = msgspec.json.decode(text, type=_Other, strict=False)
    except (msgspec.ValidationError, RecursionError):
        return FOREIGN
    except msgspec.DecodeError:
        return CUT if _START.startswith(text[: len(_START)]) else FOREIGN
    return NEWER if other.version > 1 else ADMIN if other.action else FOREIGN

"""A call to a backend, and its reply, as plain data."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

import msgspec

from gateway.backends.faults import Fault

Json = dict[str, Any]
Result = TypeVar("Result")


class Purpose(StrEnum):
    # These two are read as they come. The rest are awaited whole.
    ANSWER = "answer"
    EXPORT = "export"
    # These fill a prefix cache.
    SLICE = "slice"
    PULL_EXPORT = "pull-export"
    PULL_IMPORT = "pull-import"
    # Shows what a new leg's parser would do. It alone runs beside the answer's leg.
    TRIAL = "trial"
    # Such as for the text of some token ids.
    QUESTION = "question"


@dataclass(slots=True)
class Leg:
    purpose: Purpose
    path: str
    body: bytes = b""
    # With none, it goes to the backend that the request is on.
    backend: str = ""
    streamed: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    method: str = "POST"
    # A lease is good only once, so such a leg is never sent twice.
    claims_lease: bool = False
    # How long its whole reply may take; by default, as long as a probe's.
    seconds: float | None = None


class Reply(NamedTuple):
    status: int = 0
    body: bytes = b""
    # Why there is none.
    fault: Fault | None = None

    def json(self) -> Json:
        """Empty unless it is a success with a JSON object."""
        try:
            return msgspec.json.decode(self.body, type=Json) if self.status == 200 else {}
        except (ValueError, RecursionError):
            return {}


# Steps that need a backend, written with no I/O: each leg that is yielded is sent its reply.
Asking = Generator[Leg, Reply, Result]


def ask(path: str, body: Json, seconds: float | None = None) -> Asking[Json]:
    reply = yield Leg(Purpose.QUESTION, path, msgspec.json.encode(body), seconds=seconds)
    return reply.json()

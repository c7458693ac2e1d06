"""Keeps a request that crashes backends from working its way through the fleet."""

from hashlib import blake2b

from gateway.apis.body import Body
from gateway.errors import Refusal

QUARANTINE_SECONDS = 60.0
_MOST_REMEMBERED = 4096


class Quarantine:
    """Clients retry by themselves, so the same request is refused for a while."""

    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def add(self, body: Body | None, now: float) -> Refusal:
        if body:
            self._until.pop(key := _fingerprint(body), None)
            self._until[key] = now + QUARANTINE_SECONDS
        return _refusal()

    def check(self, body: Body, now: float) -> None:
        while self._until:
            oldest = next(iter(self._until))
            if self._until[oldest] > now and len(self._until) <= _MOST_REMEMBERED:
                break
            del self._until[oldest]
        if self._until and _fingerprint(body) in self._until:
            raise _refusal()


def _fingerprint(body: Body) -> bytes:
    digest = blake2b(digest_size=16)
    for name in sorted(body.fields):
        digest.update(body.fields[name])
    return digest.digest()


def _refusal() -> Refusal:
    message = "Backends went down while serving this request, so it is held back."
    return Refusal(503, message, "request_quarantined", retry_after=QUARANTINE_SECONDS)

"""Limits the bytes of the bodies that wait: for the rest of their upload, or for a first token."""

from collections import Counter
from dataclasses import dataclass

from gateway.errors import Refusal
from gateway.scheduling.job import Job

# Up to this much of the limit, a tenant that holds little is still let in.
_FOR_ALL = 1.25


@dataclass(slots=True, eq=False)
class Held:
    """One request's body."""

    tenant: str = ""
    size: int = 0
    job: Job | None = None


class WaitingBodies:
    def __init__(self) -> None:
        self._total = 0
        self._bodies: set[Held] = set()

    def require_room(self, held: Held, more: int, limit: int) -> None:
        """A body that would wait alone is let in at any size, or it could never be served."""
        if self._total + more <= limit:
            return
        # Found out only now, so that no token pays for it.
        for body in [b for b in self._bodies if b.job and b.job.first_token is not None]:
            self.release(body)
        total = self._total + more
        if total <= limit or self._total == held.size:
            return
        by_tenant = Counter({held.tenant: more})
        for body in self._bodies:
            by_tenant[body.tenant] += body.size
        if by_tenant[held.tenant] > limit / len(by_tenant) or total > _FOR_ALL * limit:
            message = f"The queue is full, at {limit} bytes of requests."
            raise Refusal(429, message, "overloaded")

    def add(self, held: Held, more: int, limit: int) -> None:
        self.require_room(held, more, limit)
        self._bodies.add(held)
        self._total += more
        held.size += more

    def release(self, held: Held) -> None:
        self._bodies.discard(held)
        self._total -= held.size
        held.size, held.job = 0, None

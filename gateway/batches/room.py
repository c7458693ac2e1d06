"""How many of their requests batches may have in the gateway, and how long those may wait.

They take enough to fill an idle fleet, and leave most of every limit to interactive requests.
"""

import asyncio
import gc
from collections import Counter
from dataclasses import dataclass, replace

from gateway.batches.host import Host
from gateway.http.descriptors import most_calls
from gateway.scheduling.job import Job
from gateway.tenants.keys import Key

# For all of a replica's batches together. Each request takes tens of KB beyond its body.
MOST_IN_FLIGHT, MOST_BYTES = 1024, 16 * 2**20
# For each batch: those that have not started, which is all that the scheduler needs to see.
MOST_WAITING = 32
# However late a batch is, this bounds the rate at which it can push others aside.
SHORTEST_WAIT = 10.0
# Left to itself, one collection would go through every request in flight, and take 60 ms.
_COLLECT_AFTER = 32


@dataclass(slots=True, eq=False)
class Flight:
    """One try of one request."""

    key: Key
    size: int
    # Its answer's expected tokens, which are charged only when it ends.
    owed: int
    job: Job | None = None


class Room:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.shares: set[Share] = set()
        self._sent = 0
        # By account.
        self._streams: Counter[str] = Counter()
        self._owed: Counter[str] = Counter()
        # Held from a look at a tenant's balance until the request has been charged.
        self._locks: dict[str, asyncio.Lock] = {}

    def lock_of(self, tenant: str) -> asyncio.Lock:
        return self._locks.setdefault(tenant, asyncio.Lock())

    def fits(self, share: "Share", size: int) -> bool:
        """A batch with nothing in flight may always have one."""
        if not share.flights:
            return True
        limits, batches = self._host.limits, len(self.shares)
        most = min(MOST_IN_FLIGHT, most_calls() // 2, self._host.slots + MOST_WAITING)
        return (
            (len(share.flights) + 1) * batches <= most
            and (share.bytes + size) * batches <= min(MOST_BYTES, limits.queue_bytes // 4)
            and share.waiting() < min(MOST_WAITING, limits.queue // 4 // batches)
        )

    async def is_within_limits(self, key: Key, tokens: int) -> bool:
        """Half of each bucket is left alone. Batches still get all of its refill that others do
        not use, and a tenant's interactive requests can still come in a burst.
        """
        for account, limits in key.accounts:
            most_requests, most_tokens, streams = limits
            if streams and self._streams[account] >= _half(streams):
                return False
            if most_requests or most_tokens:
                left = await self._host.balance(account, limits)
                if left.requests < _to_leave_half(most_requests, 1):
                    return False
                if left.tokens - self._owed[account] < _to_leave_half(most_tokens, tokens):
                    return False
        return True

    def note_sent(self) -> None:
        self._sent += 1
        if self._sent % _COLLECT_AFTER == 0:
            gc.collect(1)

    def count(self, flight: Flight, sign: int) -> None:
        for account, (_, most_tokens, _) in flight.key.accounts:
            self._streams[account] += sign
            self._owed[account] += sign * flight.owed * bool(most_tokens)


class Share:
    """One batch's requests in flight."""

    def __init__(self, room: Room) -> None:
        self._room, self.bytes = room, 0
        self.flights: set[Flight] = set()
        self._waiting: set[Flight] = set()

    def waiting(self) -> int:
        self._waiting = {f for f in self._waiting if not (f.job and f.job.started)}
        return len(self._waiting)

    def add(self, flight: Flight) -> None:
        self.flights.add(flight)
        self._waiting.add(flight)
        self.bytes += flight.size
        self._room.count(flight, 1)
        self._room.note_sent()

    def remove(self, flight: Flight) -> None:
        self.flights.remove(flight)
        self._waiting.discard(flight)
        self.bytes -= flight.size
        self._room.count(flight, -1)


def for_batches(key: Key) -> Key:
    """With accounts that hold the batches of all replicas together to half of its streams."""
    halves = [
        (f"{name}/+batches", (0, 0, _half(most))) for name, (*_, most) in key.accounts if most
    ]
    return replace(key, accounts=(*halves, *key.accounts))


def longest_wait(place: int, remaining: int, left: float, window: float) -> float:
    """For the request at that place in its batch's line, with `left` seconds to go.

    On a fleet with no room, this sets the batch's pace. That begins at half of what would end it
    just in time, in the hope of a quiet hour, and passes it half-way through the window.
    """
    gap = left / remaining * 2 * left / window
    return max(min(place * gap, left / 2), SHORTEST_WAIT)


def _half(streams: int) -> int:
    return max(streams // 2, 1)


def _to_leave_half(limit: int, cost: int) -> float:
    """What is too large for that goes when the bucket is all but full."""
    return min(limit / 2 + cost, 0.99 * limit)

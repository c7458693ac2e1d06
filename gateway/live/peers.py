"""Tells the other replicas of our jobs, and books theirs."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf
from time import monotonic

import msgspec

from gateway.live.cluster import Cluster
from gateway.live.membership import Membership
from gateway.scheduling.replicas.reports import Report
from gateway.state.base import Store
from gateway.state.edits import Edits

HEARTBEAT = 0.25
# A replica that has been silent for this long is dead, and its load is forgotten.
SILENCE = 2.0
# A replica's news is current for this long.
_CURRENT = SILENCE / 2
# One that fell silent with no goodbye may only be cut off from Redis, and still start requests.
UNKNOWN_FOR = 60.0
# Everything is told at most this often, however many ask.
_RETELL = 0.5

log = logging.getLogger(__name__)


class Message(msgspec.Struct, omit_defaults=True):
    """Sent as MessagePack. Any change but a new field needs a new channel in `redis_store.py`."""

    replica: str
    # Consecutive, so that a gap shows that something was missed.
    number: int
    # By the name of the fleet.
    reports: dict[str, Report] = {}
    edits: Edits | None = None
    asks_for_everything: bool = False
    tells_everything: bool = False
    leaves: bool = False
    # By which its deployment is known, if that has no name.
    marks: list[int] = []
    # By backend, its open calls that no scheduler books.
    unbooked: dict[str, int] = {}
    # For a new replica: those that have gone silent, and how long ago.
    lost: dict[str, float] = {}
    # An open dashboard's question, or an answer to one.
    dashboard: bytes = b""


@dataclass(slots=True)
class _Peer:
    number: int
    heard: float
    in_step: bool = False
    unbooked: dict[str, int] = field(default_factory=dict)


_decode = msgspec.msgpack.Decoder(Message).decode


class Peers:
    def __init__(
        self, replica: str, cluster: Cluster, membership: Membership, store: Store, expected: int
    ) -> None:
        self.replica = replica
        self._cluster, self._membership, self._store = cluster, membership, store
        self._peers: dict[str, _Peer] = {}
        self._number = 0
        self._count = expected
        self._flushing = self._asked = False
        self._well_since: float | None = None
        self._told_all = self._last_beat = -_RETELL
        # When we last heard ourselves, and since when we have done so without a break.
        self._echoed = self._hearing_since = -inf
        # The number of our last edit until it has come back, and when the last of all edits came.
        self._edit_in_flight, self._edited = 0, -inf
        # Those that went silent without leaving, and when: dead, or only cut off.
        self._lost: dict[str, float] = {}
        self._has_warned_of_strangers = False
        self.on_dashboard: Callable[[bytes], None] = lambda _: None
        cluster.on_news, cluster.on_new_backend = self._flush_soon, self._fall_out_of_step
        membership.on_edit = self._tell_edits

    @property
    def names(self) -> list[str]:
        return sorted(self._peers)

    def count(self) -> int:
        """The replicas, this one included. While the store is down, as many as there last were."""
        return self._count if self._store.degraded else len(self._peers) + 1

    def why_unsure(self) -> str | None:
        """Why another replica may run a job that we do not know of, or not know of a drain."""
        if not self._store.shared:
            return None
        now = monotonic()
        if self._store.degraded or self._edit_in_flight or now - self._echoed > _CURRENT:
            return "Redis has not answered, so other replicas' streams are not known"
        if now - self._hearing_since < _CURRENT:
            return "the other replicas have not had time to report"
        for name, peer in self._peers.items():
            if not peer.in_step or peer.heard < max(now - _CURRENT, self._edited):
                return f"replica {name} has not reported"
        for name, since in self._lost.items():
            left = ceil(since + UNKNOWN_FOR - now)
            return f"replica {name} has gone silent, and is taken for dead only in {left} s"
        return None

    def unbooked_on(self, backend: str) -> int:
        """The other replicas' open calls there that no scheduler books."""
        return sum(peer.unbooked.get(backend, 0) for peer in self._peers.values())

    def pause(self) -> float:
        busy = [f.mirror.interval for f in self._cluster.fleets.values() if f.requests]
        return min(busy, default=HEARTBEAT) if self._peers else HEARTBEAT

    def beat(self) -> None:
        now = monotonic()
        # After a pause of our own, their messages may be waiting to be read.
        stalled, self._last_beat = now - self._last_beat > SILENCE / 2, now
        for name, peer in list(self._peers.items()):
            if now - peer.heard > SILENCE and not stalled:
                log.warning("Replica %s has gone silent; its load is forgotten", name)
                self._forget(name, now)
                self._lost[name] = now
        self._lost = {name: at for name, at in self._lost.items() if now - at < UNKNOWN_FOR}
        # The store may have failed during our pause, and not have timed out yet.
        if self._store.degraded or stalled or self._well_since is None:
            self._well_since = now
        elif now - self._well_since > SILENCE:
            self._count = len(self._peers) + 1
        self._set_company()
        message = Message("", 0)
        message.asks_for_everything = not all(peer.in_step for peer in self._peers.values())
        fleets = self._cluster.fleets.items()
        if self._asked and now - self._told_all >= _RETELL:
            self._asked, self._told_all, message.tells_everything = False, now, True
            message.reports = {name: fleet.mirror.everything(now) for name, fleet in fleets}
            message.edits = self._membership.edits
            message.lost = {name: now - since for name, since in self._lost.items()}
        elif self._peers:
            message.reports = {name: fleet.mirror.progress(now) for name, fleet in fleets}
        self._send(message)

    def leave(self) -> None:
        self._send(Message("", 0, leaves=True))

    def tell_dashboards(self, data: bytes) -> None:
        self._send(Message("", 0, dashboard=data))

    def heard(self, data: bytes) -> None:
        try:
            message, now = _decode(data), monotonic()
        except msgspec.DecodeError:
            return
        if message.replica == self.replica:
            return self._heard_ourselves(message.number, now)
        if not self._membership.deployment.includes(message.marks):
            return self._heard_a_stranger()
        self._lost.pop(message.replica, None)
        for name in message.lost.keys() - {self.replica, *self._peers}:
            self._lost.setdefault(name, now - message.lost[name])
        if message.leaves:
            return self._forget(message.replica, now)
        peer = self._peers.get(message.replica)
        if peer is None:
            peer = self._peers[message.replica] = _Peer(message.number, now)
            self._asked, self._count = True, max(self._count, len(self._peers) + 1)
            self._set_company()
        peer.in_step = message.tells_everything or (
            peer.in_step and message.number == peer.number + 1
        )
        peer.number, peer.heard, peer.unbooked = message.number, now, message.unbooked
        self._asked |= message.asks_for_everything
        if message.edits:
            self._membership.heard(message.edits)
            if not message.tells_everything:
                # A drain there is not over until it has heard from us.
                self._edited = now
                self._flush()
                self._send(Message("", 0))
        for name, report in message.reports.items():
            if fleet := self._cluster.fleets.get(name):
                fleet.heard(message.replica, report, now)
        if message.dashboard:
            self.on_dashboard(message.dashboard)

    def _heard_a_stranger(self) -> None:
        # A replica that has just started may not have reached a backend yet.
        if self._membership.has_read_edits and not self._has_warned_of_strangers:
            self._has_warned_of_strangers = True
            log.info(
                "A replica on this Redis has neither our admin key nor our backends, and is not "
                "obeyed. If it is another deployment's, give each its own `fleet` name."
            )

    def _tell_edits(self) -> None:
        self._send(Message("", 0, edits=self._membership.edits))
        self._edit_in_flight = self._number

    def _heard_ourselves(self, number: int, now: float) -> None:
        if now - self._echoed > _CURRENT:
            self._hearing_since = now
        self._echoed = now
        if 0 < self._edit_in_flight <= number:
            self._edit_in_flight, self._edited = 0, now

    def _fall_out_of_step(self) -> None:
        """We could not book their jobs on a backend that we did not know."""
        for peer in self._peers.values():
            peer.in_step = False
        self._set_company()

    def _set_company(self) -> None:
        eldest = all(self.replica < name for name in self._peers)
        for fleet in self._cluster.fleets.values():
            fleet.mirror.set_company(bool(self._peers), eldest)

    def _forget(self, name: str, now: float) -> None:
        self._peers.pop(name, None)
        for fleet in self._cluster.fleets.values():
            fleet.mirror.forget(name, now)
            fleet.decide_soon()
        self._set_company()

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._flushing, now = False, monotonic()
        fleets = self._cluster.fleets.items()
        if reports := {name: news for name, f in fleets if (news := f.mirror.changes(now))}:
            self._send(Message("", 0, reports))

    def _send(self, message: Message) -> None:
        self._number += 1
        message.replica, message.number = self.replica, self._number
        message.marks = self._membership.deployment.marks
        message.unbooked = self._cluster.unscheduled_legs
        self._store.broadcast(msgspec.msgpack.encode(message))

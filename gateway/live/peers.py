"""Tells the other replicas of our jobs, and books theirs."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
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
# Everything is told at most this often, however many ask.
_RETELL = 0.5

log = logging.getLogger(__name__)


class Message(msgspec.Struct, omit_defaults=True):
    """Version 1, as MessagePack. Fields may be added. A new version gets a new channel."""

    replica: str
    # Consecutive, so that a gap shows that something was missed.
    number: int
    # By the name of the fleet.
    reports: dict[str, Report] = {}
    edits: Edits | None = None
    asks_for_everything: bool = False
    tells_everything: bool = False
    leaves: bool = False


@dataclass(slots=True)
class _Peer:
    number: int
    heard: float
    in_step: bool = False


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
        # Those that went silent without leaving: dead, or only cut off.
        self.lost: set[str] = set()
        self.on_other_message: Callable[[bytes], None] = lambda _: None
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
        return None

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
                self.lost.add(name)
        if self._store.degraded or self._well_since is None:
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
        elif self._peers:
            message.reports = {name: fleet.mirror.progress(now) for name, fleet in fleets}
        self._send(message)

    def leave(self) -> None:
        self._send(Message("", 0, leaves=True))

    def heard(self, data: bytes) -> None:
        try:
            message, now = _decode(data), monotonic()
        except msgspec.DecodeError:
            return self.on_other_message(data)
        if message.replica == self.replica:
            return self._heard_ourselves(message.number, now)
        self.lost.discard(message.replica)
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
        peer.number, peer.heard = message.number, now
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
        self._store.broadcast(msgspec.msgpack.encode(message))

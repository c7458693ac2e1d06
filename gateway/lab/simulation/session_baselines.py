"""Routers that are given each request's session in a header, and are told when a session ends."""

from dataclasses import dataclass

from gateway.scheduling.decisions import Refuse, Start
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.base import Immediate
from gateway.scheduling.scheduler import Scheduler


@dataclass(slots=True)
class _Seat:
    backend: Backend
    latest: Job


class Sticky(Immediate):
    """A session stays where it began, which is where the live ones had the fewest tokens."""

    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._seats: dict[str, _Seat] = {}

    def session_ended(self, session: str) -> None:
        self._seats.pop(session, None)

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        seat = self._seats.get(job.turn.session)
        if seat and seat.backend in backends:
            return self._seat(job, seat.backend, now)
        held = self._held()
        return self._seat(job, min(backends, key=held.__getitem__), now)

    def _seat(self, job: Job, backend: Backend, now: float) -> Start:
        self._seats[job.turn.session] = _Seat(backend, job)
        return self.view.start(job, backend, "sticky", "policy", now)

    def _held(self) -> dict[Backend, int]:
        held = dict.fromkeys(self.view.ledger.backends.values(), 0)
        for seat in self._seats.values():
            held[seat.backend] += seat.latest.context
        return held


def tell_of_end(scheduler: Scheduler, session: str) -> None:
    if isinstance(scheduler.policy, Sticky):
        scheduler.policy.session_ended(session)


class SessionAdmission(Sticky):
    """In the manner of vllm-router's program scheduling, and of Dynamo.

    A session waits, without bound, until a backend's KV has room for it beside those admitted. It
    loses its place when idle for `idle_limit` seconds, or as the longest idle when the admitted
    outgrow the KV. Those that have had a place go before new ones.
    """

    def __init__(self, view: FleetView, idle_limit: float = 30.0) -> None:
        super().__init__(view)
        self._idle_limit = idle_limit
        self._known: set[str] = set()

    @property
    def queue_tick(self) -> float:
        return 0.25

    def session_ended(self, session: str) -> None:
        super().session_ended(session)
        self._known.discard(session)

    def dispatch(self, now: float) -> list[Start | Refuse]:
        held = self._free_idle_seats(now)
        starts: list[Start | Refuse] = []
        blocked = False
        for job in sorted(self._arrived, key=lambda job: job.turn.session not in self._known):
            if seat := self._seats.get(job.turn.session):
                backend = seat.backend
            elif blocked or not (roomy := self._with_room(job, held)):
                blocked = True
                continue
            else:
                # It goes back to its context, if a good part of that is left anywhere.
                backend = max(
                    roomy, key=lambda b: (b.cached_tokens(job) * 4 // job.context, -held[b])
                )
                held[backend] += job.context
                self._known.add(job.turn.session)
            self._arrived.remove(job)
            starts.append(self._seat(job, backend, now))
        return starts

    def _with_room(self, job: Job, held: dict[Backend, int]) -> list[Backend]:
        return [b for b in self.view.candidates(job) if held[b] + job.context <= b.kv_capacity]

    def _free_idle_seats(self, now: float) -> dict[Backend, int]:
        held, back = self._held(), {job.turn.session for job in self._arrived}
        idle = [
            (seat.latest.last_token, session)
            for session, seat in self._seats.items()
            if seat.latest.stage is Stage.DONE and session not in back
        ]
        for since, session in sorted(idle):
            seat = self._seats[session]
            if now - since > self._idle_limit or held[seat.backend] > seat.backend.kv_capacity:
                held[seat.backend] -= seat.latest.context
                del self._seats[session]
        return held

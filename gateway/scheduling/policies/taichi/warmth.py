"""Protect warm contexts: a cold prefill may not evict one that is about to come back.

Once sessions outgrow the fleet's KV, each cold prefill would otherwise make another turn cold,
until all were.
"""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.ageing import longest_until
from gateway.scheduling.policies.taichi.queue import TenantQueues

# A backend, and the tokens that a job need not compute there.
Option = tuple[Backend, int]


class Warmth:
    def __init__(self, view: FleetView, queues: TenantQueues) -> None:
        self._view, self._queues = view, queues
        # When the cold turn that has waited longest arrived.
        self._oldest = inf
        self.protects = False

    def update(self, now: float) -> None:
        """Late turns that are cold get a line of their own, or the warm would wait behind them."""
        view, self._oldest = self._view, inf
        # Small contexts are quick to compute again, so protecting them costs more than it saves.
        self.protects = view.sessions.are_most_traffic and any(
            backend.is_large(view.sessions.turn_tokens) for backend in view.ledger.usable[:1]
        )
        for tenant, queue in self._queues.by_tenant.items():
            for job in queue.late.jobs[: tuned.LOOKAHEAD] if self.protects else ():
                if not (job.slicing.tokens or self._is_warm_somewhere(job, now)):
                    queue.make_cold(job, longest_until(job, among_sessions=True, is_cold=True))
            if queue.cold.jobs and tenant not in view.shares.over_share:
                self._oldest = min(self._oldest, queue.cold.jobs[0].arrived)

    def allowed(self, job: Job, options: list[Option], on_floor: bool, now: float) -> list[Option]:
        if job.slicing.tokens:
            return options
        if job.slo.is_batch or self.protects:
            options = [option for option in options if self._allows(job, *option, on_floor, now)]
        if len(options) > 1 and opens_a_large_session(self._view, job, options[0][0]):
            # A new session will grow where it starts, so it goes where the others hold the least.
            return sorted(options, key=lambda option: self._held_by_sessions(option[0]))
        return options

    def _held_by_sessions(self, backend: Backend) -> tuple[float, int]:
        """A session counts only once a turn has ended, so those in their first break ties."""
        return self._view.sessions.tokens_on[backend.name] / backend.kv_capacity, backend.booked_kv

    def _allows(self, job: Job, backend: Backend, cached: int, on_floor: bool, now: float) -> bool:
        # What is pulled is not computed, but it evicts as much.
        sessions, held = self._view.sessions, self._view.will_have(job, backend, now)
        if job.slo.is_batch and not on_floor:
            protected = max(sessions.pause(tuned.BATCH_WAITS_FOR), tuned.BATCH_WAITS_AT_LEAST)
        elif _is_warm(job, backend, held) and not job.slo.is_batch:
            return True
        elif self._has_its_turn(job, cached > held, now):
            protected = tuned.PROTECTED_PAUSES * sessions.pause(0.5)
        else:
            return False
        return backend.prefixes.room(now - protected) >= job.context - held

    def _has_its_turn(self, job: Job, pulls: bool, now: float) -> bool:
        if job.wait.is_cold or not job.turn.is_later:
            return True
        if self._is_warm_somewhere(job, now):
            # It leaves its context only when it has waited too long there, and KV is to spare.
            return (job.wait.demoted or pulls) and self._oldest == inf
        return now - self._oldest < tuned.PASSED_FOR * self._view.tuning.max_wait

    def _is_warm_somewhere(self, job: Job, now: float) -> bool:
        view = self._view
        backends = view.sample(view.candidates(job)) + view.favourites(job)
        return any(_is_warm(job, b, view.will_have(job, b, now)) for b in backends)


def opens_a_large_session(view: FleetView, job: Job, backend: Backend) -> bool:
    is_first = job.turn.is_expected_back and not job.turn.is_later
    return is_first and backend.is_large(view.sessions.context)


def _is_warm(job: Job, backend: Backend, cached: int) -> bool:
    return cached >= tuned.WARM * job.prompt_tokens or not backend.is_large(job.context - cached)

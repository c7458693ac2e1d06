"""The classic ways to run a fleet: pin by load, pin by prefix, or always hand off."""

from gateway.scheduling.decisions import Landing, Move, Start
from gateway.scheduling.fleet.moves import why_no_transfer
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.base import Immediate
from gateway.scheduling.types import Role


def with_role(backends: list[Backend], role: Role) -> list[Backend]:
    return [b for b in backends if b.role is role] or backends


class Aggregated(Immediate):
    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._turn = 0

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        # Ties go round, so that a quiet fleet does not send everything to its first backend.
        self._turn = turn = (self._turn + 1) % len(backends)
        backend = min(backends[turn:] + backends[:turn], key=lambda b: b.sequences + b.foreign)
        return self.view.start(job, backend, "least_loaded", "policy", now)


class CacheAware(Immediate):
    """In the manner of vllm-router: the longest cached prefix, unless load is out of balance."""

    def __init__(self, view: FleetView, imbalance: float = 8) -> None:
        super().__init__(view)
        self._imbalance = imbalance

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        least = min(b.requests for b in backends)
        balanced = [b for b in backends if b.requests - least <= self._imbalance]
        # A match of a few blocks, such as a common opening, is not worth an uneven load.
        backend = max(balanced, key=lambda b: (b.cached_tokens(job) // 1024, -b.requests))
        return self.view.start(job, backend, "cache_aware", "policy", now)


class Disaggregated(Immediate):
    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        backend = min(with_role(backends, Role.PREFILL), key=lambda b: b.prefill_tokens)
        reason = why_no_transfer(self.view, job, backend, now, capped=False)
        if reason:
            # It has to stay where it starts, so any backend's time is as good as another's.
            backend = min(backends, key=lambda b: (b.sequences, b.role is not Role.DECODE))
        return self.view.start(job, backend, "least_loaded", reason, now)

    def choose_decoder(self, job: Job, source: Backend, now: float) -> Landing:
        importers = [b for b in self.view.candidates(job) if self.view.links.works(source, b, now)]
        targets = with_role(importers, Role.DECODE)
        if not targets:
            return Landing(source.name, "no_link")
        target = min(targets, key=lambda b: b.kv_used / (b.spec.kv_tokens or 1))
        return Landing(target.name, "least_loaded", target.landing_seconds(job.context, now))

    def tick(self, now: float) -> list[Move]:
        if self.view.sets_roles:
            self._assign_roles(self.view.ledger.usable)
        return []

    def _assign_roles(self, backends: list[Backend]) -> None:
        """They do not flow: declared roles stand, and the rest fill the share."""
        for backend in backends:
            backend.role = backend.spec.role or backend.role
        wanted = self.view.tuning.decoders_of(len(backends))
        if wanted is None:
            wanted = len(backends) // 2
        wanted -= sum(b.spec.role is Role.DECODE for b in backends)
        undeclared = sorted((b for b in backends if not b.spec.role), key=Backend.decode_rank)
        for rank, backend in enumerate(undeclared):
            backend.role = Role.DECODE if rank < wanted else Role.PREFILL

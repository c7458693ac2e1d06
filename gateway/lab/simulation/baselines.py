"""Other routers' policies, to compare against. They see what ours sees, and no more."""

from gateway.scheduling.decisions import Refuse, Start
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.base import Immediate
from gateway.scheduling.policies.plain import Disaggregated, with_role
from gateway.scheduling.policies.taichi.gate import Gate
from gateway.scheduling.types import Role

_LONGEST_LINE = 30.0


class LeastTokens(Immediate):
    """The fewest prompt tokens waiting, then the fewest requests."""

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        backend = min(backends, key=lambda b: (b.prefill_tokens, b.requests))
        return self.view.start(job, backend, "least_tokens", "policy", now)


class PredictedLatency(Immediate):
    """In the manner of llm-d: by each backend's predicted headroom under both SLOs.

    It weighs TPOT against TTFT by `weight`. With a negative weight it also spares running streams
    that are short of slack, and sends a request that is late everywhere to the longest line.
    """

    def __init__(self, view: FleetView, weight: float = 1.0) -> None:
        super().__init__(view)
        self._weight = weight

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        def rank(backend: Backend) -> tuple[int, float]:
            cached = backend.cached_tokens(job)
            seconds = backend.prefill_seconds(job, cached)
            ttft = backend.wait(now) + seconds
            if not backend.has_room(job.context, 1.0):
                ttft += job.ttft_slo
            tpot = backend.decode_step() / job.slo.tpot
            strain = ttft / job.ttft_slo + abs(self._weight) * tpot
            if self._weight >= 0:
                return ttft > job.ttft_slo or tpot > 1, strain
            if ttft > 0.9 * job.ttft_slo:
                return (2, -ttft) if ttft < _LONGEST_LINE else (3, ttft)
            gate = Gate(backend, frozenset(), now)
            return not gate.admits(job.context - cached, seconds, now), strain

        return self.view.start(job, min(backends, key=rank), "predicted_latency", "policy", now)


class ShortestFirst(LeastTokens):
    """In the manner of Dynamo's queue: prompts wait here, and the shortest goes first.

    A backend takes one while it has fewer than `backlog` prompt tokens to compute.
    """

    def __init__(self, view: FleetView, backlog: float) -> None:
        super().__init__(view)
        self._backlog = backlog

    def dispatch(self, now: float) -> list[Start | Refuse]:
        starts: list[Start | Refuse] = []
        while self._arrived and (free := self._free()):
            job = min(self._arrived, key=lambda job: job.context)
            self._arrived.remove(job)
            starts.append(self.route(job, free, now))
        return starts

    def _free(self) -> list[Backend]:
        prefillers = with_role(self.view.ledger.usable, Role.PREFILL)
        return [b for b in prefillers if b.prefill_tokens < self._backlog]


class SplitShortestFirst(Disaggregated, ShortestFirst):
    """The same queue, in front of a disaggregated fleet's prefillers."""

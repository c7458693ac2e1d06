"""Other routers' policies, to compare against. They see what ours sees, and no more."""

from math import inf

from gateway.scheduling.backend import Backend
from gateway.scheduling.decisions import Start
from gateway.scheduling.job import Job
from gateway.scheduling.policies.base import Immediate
from gateway.scheduling.view import FleetView


class LeastTokens(Immediate):
    """The fewest prompt tokens waiting, then the fewest requests."""

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        backend = min(backends, key=lambda b: (b.prefill_tokens, b.requests))
        return self.start(job, backend, "least_tokens", now)


class PredictedLatency(Immediate):
    """In the manner of llm-d: the backend with the most predicted headroom under both SLOs."""

    def route(self, job: Job, backends: list[Backend], now: float) -> Start:
        def strain(backend: Backend) -> tuple[bool, float]:
            ttft = backend.wait(now) + backend.prefill_seconds(job, backend.cached_tokens(job))
            if not backend.has_room(job.context, 1.0):
                ttft += job.slo.ttft
            tightest = min([j.slo.tpot for j in backend.decodes], default=inf)
            tpot = backend.decode_step() / min(tightest, job.slo.tpot)
            return ttft > job.slo.ttft or tpot > 1, ttft / job.slo.ttft + self._weight * tpot

        return self.start(job, min(backends, key=strain), "predicted_latency", now)

    def __init__(self, view: FleetView, weight: float = 1.0) -> None:
        super().__init__(view)
        self._weight = weight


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
        return self.start(job, backend, "cache_aware", now)

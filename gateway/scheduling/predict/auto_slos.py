"""Reads a fleet's unloaded speed from its latency models, and gives each job its SLOs."""

from math import inf
from statistics import median

from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.predict.latency import LatencyModel
from gateway.scheduling.speed import Speed

# The speed is read again only while backends have no more sequences than this, on average.
_QUIET = 4
_EVERY = 1.0


class AutoSlos:
    def __init__(self) -> None:
        self.speed = _speed_of([LatencyModel()])
        # Until the fleet has been timed, `speed` is a guess.
        self.timed_at = inf
        self._is_settled, self._updated = False, -inf

    def update(self, backends: list[Backend], now: float) -> None:
        """A speed that was read under load would loosen the SLOs just when they matter."""
        if self._is_settled:
            if now < self._updated + _EVERY:
                return
            self._updated = now
            if sum([b.sequences + b.foreign for b in backends]) > _QUIET * len(backends):
                return
        if models := [b.latency for b in backends if any(b.latency.samples)]:
            self.speed, self.timed_at = _speed_of(models), min(self.timed_at, now)
            self._is_settled = any(model.is_settled for model in models)

    def set_for(self, job: Job) -> None:
        slo, added = job.spec.slo, min(job.turn.added_tokens, job.prompt_tokens)
        allowance = slo.ttft_per_1k * added / 1000
        if slo.auto_ttft:
            allowance += self.speed.allowance(added, job.prompt_tokens - added)
        job.set_slo(self.speed.slo(slo, job.prompt_tokens) if slo.is_auto else slo, allowance)


def _speed_of(models: list[LatencyModel]) -> Speed:
    """The median backend's. One that only prefills has not timed a decode step, and the reverse."""
    decoders = [model for model in models if model.samples[0]] or models
    prefillers = [model for model in models if model.samples[1]] or models
    return Speed(
        median([m.decode_step(1, 0) for m in decoders]),
        median([m.decode_step(0, 1) - m.decode_step(0, 0) for m in decoders]),
        median([m.token_seconds(0) + m.decode_step(0, 0) / m.chunk_size for m in prefillers]),
        median([m.token_seconds(1) - m.token_seconds(0) for m in prefillers]),
    )

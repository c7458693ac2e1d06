"""SLOs that set themselves, from the fleet's unloaded speed and each prompt's length."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf, log10
from statistics import median

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.predict.latency import LatencyModel
from gateway.scheduling.types import Slo

# The gate keeps one figure for each TPOT SLO, so times are rounded to this many in a decade.
_TIMES_IN_A_DECADE = 40
# The speed is read again only while backends have no more sequences than this, on average.
_QUIET = 4
_EVERY = 1.0


@dataclass(frozen=True, slots=True)
class Speed:
    """The seconds that a backend takes with nothing else to do."""

    step: float
    # What each token of its context adds to a stream's step.
    step_per_token: float
    # A prompt's token, and what each token before it adds to that.
    token: float
    token_per_token: float

    def slo(self, given: Slo, prompt_tokens: int) -> Slo:
        step = self.step + self.step_per_token * prompt_tokens
        ttft, tpot = tuned.AUTO_TTFT_STEPS * self.step, tuned.AUTO_TPOT_STEPS * step
        return _with_times(given, _rung(ttft), _rung(tpot))

    def allowance(self, added: int, had: int = 0) -> float:
        """What a prompt's own tokens add to an automatic TTFT SLO."""
        prefill = added * (self.token + self.token_per_token * (had + added / 2))
        return tuned.AUTO_PREFILLS * prefill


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


def _rung(seconds: float) -> int:
    return round(_TIMES_IN_A_DECADE * log10(seconds))


@lru_cache(maxsize=256)
def _with_times(slo: Slo, ttft_rung: int, tpot_rung: int) -> Slo:
    ttft, tpot = (round(10 ** (n / _TIMES_IN_A_DECADE), 3) for n in (ttft_rung, tpot_rung))
    return replace(
        slo,
        ttft=max(slo.ttft, ttft) if slo.auto_ttft else slo.ttft,
        tpot=max(slo.tpot, tpot) if slo.auto_tpot else slo.tpot,
    )

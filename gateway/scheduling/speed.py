"""A fleet's unloaded speed, and the SLOs that `auto` comes to at that speed."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import log10

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.types import AUTO, Slo

# The gate keeps one figure for each TPOT SLO, so times are rounded to this many in a decade.
_TIMES_IN_A_DECADE = 40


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
        """What a prompt adds to an automatic TTFT SLO.

        A turn may have to wait for another session's cold turn, which is about as long as itself.
        """
        return tuned.AUTO_PREFILLS * self._prefill(added, had) + self._prefill(had, 0)

    def _prefill(self, tokens: int, cached: int) -> float:
        return tokens * (self.token + self.token_per_token * (cached + tokens / 2))

    def for_short_prompts(self, given: Slo = AUTO) -> Slo:
        """The same rule as a fixed SLO, for showing. It leaves out what long contexts add."""
        per_1k = given.ttft_per_1k + given.auto_ttft * self.allowance(1000)
        return replace(self.slo(given, 0), ttft_per_1k=per_1k)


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

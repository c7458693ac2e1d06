"""What a closed loop of sessions got, in the window after its warm-up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean
from typing import Any

from gateway.lab.outcomes import UNFINISHED, Outcome, attainment, percentile


@dataclass(frozen=True, slots=True)
class Window:
    warm_up: float = 600.0
    seconds: float = 2400.0

    @property
    def end(self) -> float:
        return self.warm_up + self.seconds

    @property
    def ramp(self) -> float:
        """The sessions join over this long."""
        return self.warm_up / 2


def report(outcomes: Sequence[Outcome], live: int, window: Window) -> dict[str, Any]:
    """Rates and shares are of the turns that ended in the window.

    Waits are of every turn that waited in it, and one that never had a token counts its wait so
    far. Otherwise a policy could hide a turn by never serving it.
    """
    start = window.warm_up
    ended = [o for o in outcomes if o.ended > start and o.error != UNFINISHED]
    served = [o for o in ended if not o.error]
    waited = [(o, _wait(o)) for o in outcomes if o.arrived + _wait(o) > start]
    waits = [wait for _, wait in waited]
    lost = sum([min(wait, o.arrived + wait - start) for o, wait in waited])
    counted = [o for o in served if o.cached is not None]
    prompts = sum([o.request.prompt for o in counted])
    tpots = [o.tpot for o in served if o.request.output > 1]
    return {
        "sessions": live,
        "seconds": window.seconds,
        "turns": len(ended),
        "errors": dict(Counter(o.error for o in ended if o.error)),
        "turns_per_s": len(served) / window.seconds,
        "attainment": attainment(ended),
        "turns_in_slo_per_s": sum([o.met for o in ended]) / window.seconds,
        "cache_hits": sum([o.cached or 0 for o in counted]) / prompts if prompts else None,
        "mean_prompt": fmean([o.request.prompt for o in served]) if served else None,
        "ttft_s": {name: percentile(waits, share) for name, share in _RANKS},
        "tpot_s": {name: percentile(tpots, share) for name, share in _RANKS},
        "new_session_wait_s": percentile([w for o, w in waited if not o.request.turn], 0.5),
        "lost_minutes_per_hour": 60 * lost / window.seconds / live,
        "still_waiting": sum([o.error == UNFINISHED and o.ttft == inf for o in outcomes]),
    }


_RANKS = ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)


def _wait(outcome: Outcome) -> float:
    return min(outcome.ttft, outcome.ended - outcome.arrived)

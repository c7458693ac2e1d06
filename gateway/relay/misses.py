"""Says where the time of a request that missed its SLOs went, and names the main cause."""

from collections.abc import Sequence

from gateway.scheduling.job import Job
from gateway.telemetry.spans import Phase

_PARTS = ("intake", "queue", "prefill", "move", "decode", "failed_legs")
_PART_OF = {
    "tokenize": "intake",
    "queue": "queue",
    **dict.fromkeys(("pull", "slices", "prefill"), "prefill"),
    **dict.fromkeys(("hand-off", "migration", "failover"), "move"),
    "decode": "decode",
}
_CAUSE_OF = {
    "intake": "intake",
    "move": "move",
    "failed_legs": "backend_fault",
    "decode": "slow_backend",
}
# A prefill that took this many times its prediction was slow, however long its prompt.
_SLOW = 2.0


def time_spent(phases: Sequence[Phase], arrived: float, until: float) -> dict[str, float]:
    """The seconds of each part of its life, up to that moment."""
    spent = dict.fromkeys(_PARTS, 0.0)
    part, since = "intake", arrived
    for phase in phases:
        # An answer in one piece shows no end to its hand-off, and is nearly all decoding.
        is_decode = phase.name == "hand-off" and "with_decode" in phase.attributes
        own = "decode" if is_decode else _PART_OF[phase.name]
        for start, following in (phase.began, own), (phase.failed, "failed_legs"):
            if start is not None and start < until:
                spent[part] += start - since
                part, since = following, start
    spent[part] += until - since
    return spent


def main_cause(job: Job, phases: Sequence[Phase], now: float, predicted_prefill: float) -> str:
    """A late first token is put down to the longest part before it."""
    first = job.first_token if job.observed else None
    before = time_spent(phases, job.arrived, now if first is None else first)
    if first is not None and job.met_ttft:
        return _why_tokens_were_slow(job, before, time_spent(phases, job.arrived, now))
    part = max(before, key=before.__getitem__)
    if part == "queue":
        return job.held_by or "queue"
    if part in _CAUSE_OF:
        return _CAUSE_OF[part]
    if job.cold and job.prompt_tokens - job.cached > 2 * job.added_tokens and job.is_later_turn:
        return "cold_cache"  # Most of what it computed had been computed before.
    is_long = not job.could_meet_slo and before["prefill"] < _SLOW * predicted_prefill
    return "long_prompt" if is_long else "slow_backend"


def _why_tokens_were_slow(job: Job, before: dict[str, float], whole: dict[str, float]) -> str:
    """Pauses are to blame if the answer would have kept its pace without them."""
    after = {part: whole[part] - before[part] for part in _PARTS}
    pause = max(("move", "failed_legs"), key=after.__getitem__)
    if after[pause] and after["decode"] <= job.slo.tpot * max(job.length - 1, 1):
        return _CAUSE_OF[pause]
    return "slow_backend"

"""Pin or hand off, and to where."""

from gateway.scheduling.backend import Backend
from gateway.scheduling.decisions import Landing
from gateway.scheduling.job import Job
from gateway.scheduling.types import Role
from gateway.scheduling.view import FleetView

# With this share of its prompt cached here, a request's next turn will want this backend too.
REUSE_TO_PIN = 0.6
# The longest pause that a hand-off or a move may cause when the class sets no stall limit.
DEFAULT_STALL = 0.75
# A transfer is worth it if all but this share of answers are long enough to make up its time.
_SHORT_QUANTILE = 0.25
# In choosing a decoder, its step counts this many times: the pause is paid only once.
_HORIZON_TOKENS = 20
# A decoder keeps the rest of its KV for its streams to grow into.
_LANDING_WATERMARK = 0.9


def longest_pause(job: Job, transfer: float = 0.0) -> float:
    """Unless the class sets a limit, a slow link is allowed the time that it needs."""
    return min(job.slo.stall, max(DEFAULT_STALL, 7.5 * job.slo.tpot, 3 * transfer))


def why_no_transfer(
    view: FleetView, job: Job, source: Backend, now: float, capped: bool = True
) -> str | None:
    if not job.can_hand_off:
        return "request_features"
    if len(view.ledger.usable) < 2:
        return "single_backend"
    if not source.spec.exports:
        return "no_connector"
    if not any(view.links.works(source, b, now) for b in view.candidates(job)):
        return "no_link"
    if (capped or view.tuning.transfer_cap_tokens is not None) and not view.may_transfer(
        job.context
    ):
        return "transfer_cap"
    return None


def why_pin(view: FleetView, job: Job, source: Backend, cached: int, now: float) -> str | None:
    """The reason to decode where the prefill runs, or `None` to hand off."""
    if reason := why_no_transfer(view, job, source, now):
        return reason
    if source.role is Role.DECODE:
        return "decode_heavy"
    if source.full_step() <= job.pace:
        return "step_fits_tpot"
    if cached >= REUSE_TO_PIN * job.prompt_tokens:
        return "prefix_reused"
    targets = _decoders(view, job, source, now)
    if not targets:
        return "no_room"
    if job.peers.known:
        transfer = min([b.latency.transfer(job.context) for b in targets])
        banked = job.still_to_bank(min([b.decode_step() for b in targets]), _SHORT_QUANTILE)
        if transfer > min(banked, job.slo.stall) > 0:
            return "slow_link"
    return None


def choose_decoder(view: FleetView, job: Job, source: Backend, now: float) -> Landing:
    if not view.may_transfer(job.context):
        return Landing(source.name, "transfer_cap")
    best, best_cost = Landing(source.name, "no_room"), float("inf")
    for target in _decoders(view, job, source, now):
        pause = target.landing_seconds(job.context, now)
        if pause > longest_pause(job, target.latency.transfer(job.context)) and source.usable:
            continue
        cost = pause + _HORIZON_TOKENS * target.decode_step()
        if cost < best_cost:
            best, best_cost = Landing(target.name, "least_cost", pause), cost
    return best


def _decoders(view: FleetView, job: Job, source: Backend, now: float) -> list[Backend]:
    return [
        b
        for b in view.decoders(job)
        if view.links.works(source, b, now) and b.has_room(job.context, _LANDING_WATERMARK)
    ]

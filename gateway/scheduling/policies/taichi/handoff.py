"""Pin or hand off, and to where."""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Landing
from gateway.scheduling.fleet.moves import why_no_transfer
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.types import Role


def longest_pause(job: Job, transfer: float = 0.0) -> float:
    by_pace, by_link = tuned.PAUSE_IN_TPOTS * job.slo.tpot, tuned.PAUSE_IN_TRANSFERS * transfer
    return min(job.slo.stall, max(tuned.PAUSE, by_pace, by_link))


def why_pin(view: FleetView, job: Job, source: Backend, cached: int, now: float) -> str | None:
    """The reason to decode where the prefill runs, or `None` to hand off."""
    if reason := why_no_transfer(view, job, source, now):
        return reason
    if source.role is Role.DECODE:
        return "decode_heavy"
    if source.full_step() <= job.pace:
        return "step_fits_tpot"
    # Its own slices say nothing of whether a later turn will want this backend.
    if (job.hit.tokens if job.slicing.tokens else cached) >= tuned.REUSE_TO_PIN * job.prompt_tokens:
        return "prefix_reused"
    if view.copy_would_evict(job, source):
        return "session"
    targets = _decoders(view, job, source, now)
    if not targets:
        return "no_room"
    if job.peers.known:
        transfer = min([b.latency.transfer(job.context) for b in targets])
        banked = job.still_to_bank(min([b.decode_step() for b in targets]), tuned.TRANSFER_QUANTILE)
        if transfer > min(banked, job.slo.stall) > 0:
            return "slow_link"
    return None


def keeps_first_token(job: Job, prefilled_at: float) -> bool:
    """A very short answer cannot make up a hand-off's pause, but its TTFT may have time for it."""
    if not (job.spec.streamed and job.peers.known):
        return True
    pause, shortest = longest_pause(job), job.peers.remaining(0, tuned.SHORT_QUANTILE)
    return prefilled_at + pause > job.deadline or job.pace * shortest > pause


def choose_decoder(view: FleetView, job: Job, source: Backend, now: float) -> Landing:
    if not view.may_transfer(job.context):
        return Landing(source.name, "transfer_cap")
    best, shortest = Landing(source.name, "no_room"), inf
    in_place = source.wait(now) if source.usable else inf
    for target in _decoders(view, job, source, now):
        pause = target.landing_seconds(job.context, now)
        if pause > max(longest_pause(job, target.latency.transfer(job.context)), in_place):
            continue
        if pause < shortest:
            best, shortest = Landing(target.name, "least_cost", pause), pause
    return best


def _decoders(view: FleetView, job: Job, source: Backend, now: float) -> list[Backend]:
    return [
        b
        for b in view.decoders(job)
        if view.links.works(source, b, now) and b.has_room(job.context)
    ]

"""Bind late within a prompt: a long prefill that can wait pauses, so that urgent ones can pass.

vLLM ends one prefill before it begins the next, so a long prompt would otherwise block its backend
for longer than a tight TTFT SLO.
"""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.types import Role


def pause_at(
    view: FleetView, job: Job, backend: Backend, cached: int, tightest: float, now: float
) -> int | None:
    """Where its next slice ends, or `None` to send all that is left."""
    if not (job.slicing.may_go_on and backend.spec.caches_prefixes) or backend.spec.opaque:
        return None
    if job.generated or (backend.role is Role.DECODE and not tuned.PAUSE_ON_DECODERS):
        return None
    if job.wait.demoted:
        if not tuned.PAUSE_LATE:
            return None
    elif job.wait.latest_start - now < tuned.PAUSE_SLACK * tightest:
        return None
    if backend.prefill_seconds(job, cached) < tuned.BLOCKS_FOR * tightest:
        return None
    others = [b for b in view.sample(view.ledger.usable) if b is not backend]
    soon = tuned.FREE_SOON * tightest
    if sum([b.role is Role.PREFILL and b.backlog(now) < soon for b in others]) >= tuned.FREE_ENOUGH:
        return None
    is_full = backend.kv_used + job.context > tuned.SLICING_WATERMARK * backend.kv_capacity
    if is_full and not job.slicing.tokens:
        return None
    chunk, block = backend.latency.chunk_beside(backend.decode_sequences), backend.spec.block_size
    steps = max(int(tuned.PAUSE_EVERY * tightest / backend.full_step()), 1)
    end = (cached + steps * chunk) // block * block
    return end if cached < end < job.prompt_tokens - tuned.TIE_TOKENS else None

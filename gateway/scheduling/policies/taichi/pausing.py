"""Bind late within a prompt: a long prefill that can wait pauses, so that urgent ones can pass.

vLLM ends one prefill before it begins the next, so a long prompt would otherwise block its backend
for longer than a tight TTFT SLO.
"""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.types import Role


def pause_at(
    view: FleetView, job: Job, backend: Backend, cached: int, tightest: float, now: float
) -> int | None:
    """Where its next slice ends, or `None` to send all that is left.

    `tightest` is the tightest TTFT SLO of the requests that are here.
    """
    if not (job.slicing.may_go_on and backend.spec.caches_prefixes) or backend.spec.opaque:
        return None
    can_wait = job.wait.demoted or job.wait.latest_start - now > tuned.PAUSE_SLACK * tightest
    if job.generated or tightest == inf or not can_wait:
        return None
    if backend.decodes and not backend.latency.knows_chunk_size:
        return None  # Only a whole prefill beside streams can show a larger one.
    soon = tuned.URGENT_WAIT * tightest / (2 if job.slo.is_batch else 1)
    chunk, block = backend.latency.chunk_beside(backend.decode_sequences), backend.spec.block_size
    end = (cached + max(int(soon / backend.full_step()), 1) * chunk) // block * block
    if not cached < end < job.prompt_tokens - tuned.TIE_TOKENS:
        return None
    # Slices cost time, so only the last backend that an urgent prompt could turn to has them.
    others = [b for b in view.sample(view.ledger.usable) if b is not backend]
    if any(b.role is Role.PREFILL and b.backlog(now) < soon for b in others):
        return None
    is_full = backend.kv_used + job.context > tuned.SLICING_WATERMARK * backend.kv_capacity
    return None if is_full and not job.slicing.tokens else end

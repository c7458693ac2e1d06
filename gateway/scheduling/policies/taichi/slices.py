"""Sliced prefill: a prompt that the gate will not admit whole goes one step's worth at a time.

Each slice is a leg of its own, and finds the earlier ones in the backend's prefix cache. That
gives the gateway a chunk size for each request, where vLLM fixes one for all at its start.
"""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.moves import why_no_transfer
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.gate import Gate


class Slicer:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        # By backend: whether a stream there has a stall limit, and whether KV cannot leave it.
        # They are dear to find out for every job.
        self._needs: dict[tuple[Backend, bool], tuple[bool, bool]] = {}

    def forget(self) -> None:
        self._needs.clear()

    def pays(self, job: Job, backend: Backend, now: float) -> bool:
        """A hand-off spares the streams altogether, where slices would only spend their slack."""
        if job.slicing.tokens:
            return True
        if not backend.spec.caches_prefixes:
            return False
        key = backend, job.spec.can_hand_off
        if key not in self._needs:
            self._needs[key] = (
                any(stream.slo.stall < inf for stream in backend.decodes),
                bool(why_no_transfer(self._view, job, backend, now, capped=False)),
            )
        limits_stalls, cannot_hand_off = self._needs[key]
        # Slices would let a later turn begin away from its context, and compute all of it again.
        return limits_stalls or (cannot_hand_off and not job.turn.is_later)

    def next_end(
        self, gate: Gate, job: Job, backend: Backend, cached: int, now: float
    ) -> int | None:
        """Where the job's next slice on this backend ends, if it should get one now."""
        if not backend.decodes or not (job.slicing.tokens or _may_begin(job, backend)):
            return None
        latency, step = backend.latency, backend.decode_step()
        paid = latency.tokens_in_step(gate.affords(1, now), cached, backend.decode_sequences, step)
        spare = backend.tightest_tpot(step) - step
        even = max(
            tuned.SLICE_STEP * spare / latency.token_seconds(cached), 2 * tuned.SMALLEST_SLICE
        )
        block = backend.spec.block_size
        end = min(cached + int(min(paid, even)), job.prompt_tokens - block) // block * block
        return end if end - cached >= tuned.SMALLEST_SLICE else None


def _may_begin(job: Job, backend: Backend) -> bool:
    if backend.kv_used + job.context > tuned.SLICING_WATERMARK * backend.kv_capacity:
        return False
    running = [other for other, prefill in backend.prefills.items() if prefill.slice_end]
    # A late request's slices do not keep out one that is on time.
    others = [
        j for j in (*running, *backend.between_slices) if job.wait.demoted or not j.wait.demoted
    ]
    return len(others) < tuned.SLICED_AT_ONCE

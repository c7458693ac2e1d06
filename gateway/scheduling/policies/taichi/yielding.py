"""Batch work gives way: its running answers are cut when others need the room, and go on later."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Pause
from gateway.scheduling.fleet.moves import can_move
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.queue import TenantQueues
from gateway.scheduling.policies.taichi.room import watermark


def pauses(view: FleetView, queues: TenantQueues, now: float) -> list[Pause]:
    with_batch = [b for b in view.ledger.usable if b.batch_decodes]
    if not with_batch:
        return []
    held = _held_for_room(queues)
    roomiest = max(
        [b for b in with_batch if held and held.may_use(b.name)],
        key=lambda b: b.kv_capacity - b.kv_used + b.batch_kv,
        default=None,
    )
    return [
        pause
        for backend in with_batch
        for pause in _make_room(view, backend, held if backend is roomiest else None, now)
    ]


def _held_for_room(queues: TenantQueues) -> Job | None:
    for queue in queues.by_tenant.values():
        for line in queue.on_time, queue.late, queue.cold:
            for job in line.jobs[: tuned.LOOKAHEAD]:
                if job.wait.held_by == "room":
                    return job
    return None


def _make_room(view: FleetView, backend: Backend, held: Job | None, now: float) -> list[Pause]:
    """The newest go first, since they have the least to compute again if their KV is evicted."""
    if len(backend.decodes) == len(backend.batch_decodes) and not held:
        return []
    kv = backend.kv_used + (held.context if held else 0) - watermark(backend) * backend.kv_capacity
    slots = backend.sequences + backend.foreign + bool(held) - backend.max_sequences
    found: list[Pause] = []
    for job in reversed(backend.batch_decodes):
        if kv <= 0 and slots <= 0:
            break
        is_leaving = now - job.last_moved < tuned.ASK_AGAIN
        # One that has had its longest wait would start again at once.
        if is_leaving or (can_move(view, job) and now < job.wait.longest_until):
            kv, slots = kv - job.context, slots - job.spec.sequences
            if not is_leaving:
                job.last_moved = now
                found.append(Pause(job))
    return found

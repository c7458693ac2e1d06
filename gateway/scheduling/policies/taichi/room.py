"""Whether a backend has the KV and the slot for one more request."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend


def watermark(backend: Backend) -> float:
    """The share of KV above which a backend takes nothing new, and soon starts to shed streams.

    Streams grow and end at random, so their KV swings with their length and with the root of
    their number. A few long ones need far more room than many short ones.
    """
    if not backend.decodes:
        return tuned.KV_WATERMARK
    length = next(iter(backend.decodes)).peers.remaining(0, 0.5)
    swing = tuned.SWING * length * len(backend.decodes) ** 0.5 / backend.kv_capacity
    return float(max(min(tuned.KV_WATERMARK, 1 - swing), tuned.LOWEST_WATERMARK))


def has_room(view: FleetView, job: Job, backend: Backend, yields: bool) -> bool:
    """Work that `yields` leaves some for others."""
    if job.slicing.backend == backend.name:
        return True  # It was booked with its first slice.
    tokens = job.context
    if tokens > backend.kv_capacity:
        if any(tokens <= b.kv_capacity for b in view.candidates(job)):
            return False
        tokens = 0  # No wait would make room. The backend refuses it, or takes it in parts.
    if yields and not backend.has_room_to_spare(tokens, tuned.YIELDING_WATERMARK):
        return False
    return backend.has_room(tokens, watermark(backend))

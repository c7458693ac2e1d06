"""A turn that starts away from its context fetches it, if that is quicker than computing it."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.load.links import Links


def pullable(links: Links, job: Job, source: Backend, target: Backend, now: float) -> int:
    """The tokens that the target would have after a pull, or 0 if it would not pay."""
    if not (source.up and links.works(source, target, now)):
        return 0
    theirs, ours = source.cached_tokens(job), target.cached_tokens(job)
    if theirs - ours <= tuned.TIE_TOKENS:
        return 0
    # Where exports have been seen to compute their context again, so would this one.
    missed = source.latency.export_miss * source.prefill_seconds(job, 0)
    fetch = source.backlog(now) + 2 * source.decode_step() + target.latency.transfer(theirs - ours)
    saved = target.prefill_seconds(job, ours) - target.prefill_seconds(job, theirs)
    return theirs if fetch + missed < saved else 0

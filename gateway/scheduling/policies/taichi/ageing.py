"""How long a request may wait: until it may go first, and until it starts at any cost."""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.types import QUEUE_TIMEOUT


def overdue_at(job: Job, max_wait: float) -> float:
    if job.slo.ttft == inf:
        return job.arrived + max_wait
    late_from = max(job.wait.latest_start, job.arrived)
    return min(late_from + tuned.OVERDUE_SLOS * job.ttft_slo, job.arrived + max_wait)


def longest_until(job: Job, among_sessions: bool, is_cold: bool = False) -> float:
    slo = job.slo
    if slo.longest_wait is not None:
        seconds = slo.longest_wait * (job.ttft_slo if slo.longest_wait_is_multiple else 1.0)
    else:
        # Near capacity every request waits this long, so a longer bound would only be a worse tail.
        # But a turn that went anywhere so soon would evict a context, and make another turn cold.
        is_bounded = slo.auto_ttft and not among_sessions
        seconds = job.ttft_slo if is_bounded else inf
    if is_cold:
        seconds = min(seconds, tuned.COLD_BOUND * min(slo.longest_queued, QUEUE_TIMEOUT))
    return job.arrived + seconds

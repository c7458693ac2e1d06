"""Finds the SLOs that the fleet could not meet even with nothing else to do."""

from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.snapshot import Unmeetable


def unmeetable(jobs: list[Job], backends: list[Backend]) -> list[Unmeetable]:
    """Judges each class by the median of its recent requests, on the quickest backend.

    A turn need compute only what it adds to its session.
    """
    models = [b.latency for b in backends if b.latency.learned]
    if not models:
        return []
    found = []
    for name in sorted({job.slo.name for job in jobs}):
        own = [job for job in jobs if job.slo.name == name]
        job = sorted(own, key=lambda j: j.added_tokens)[len(own) // 2]
        tokens, added = job.prompt_tokens, min(job.added_tokens, job.prompt_tokens)
        step = min(m.decode_step(1, tokens) for m in models)
        prefill = min(m.prefill(added, tokens - added, 0, m.decode_step(0, 0)) for m in models)
        if prefill > job.ttft_slo:
            found.append(Unmeetable(name, "ttft", job.ttft_slo, prefill))
        if step > job.slo.tpot:
            found.append(Unmeetable(name, "tpot", job.slo.tpot, step))
    return found

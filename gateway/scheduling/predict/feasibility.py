"""Finds the SLOs that the fleet could not meet even with nothing else to do."""

from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.snapshot import IdleTimes, Unmeetable

# A prompt that adds no more tokens than this is not called long.
_SHORT_PROMPT = 1000
_UNTIMED_MARGIN = 3.0
_BACKENDS_WEIGHED = 8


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
        job = sorted(own, key=lambda j: j.turn.added_tokens)[len(own) // 2]
        tokens, added = job.prompt_tokens, min(job.turn.added_tokens, job.prompt_tokens)
        step = min(m.decode_step(1, tokens) for m in models)
        prefill = min(m.prefill(added, tokens - added, 0, m.decode_step(0, 0)) for m in models)
        if prefill > job.ttft_slo:
            found.append(Unmeetable(name, "ttft", job.ttft_slo, prefill))
        if step > job.slo.tpot:
            found.append(Unmeetable(name, "tpot", job.slo.tpot, step))
    return found


def idle_times(job: Job, backends: list[Backend]) -> IdleTimes:
    backends = backends[:: len(backends) // _BACKENDS_WEIGHED + 1]
    timed = [backend.latency for backend in backends if backend.latency.learned]
    if not (models := timed or [backend.latency for backend in backends]):
        return IdleTimes()
    added = min(job.turn.added_tokens, job.prompt_tokens - job.hit.tokens)
    had = job.prompt_tokens - added

    def prefill(tokens: int) -> float:
        return min([m.prefill(max(tokens, 1), had, 0, m.decode_step(0, 0)) for m in models])

    step = min([model.decode_step(1, job.prompt_tokens) for model in models])
    margin = 1.0 if timed else _UNTIMED_MARGIN
    return IdleTimes(prefill(added), prefill(min(added, _SHORT_PROMPT)), step, margin)

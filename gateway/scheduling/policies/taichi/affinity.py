"""Follow the prefix: a request waits for the backend that holds it, while its slack allows."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.warmth import opens_a_large_session


def worth_trying(
    view: FleetView, job: Job, candidates: list[Backend], open_backends: list[Backend], now: float
) -> list[tuple[Backend, int]]:
    """The open backends that the job should take now, best first, with its cached tokens there."""
    if job.slicing.tokens:
        return [(b, b.cached_tokens(job)) for b in open_backends]
    if job.spec.is_adapter:
        # Spread over every backend, one adapter would leave no slot for the next.
        open_backends = sorted(open_backends, key=lambda b: job.spec.model not in b.adapters)
    cached = (
        {b: view.will_have(job, b, now) for b in candidates}
        if job.spec.prefix and open_backends
        else {}
    )
    best = max(cached.values(), default=0)
    if not best:
        return [(b, 0) for b in open_backends]
    if opens_a_large_session(view, job, open_backends[0]):
        # What it shares with others is computed once on each backend, but its growth lasts.
        return [(b, cached[b]) for b in sorted(open_backends, key=lambda b: -cached[b])]
    near = best - max(tuned.TIE_TOKENS, tuned.TIE_SHARE * (job.prompt_tokens - best))
    holders = [b for b in open_backends if cached[b] >= near]
    others = [b for b in open_backends if cached[b] < near]
    if best >= tuned.REUSE_TO_PIN * job.prompt_tokens:
        # It will decode where it starts, and so will its later turns: roles do not matter.
        holders.sort(key=Backend.decode_step)
        others.sort(key=Backend.decode_step)
        if job.wait.latest_start - now > job.ttft_slo / 2:
            lightest = min([b.decode_step() for b in candidates if cached[b] >= near])
            holders = [b for b in holders if b.decode_step() < tuned.LIGHT_HOLDER * lightest]
    if job.spec.can_pull and now - job.arrived > tuned.PULL_AFTER * job.ttft_slo:
        cached |= {b: view.pulled(job, b, now) or cached[b] for b in others}
    if others and now >= _patience_ends(job, others[0], cached[others[0]]):
        holders += others
    elif job.wait.is_cold:
        # What is left of its context is not worth a wait while a backend has no session at all.
        holders += [b for b in others if b.name not in view.sessions.on_backend]
    return [(b, cached[b]) for b in holders]


def _patience_ends(job: Job, elsewhere: Backend, cached: int) -> float:
    seconds = elsewhere.prefill_seconds(job, cached)
    patience = job.arrived + tuned.PREFIX_PATIENCE * seconds
    steps = tuned.ELSEWHERE_STEPS * elsewhere.decode_step()
    last_chance = job.deadline - tuned.ELSEWHERE_MARGIN * seconds - steps
    return patience if job.wait.demoted or last_chance < job.arrived else min(patience, last_chance)

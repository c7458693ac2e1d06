"""Follows the answers that come in one piece, by prediction, and learns from how they end."""

from dataclasses import dataclass, replace

from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend, Prefill, StepCount
from gateway.scheduling.load.ledger import Ledger

_LEAST_RATIO = 0.3


@dataclass(slots=True)
class _Leg:
    backend: Backend
    # None if it was handed off.
    prefill: Prefill | None
    # Its backend's count when it was taken to begin decoding.
    began: StepCount | None = None


class Unseen:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._legs: dict[Job, _Leg] = {}
        # When each one's prefill or landing should end.
        self._due: dict[Job, float] = {}

    def __bool__(self) -> bool:
        return bool(self._due or self._ledger.with_unseen)

    def expect(self, job: Job, now: float) -> None:
        """It has been sent the leg that will bring its answer."""
        if not job.spec.observed:
            backend = self._ledger.backends[job.backend]
            landing = job.stage is Stage.LANDING
            wait = backend.landing_seconds(job.context, now) if landing else backend.backlog(now)
            self._due[job], self._legs[job] = now + wait, _Leg(backend, backend.prefills.get(job))

    def advance(self, now: float) -> None:
        for backend in self._ledger.with_unseen:
            backend.count_steps(now)
        for job in [job for job, due in self._due.items() if due <= now]:
            del self._due[job]
            if job.stage is not Stage.DECODING:
                self._ledger.start_decode(job, now)
            self._legs[job].began = replace(self._legs[job].backend.counted)

    def forget(self, job: Job) -> None:
        self._due.pop(job, None)
        self._legs.pop(job, None)

    def completed(self, job: Job, now: float) -> None:
        """Its length shows how far off the predictions were. Streams would show that better."""
        leg = self._legs.get(job)
        if not (leg and job.generated) or len(leg.backend.decodes) > leg.backend.unseen:
            return
        backend, prefill, counted = leg.backend, leg.prefill, leg.backend.counted
        backend.count_steps(now)
        began, step, later_tokens = leg.began or counted, backend.decode_step(), job.length - 1
        if bare_steps := counted.bare_steps - began.bare_steps:
            step = (counted.bare_seconds - began.bare_seconds) / bare_steps
        steps = counted.steps - began.steps
        # Steps that were counted and never came took their share of its time.
        each = (now - began.until) / steps if steps > later_tokens else step
        error = (steps - later_tokens) * each - max(self._due.get(job, now) - now, 0.0)
        decoding, own = later_tokens * step, prefill.seconds if prefill else 0.0
        # Nothing shows which prediction was off, so the one that was most of its time is blamed.
        if prefill and own > decoding:
            if not job.hit.tokens:
                ratio = 1 + error / (own + decoding + counted.busy - began.busy)
                backend.latency.saw_prefills(prefill.work, own * max(ratio, _LEAST_RATIO))
        elif later_tokens:
            # Until a prefill has been timed, its prediction follows the step's.
            follows = 0.0 if backend.latency.samples[1] else own + counted.busy - began.busy
            ratio = 1 + error / (decoding + follows)
            backend.latency.saw_decode_step(*backend.step_load(), step * max(ratio, _LEAST_RATIO))

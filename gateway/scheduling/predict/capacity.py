"""How many backends the present load needs, for an autoscaler.

The load is priced from the requests alone, never from how full the backends happen to be, so the
figure does not depend on the size of the fleet and goes on rising in overload. How full a fleet
may be before it misses depends on more than can be modelled, so that is learned from its misses.
"""

from math import exp, inf
from statistics import harmonic_mean

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.load.ledger import Ledger

_MEMORY = 60.0
# The first few requests after a start are not a rate yet.
_SHORTEST_SPAN = 10.0
_ANSWERS_REMEMBERED = 300
# Arrivals are random, so a fleet at its goodput is not quite full.
_FULL = 0.92
# Misses in a fleet that is emptier than this have some other cause than its size.
_LEAST_FULL = 0.5
_MISSES_ALLOWED, _FEWEST_MISSES = 0.1, 5
# A fleet that misses is taken to be this much too small, and that is slowly forgotten.
_STEP, _FORGET_AFTER = 1.1, 3600.0
# After a shortage, the queue that it left is given this long to clear.
_CLEARING = 300.0
# Misses show a rise in load before its average does, so a lesson is revised for this long.
_REVISING = 3 * _MEMORY
# The share of its KV and of its sequences that a backend can keep in use.
_USABLE = 0.9


class Capacity:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._updated: float | None = None
        # Decaying sums: of time, of arrivals, and of their prefills' seconds with nothing cached.
        self._span = self._arrivals = self._asked = 0.0
        # The same seconds for those that started; what caches left of them; and of that, what
        # could not be handed off.
        self._started = self._computed = self._pinned = 0.0
        # Seconds of bare steps that TPOT SLOs ask for, for each second of other work beside them.
        self._pacing = self._paced_span = 0.0
        # Means over recent answers: their tokens, and the KV tokens read in making them.
        self._answers, self._tokens, self._reads = 0, 0.0, 0.0
        self._full, self._short_at = _FULL, -inf
        self._judged = self._missed = 0.0
        # When the fleet was last found too small, its size then, and `_full` before that.
        self._lesson = -inf, 1, _FULL

    def arrived(self, job: Job) -> None:
        if usable := self._ledger.usable:
            self._asked += _prefill_seconds(usable[job.id % len(usable)], job.prompt_tokens, 0)
            self._arrivals += 1

    def started(self, job: Job) -> None:
        backend = self._ledger.backends.get(job.backend)
        if backend and (prefill := backend.prefills.get(job)):
            seconds = whole = _prefill_seconds(backend, job.prompt_tokens, 0)
            if prefill.cached:
                seconds = _prefill_seconds(backend, job.context - prefill.cached, prefill.cached)
            self._started += whole
            self._computed += seconds
            self._pinned += 0.0 if job.spec.can_hand_off and backend.spec.exports else seconds
            step = backend.latency.decode_step(1, job.prompt_tokens)
            ttft = (
                backend.prefill_seconds(job, prefill.cached)
                if prefill.slice_end
                else prefill.seconds
            )
            job.could_meet_slo = ttft < job.ttft_slo and step < job.slo.tpot

    def ended(self, job: Job) -> None:
        if job.generated:
            self._answers = min(self._answers + 1, _ANSWERS_REMEMBERED)
            reads = job.generated * (job.prompt_tokens + job.length / 2)
            self._tokens += (job.generated - self._tokens) / self._answers
            self._reads += (reads - self._reads) / self._answers

    def judged(self, job: Job, met: bool) -> None:
        if job.could_meet_slo and job.arrived > self._short_at + _CLEARING:
            self._judged += 1
            self._missed += not met

    def update(self, now: float) -> None:
        seconds = now - (now if self._updated is None else self._updated)
        if self._updated is not None and seconds < 1.0:
            return
        keep, self._updated = exp(-seconds / _MEMORY), now
        self._span = self._span * keep + _MEMORY * (1 - keep)
        self._arrivals *= keep
        self._asked *= keep
        self._started *= keep
        self._computed *= keep
        self._pinned *= keep
        self._sample_pacing(keep)
        self._full = _FULL + (self._full - _FULL) * exp(-seconds / _FORGET_AFTER)
        self._learn_from_misses(now)

    def backends_needed(self) -> float:
        usable = self._ledger.usable
        # Running streams need their KV, even before any has ended to show how long they are.
        held = sum([(b.decode_kv + min(b.kv_correction, 0.0)) / b.kv_capacity for b in usable])
        return max(self._load() / self._full, held / _USABLE)

    def _sample_pacing(self, keep: float) -> None:
        busy = [b for b in self._ledger.usable if b.decodes]
        pacing = 0.0
        for backend in busy:
            bare = backend.latency.decode_step(0, 0)
            pace = max(backend.tightest_tpot(above=bare), 1.25 * bare)
            pacing += bare / (pace - bare) * backend.decode_kv
        self._pacing = self._pacing * keep + pacing
        self._paced_span = self._paced_span * keep + sum([b.decode_kv for b in busy])

    def _learn_from_misses(self, now: float) -> None:
        load, backends = self._load(), len(self._ledger.usable)
        missing = self._missed >= max(_FEWEST_MISSES, _MISSES_ALLOWED * self._judged)
        if missing and load > _LEAST_FULL * backends > 0:
            self._lesson = now, backends, self._full
        learned_at, too_few, before = self._lesson
        if now - learned_at < _REVISING:
            self._full = min(before, max(load / too_few / _STEP, _LEAST_FULL))
        if load > self._full * backends:
            self._short_at, self._judged, self._missed = now, 0.0, 0.0
        elif self._judged > _ANSWERS_REMEMBERED:
            self._judged, self._missed = self._judged / 2, self._missed / 2

    def _load(self) -> float:
        """In backends that are never idle."""
        backends = self._ledger.usable or list(self._ledger.backends.values())
        loads = [self._load_on(b) for b in backends[:: len(backends) // tuned.FEW + 1]]
        return harmonic_mean(loads) if loads else 0.0

    def _load_on(self, backend: Backend) -> float:
        latency, span = backend.latency, max(self._span, _SHORTEST_SPAN)
        asked = self._asked / span
        prefill = asked * self._computed / self._started if self._started else asked
        pinned = asked * self._pinned / self._started if self._started else 0.0
        tokens, reads = self._tokens * self._arrivals / span, self._reads * self._arrivals / span
        bare = latency.decode_step(0, 0)
        decode = latency.decode_step(tokens, reads) - bare
        # Each step also has a fixed cost, and there must be enough steps for three things: for
        # KV and for slots to come free as fast as they are asked for, and for the TPOT SLOs.
        steps = max(reads / backend.kv_capacity, tokens / backend.max_sequences) / _USABLE
        paced = (decode + pinned) * self._pacing / max(self._paced_span, 1.0)
        # In a full step, that cost gives way to the arithmetic for the answers' tokens.
        arithmetic = tokens * (latency.prefill(1, 0, 0, 0) - latency.prefill(0, 0, 0, 0))
        return prefill + decode + max(bare * steps, paced, arithmetic)


def _prefill_seconds(backend: Backend, tokens: int, cached: int) -> float:
    return backend.latency.prefill(tokens, cached, 0, backend.latency.decode_step(0, 0))

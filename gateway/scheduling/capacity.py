"""How many backends the present load needs, for an autoscaler."""

from math import exp

from gateway.scheduling.job import Job
from gateway.scheduling.ledger import Ledger

_MEMORY = 30.0
# Arrivals are random, so a fleet at its goodput is not quite full.
_FULL = 0.85


class Capacity:
    """It counts what is asked for, not what is served, so it goes on rising in overload."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Decaying sums: predicted prefill seconds, requests that came, and those that started.
        self._prefill = self._arrivals = self._starts = 0.0
        self._decode = self._span = 0.0
        self._updated: float | None = None

    def arrived(self, job: Job) -> None:
        if usable := self._ledger.usable:
            backend = usable[job.id % len(usable)]
            cached = backend.cached_tokens(job)
            # In a full step, an answer's token takes as much arithmetic as a prompt's.
            tokens = job.prompt_tokens - cached + job.peers.remaining(0, 0.5)
            self._prefill += backend.latency.prefill(tokens, cached, 0, 0.0)
            self._arrivals += 1

    def started(self) -> None:
        self._starts += 1

    def update(self, now: float) -> None:
        seconds = now - (now if self._updated is None else self._updated)
        keep, self._updated = exp(-seconds / _MEMORY), now
        self._prefill *= keep
        self._arrivals *= keep
        self._starts *= keep
        self._span = self._span * keep + _MEMORY * (1 - keep)
        self._decode = self._decode * keep + _MEMORY * (1 - keep) * self._decode_load()

    def backends_needed(self) -> float:
        span = max(self._span, 1.0)
        # Streams would be that many more if every request had been started.
        unserved = min(max(self._arrivals / max(self._starts, 1.0), 1.0), 4.0)
        return (self._prefill + self._decode * unserved) / span / _FULL

    def _decode_load(self) -> float:
        """In backends: each stream's share of a step, or of KV or sequences if that is more."""
        load = 0.0
        for backend in self._ledger.usable:
            if backend.decodes:
                idle = backend.latency.decode_step(0, 0)
                pace = max(backend.tightest_tpot(), 1.5 * idle)
                by_time = (backend.decode_step() - idle) / (pace - idle)
                by_kv = backend.decode_kv / backend.kv_capacity
                by_sequences = len(backend.decodes) / backend.spec.max_sequences
                # Prefills use the time that streams leave, but not their KV.
                load += max(by_time, max(by_kv, by_sequences) - self._prefill_share())
        return load

    def _prefill_share(self) -> float:
        return self._prefill / max(self._span, 1.0) / len(self._ledger.usable)

"""Flowing roles: the decode-heavy set is the fewest backends that could hold every decode."""

from math import exp, inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.types import Role


class Roles:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self._last_needed: float | None = None
        # Shares of recent arrivals.
        self._born_late = self._with_own_tpot = 0.0
        # Sums that decay: of their prefills' seconds, and of time.
        self._prefills = self._span = 0.0
        self._updated = -inf

    def arrived(self, job: Job, prefill: float) -> None:
        self._born_late += ((prefill > job.ttft_slo) - self._born_late) / tuned.BORN_LATE_MEMORY
        self._with_own_tpot += (
            (not job.slo.auto_tpot) - self._with_own_tpot
        ) / tuned.BORN_LATE_MEMORY
        self._prefills += prefill

    def update(self, now: float, any_is_late: bool) -> None:
        usable = self._view.ledger.usable
        if self._updated > -inf:
            kept = exp((self._updated - now) / tuned.PREFILL_MEMORY)
            self._prefills *= kept
            self._span = self._span * kept + tuned.PREFILL_MEMORY * (1 - kept)
        self._updated = now
        if not self._view.ledger.jobs or self._last_needed is None:
            self._last_needed = now  # An idle fleet keeps the roles that it has.
        pace = _tightest_pace(usable)
        slow = _slow_ones(usable)
        backends = sorted(usable, key=lambda b: (b in slow, b.decode_rank()))
        # Ranks that step together share a role: none of them is spared another's prefill.
        backends = list(dict.fromkeys(r for b in backends for r in b.ranks if r.usable))
        current = sum(b.role is Role.DECODE for b in backends)
        wanted = self._view.tuning.decoders_of(len(backends))
        if wanted is None:
            to_spare = 0 if any_is_late else self._to_spare(len(backends))
            wanted = max(self._needed(backends, pace), to_spare)
            while wanted < len(backends) and backends[wanted] in backends[wanted - 1].ranks:
                wanted += 1
            if wanted >= current:
                self._last_needed = now
            elif now - self._last_needed < tuned.SHRINK_AFTER:
                wanted = current
        for rank, backend in enumerate(backends):
            backend.role = Role.DECODE if rank < wanted else Role.PREFILL

    def _to_spare(self, backends: int) -> int:
        """Nobody agreed to slow tokens by an automatic SLO, so streams get what prefills leave."""
        if not self._prefills or self._with_own_tpot > 1 / tuned.BORN_LATE_MEMORY / 2:
            return 0
        busy = self._prefills / max(self._span, 1.0)
        return backends - max(round(busy / tuned.PREFILLERS_BUSY), 1)

    def _needed(self, backends: list[Backend], pace: float) -> int:
        # Batch work can decode beside any prefill, so it needs no backend that is spared them.
        decodes = sum([b.decode_sequences for b in backends])
        decodes -= sum([job.spec.sequences for b in backends for job in b.batch_decodes])
        if decodes and (pace == inf or self._born_late > 0.5):
            return len(backends)  # Do no harm: packing streams would only slow them.
        kv_read = sum([b.decode_kv - b.batch_kv for b in backends])
        kv_held = kv_read + sum([min(b.kv_correction, 0.0) for b in backends])
        held = 0.0
        for count, backend in enumerate(backends, 1):
            latency = backend.latency
            idle = latency.decode_step(0, 0)
            # The share of all decodes that would fit here, under each of the three limits.
            held += min(
                max(pace - idle, 0.0) / max(latency.decode_step(decodes, kv_read) - idle, 1e-9),
                tuned.DECODER_FULL * backend.kv_capacity / max(kv_held, 1),
                tuned.DECODER_FULL * backend.max_sequences / max(decodes, 1),
            )
            if held >= 1:
                return count
        return len(backends)


def _slow_ones(backends: list[Backend]) -> set[Backend]:
    """They come last: a slow GPU's bare step leaves little of the TPOT SLO for holding streams."""
    seconds = {b: b.latency.prefill(2048, 0, 0, 0.0) for b in backends if b.latency.learned}
    quickest = min(seconds.values(), default=0.0)
    return {backend for backend, each in seconds.items() if each > tuned.SLOW_GPU * quickest}


def _tightest_pace(backends: list[Backend]) -> float:
    """Of the TPOT SLOs that are worth guarding."""
    return min([b.tightest_tpot(b.tightest_guarded()) for b in backends], default=inf)

"""The slack gate: a prefill may run beside decodes only if they have banked time to pay for it.

This is TaiChi's latency shifting. TPOT is a mean, so a stream that has run ahead of its SLO can
sit through slow steps, and one that falls behind misses only if it ends before it catches up.
"""

from math import inf

from gateway.scheduling.backend import Backend
from gateway.scheduling.view import FleetView

# A stream is credited with the tokens that all but this share of its class will still produce.
CREDIT_QUANTILE = 0.05
# Beyond this chance of missing, a stream is not worth holding prefills for.
LOST_QUANTILE = 0.9


class Gate:
    """One backend's guarded streams, reduced to the one with least slack for each TPOT SLO."""

    def __init__(self, view: FleetView, backend: Backend, now: float) -> None:
        self._view, self._backend = view, backend
        self._step = step = backend.decode_step()
        # pace -> the moment at which the neediest stream of that pace runs out of slack
        self._due: dict[float, float] = {}
        self._stall_limit = inf
        bare_step = backend.latency.decode_step(1, 0)
        for job in backend.decodes:
            slo, first_token = job.slo, job.first_token
            if slo.tpot == inf or slo.tpot <= bare_step or job.paused or not job.observed:
                continue
            if first_token is None:
                first_token = now  # Its hand-off dropped the first token; the next is due.
            if first_token > job.arrived + slo.ttft:
                continue
            pace = job.pace
            due = first_token + pace * max(job.generated - 1, 0)
            if slo.stall < self._stall_limit:
                self._stall_limit = slo.stall
            if due >= self._due.get(pace, inf):
                continue
            outputs, gain = view.outputs[slo.name], max(pace - step, 0.0)
            if due < now - 4 * step:
                hope = max(outputs.remaining(job.generated, LOST_QUANTILE), job.generated, 20)
                if due + gain * hope < now - 4 * step:
                    continue
            due += gain * outputs.remaining(job.generated, CREDIT_QUANTILE)
            if due < self._due.get(pace, inf):
                self._due[pace] = due

    def admits(self, tokens: int, seconds: float, now: float) -> bool:
        if not self._due:
            return True
        backend = self._backend
        decodes = len(backend.decodes)
        steps = backend.latency.steps(tokens, decodes)
        if seconds / steps > self._stall_limit:
            return False
        # The step that is running ends first, and it too brings each stream a token.
        end = now + backend.wait(now) + seconds
        return all(end <= due + (steps + 1) * pace for pace, due in self._due.items())

"""The slack gate: a prefill may run beside decodes only if they have banked time to pay for it.

This is TaiChi's latency shifting. TPOT is a mean, so a stream that has run ahead of its SLO can
sit through slow steps, and one that falls behind misses only if it ends before it catches up.
"""

from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.policies.taichi.lateness import Lateness

# A backend, whether streams that have missed are guarded too, and the risk that streams run.
_Kind = tuple[Backend, bool, float]


class Gate:
    """The streams that a prefill would slow, reduced to the neediest for each TPOT SLO."""

    def __init__(
        self,
        backend: Backend,
        unguarded: frozenset[str],
        now: float,
        guards_late: bool = False,
        risk: float = tuned.CREDIT_QUANTILE,
    ) -> None:
        self._backend, self._guards_late = backend, guards_late
        self._risk = risk
        self._step = max([rank.decode_step() for rank in backend.ranks])
        # pace -> the moment at which the neediest stream of that pace runs out of slack
        self._due: dict[float, float] = {}
        self._landing_due = self.stall_limit = inf
        tightest = backend.tightest_guarded()
        for rank in backend.ranks:
            for job in rank.decodes:
                is_guarded = tightest < job.slo.tpot < inf and not job.paused
                if is_guarded and job.spec.tenant not in unguarded:
                    self._guard(job, rank, now)

    def _guard(self, job: Job, rank: Backend, now: float) -> None:
        first_token = now if job.first_token is None else job.first_token
        pace, generated, landing = job.pace, job.length, job.stage is Stage.LANDING
        if not (job.spec.observed or landing):
            generated = 1 + int(tuned.UNSEEN_TRUST * (rank.counted.steps - job.first_step))
        if landing and job.first_token is None and now < job.deadline:
            self._landing_due = min(self._landing_due, job.deadline - 2 * self._step)
        if not job.spec.streamed:
            first_token = job.deadline  # Only its end counts, so one SLO's slack is the other's.
        elif first_token > job.deadline:
            if not self._guards_late:
                return
            first_token = job.deadline  # It makes up its lateness before it has time to spare.
        due = first_token + pace * (generated - 1 if generated else 0)
        if job.slo.stall < self.stall_limit:
            self.stall_limit = job.slo.stall
        if due >= self._due.get(pace, inf) and not landing:
            return
        gain = max(pace - self._step, 0.0)
        if not self._guards_late and due + pace < now:
            hope = max(job.peers.remaining(generated, tuned.LOST_QUANTILE), generated)
            if due + gain * hope < now:
                return
        to_come = job.peers.remaining(generated, self._risk)
        if landing:  # It gets no token until the prefill is over.
            self._landing_due = min(self._landing_due, due + max(gain * to_come, pace))
        else:  # The prefill's own steps use up the first of those tokens.
            due += gain * max(to_come - 2, 0)
            self._due[pace] = min(due, self._due.get(pace, inf))

    def affords(self, steps: int, now: float) -> float:
        """The longest prefill of that many steps that its streams could pay for now."""
        end = self._landing_due
        for pace, due in self._due.items():
            # The running step and the planned one end first, and each brings a token too.
            end = min(end, due + (steps + 2) * pace)
        return min(end - now - self._backend.wait(now), steps * self.stall_limit)

    def admits(self, tokens: int, seconds: float, now: float) -> bool:
        backend = self._backend
        steps = backend.latency.steps(tokens, backend.decode_sequences)
        return seconds <= self.affords(steps if backend.spec.decodes_in_prefill else 1, now)


class Gates:
    def __init__(self, view: FleetView, lateness: Lateness) -> None:
        self._view, self._lateness = view, lateness
        # Each with what it was built for. Any token, arrival or departure changes a backend's KV.
        self._built: dict[_Kind, tuple[tuple[int, frozenset[str]], Gate]] = {}
        # Of one pass over a tenant's queue.
        self._unguarded: frozenset[str] = frozenset()
        self._smallest_refused: dict[_Kind, int] = {}

    def forget(self) -> None:
        self._built.clear()

    def begin_pass(self, over_share: bool) -> None:
        """The streams of a tenant over its share hold back nobody's prefills but its own."""
        self._unguarded = frozenset() if over_share else self._view.shares.over_share
        self._smallest_refused.clear()

    def of(self, backend: Backend, job: Job, now: float) -> Gate:
        return self._of_kind(self._kind(backend, job, now), now)

    def admit(self, job: Job, backend: Backend, cached: int, now: float) -> bool:
        if not backend.decodes and len(backend.ranks) == 1:
            return True
        tokens, kind = job.context - cached, self._kind(backend, job, now)
        if tokens >= self._smallest_refused.get(kind, tokens + 1):
            return False
        if self._of_kind(kind, now).admits(tokens, backend.prefill_seconds(job, cached), now):
            return True
        self._smallest_refused[kind] = tokens
        return False

    def _kind(self, backend: Backend, job: Job, now: float) -> _Kind:
        """The streams run more of a risk for a request as its own time runs out."""
        if job.slo.is_batch:
            # A stream that has missed is past saving, but still worth more than batch work.
            return backend, True, 0.0
        waited, slack = now - job.arrived, job.wait.latest_start - job.arrived
        if not self._lateness.has_capacity:
            # Late requests would take whatever slack the others were too careful to use.
            return backend, False, tuned.CREDIT_QUANTILE
        if waited < tuned.STRICT_FOR * slack:
            return backend, False, 0.0
        # With no hand-off every backend has young streams, which may never bank enough.
        if waited > slack and not backend.spec.exports:
            return backend, False, tuned.LATE_RISK
        return backend, False, tuned.CREDIT_QUANTILE

    def _of_kind(self, kind: _Kind, now: float) -> Gate:
        backend, guards_late, risk = kind
        state = sum([rank.decode_kv for rank in backend.ranks]), self._unguarded
        built = self._built.get(kind)
        if built is None or built[0] != state:
            gate = Gate(backend, self._unguarded, now, guards_late, risk)
            built = self._built[kind] = state, gate
        return built[1]

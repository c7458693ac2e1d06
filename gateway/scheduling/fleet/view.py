"""Everything that a policy may look at, and the way for it to start a prefill."""

from collections.abc import Container
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Start
from gateway.scheduling.fleet.pulls import pullable
from gateway.scheduling.fleet.sampling import Sampler
from gateway.scheduling.fleet.shares import Shares
from gateway.scheduling.fleet.warming import WarmUp
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.load.ledger import Ledger
from gateway.scheduling.load.links import Links
from gateway.scheduling.predict.auto_slos import AutoSlos
from gateway.scheduling.predict.capacity import Capacity
from gateway.scheduling.predict.outputs import OutputLengths
from gateway.scheduling.prefixes import index
from gateway.scheduling.prefixes.sessions import RecentShare, Sessions
from gateway.scheduling.types import Role, Slo, Tuning

# Clients can ask for any SLO, so only the most recently used are remembered.
_MOST_SLOS = 128
_MOST_CACHED_LISTS = 1024
_MOST_HOLDERS = 3


class FleetView:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.ledger = Ledger()
        self.sampler = Sampler(self.ledger)
        self.sample = self.sampler.sample
        self.links = Links()
        self.shares = Shares()
        self._prefixes = index.PrefixIndex()
        self.sessions = Sessions(self._prefixes)
        # Of prompt tokens: those found cached in large contexts. It also sees turns that are not
        # known as such, as when each prompt rewrites the end of the one before.
        self._reused = RecentShare(tuned.REUSE_MEMORY)
        self._all_take_new_sessions = True
        self.capacity = Capacity(self.ledger)
        self.auto_slos = AutoSlos()
        self.warm_up = WarmUp(self.ledger)
        self.transfer_cap = inf
        # False while an elder replica sets them.
        self.sets_roles = True
        self._outputs: dict[tuple[str, float], OutputLengths] = {}
        # By the id of a job's `eligible`, which the entry keeps alive: all, and those not on trial.
        self._usable: dict[int, tuple[Container[str] | None, list[Backend], list[Backend]]] = {}

    def fleet_changed(self) -> None:
        self._usable.clear()
        marks = index.MARKS_PER_BACKEND * min(len(self.ledger.backends), index.MOST_BACKENDS)
        self._prefixes.size = max(marks, index.MOST_MARKS)
        self._all_take_new_sessions = all(b.spec.takes_new_sessions for b in self.ledger.usable)
        self.shares.weights = self.tuning.weights
        cap = self.tuning.transfer_cap_tokens
        fleet_kv = sum(b.kv_capacity for b in self.ledger.usable)
        self.transfer_cap = tuned.TRANSFER_SHARE * fleet_kv if cap is None else float(cap)

    def start(
        self,
        job: Job,
        backend: Backend,
        reason: str,
        why_pinned: str | None,
        now: float,
        slice_end: int | None = None,
    ) -> Start:
        """Books a prefill, so that the next choice sees it. Unless pinned, it hands off."""
        cached, wait = backend.cached_tokens(job), backend.wait(now)
        pulled = self.pulled(job, backend, now)
        if not job.started:
            job.hit.tokens, job.hit.was_pulled = max(cached, pulled), bool(pulled)
            job.hit.why_cold = self._why_cold(job)
            if not job.slo.is_batch:
                found = job.hit.tokens * backend.is_large(job.hit.tokens)
                self._reused.add(found, job.prompt_tokens)
        self.ledger.start_prefill(job, backend, max(cached, pulled), now, slice_end)
        self.started(job)
        prefill = backend.prefills[job]
        seconds = wait + backend.latency.load(prefill.loaded) + prefill.seconds
        placement = why_pinned or "policy"
        start = Start(job, backend.name, reason, not why_pinned, placement, seconds, slice_end)
        if pulled:
            start.pull_from, start.pull_tokens = job.turn.home, pulled
        return start

    def will_have(self, job: Job, backend: Backend, now: float) -> int:
        """The tokens that a choice may count on there.

        A pull leaves two copies of a context, so it is a reason to go only if its home is drained.
        """
        home = self.ledger.backends.get(job.turn.home)
        pulled = self.pulled(job, backend, now) if home and home.draining else 0
        return pulled or backend.cached_tokens(job)

    def pulled(self, job: Job, backend: Backend, now: float) -> int:
        """The tokens that it would have there after a pull, or 0 if none would be made."""
        home = (
            self.ledger.backends.get(job.turn.home)
            if job.spec.can_pull and not job.started
            else None
        )
        return pullable(self.links, job, home, backend, now) if home else 0

    def copy_would_evict(self, job: Job, backend: Backend) -> bool:
        """Whether the copy that a move leaves behind would take the place of another session's."""
        is_reused = self.sessions.are_most_traffic or self._reused.exceeds(tuned.COMMON_REUSE)
        return is_reused and backend.is_large(job.context)

    def _why_cold(self, job: Job) -> str:
        if not job.turn.is_later:
            return "new"
        if job.is_warm_with(job.hit.tokens):
            return ""
        home = self.ledger.backends.get(job.turn.home)
        if job.turn.home and not (home and home.usable):
            return "backend_gone"
        return "elsewhere" if home and job.is_warm_with(home.cached_tokens(job)) else "evicted"

    def started(self, job: Job) -> None:
        if not job.started:
            job.started = True
            self.capacity.started(job)
            self.shares.started(job)
            if self.sampler.is_large:
                self.sessions.started(job)

    def outputs(self, slo: Slo) -> OutputLengths:
        # A client may well give each request a TTFT SLO of its own.
        key = slo.name, 0.0 if slo.auto_tpot else slo.tpot
        self._outputs[key] = lengths = self._outputs.pop(key, None) or OutputLengths()
        if len(self._outputs) > _MOST_SLOS:
            del self._outputs[next(iter(self._outputs))]
        return lengths

    def may_transfer(self, kv_tokens: int) -> bool:
        in_transfer = self.ledger.kv_in_transfer
        # A cap that set itself lets one stream through, however large; a fixed cap is strict.
        alone = not in_transfer and self.tuning.transfer_cap_tokens is None
        return alone or in_transfer + kv_tokens <= self.transfer_cap

    def candidates(self, job: Job) -> list[Backend]:
        """Where the job may run. Backends that failed it, are on trial or are cold come last,
        as do those where it would wait for its adapter.
        """
        if (known := self._usable.get(id(job.eligible))) is None:
            if len(self._usable) > _MOST_CACHED_LISTS:
                self._usable.clear()
            every = [b for b in self.ledger.usable if job.may_use(b.name)]
            known = self._usable[id(job.eligible)] = job.eligible, every, _trusted(every)
        backends = known[2]
        if job.failed_on:
            # Once all have failed it, the one that did so last is still left out.
            others = [b for b in known[1] if b.name != job.failed_on[-1]] or known[1]
            backends = _trusted([b for b in others if b.name not in job.failed_on] or others)
        if not self._all_take_new_sessions:
            backends = [
                b for b in backends if b.spec.takes_new_sessions or b.name == job.turn.home
            ] or backends
        if job.spec.is_adapter:
            waits = [b.adapters.wait_for(job.spec.model) for b in backends]
            least = min(waits, default=0)
            backends = [b for b, wait in zip(backends, waits, strict=True) if wait == least]
        return self.warm_up.with_room(backends)

    def decoders(self, job: Job) -> list[Backend]:
        """Decode-heavy backends that the job may use."""
        candidates = self.candidates(job)
        if self.sampler.is_large and len(candidates) == len(self.ledger.usable):
            candidates = [b for b in self.sample(self.sampler.decoders) if b.usable]
        return [b for b in candidates if b.role is Role.DECODE]

    def favourites(self, job: Job) -> list[Backend]:
        """Those that a sample must not miss: the few that serve its model, or hold its prefix."""
        if not self.sampler.is_large:
            return []
        candidates = self.candidates(job)
        if len(candidates) <= tuned.FEW:
            return candidates
        names = dict.fromkeys([job.turn.home, *self._prefixes.holders(job.spec.prefix)])
        holders = filter(None, map(self.ledger.backends.get, names))
        return [b for b in holders if b.usable and job.may_use(b.name)][:_MOST_HOLDERS]

    def choices(
        self, job: Job, open_backends: list[Backend], limit: float, now: float
    ) -> tuple[list[Backend], list[Backend]]:
        """The backends to weigh for the job's prefill, and those of them that are open."""
        if holder := self.ledger.backends.get(job.slicing.backend):
            return [holder], [holder] if holder in open_backends else []
        candidates = self.candidates(job)
        if len(candidates) < len(self.ledger.usable):
            allowed = set(candidates)
            open_backends = [b for b in open_backends if b in allowed]
        if not self.sampler.is_large:
            return candidates, open_backends
        more = [b for b in self.favourites(job) if b not in open_backends]
        return open_backends + more, open_backends + [b for b in more if b.is_open(limit, now)]


def _trusted(backends: list[Backend]) -> list[Backend]:
    return [b for b in backends if not b.spec.on_trial] or backends

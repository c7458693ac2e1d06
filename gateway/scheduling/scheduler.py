"""The one object that a driver talks to: events in, decisions out."""

from collections.abc import Callable, Container
from math import inf

from gateway.errors import no_backend
from gateway.scheduling.decisions import Decision, Landing, Refuse
from gateway.scheduling.fleet.moves import drain_moves
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend
from gateway.scheduling.load.links import ANY_TARGET
from gateway.scheduling.load.unseen import Unseen
from gateway.scheduling.policies.base import Policy
from gateway.scheduling.predict.feasibility import idle_times, unmeetable
from gateway.scheduling.snapshot import BackendSnapshot, IdleTimes, Snapshot, Unmeetable
from gateway.scheduling.types import BackendSpec, Load, Role, Tuning

TICK = 0.1
# How long jobs wait for a backend to come up, after the last that they could use has gone.
RESCUE_WAIT = 10.0


class Scheduler:
    """Call `decide` after any event but a later token, and again at `next_decision`."""

    def __init__(self, policy: Callable[[FleetView], Policy], tuning: Tuning | None = None) -> None:
        self.view = FleetView(tuning or Tuning())
        self.ledger = self.view.ledger
        self.policy = policy(self.view)
        # A quicker `tokens_came`, for any token but the first of a leg.
        self.add_tokens = self.ledger.add_tokens
        # Jobs whose leg failed, or that no backend can serve, and when each is given up.
        self._stranded: dict[Job, float] = {}
        self._unseen = Unseen(self.ledger)
        self._next_tick = -inf
        self._fleet_changed = False
        # When a backend last went down; `None` until the next event tells the time.
        self._went_down_at: float | None = -inf

    def retuned(self, policy: Callable[[FleetView], Policy], tuning: Tuning, now: float) -> None:
        """Running jobs stay as they are, and waiting ones go to the new policy."""
        self.view.tuning = tuning
        self._note_fleet_change()
        if policy is not type(self.policy):
            queued, self.policy = self.policy.queued(), policy(self.view)
            for job in queued:
                self._enqueue(job, now)

    # Backends

    def backend_changed(self, spec: BackendSpec, up: bool) -> None:
        was_up = spec.name in self.ledger.backends and self.ledger.backends[spec.name].up
        self.ledger.set_backend(spec, up)
        if up and not was_up:
            self.view.warm_up.came_up(self.ledger.backends[spec.name])
        elif was_up and not up:
            self._went_down_at = None
        self._note_fleet_change()

    def drain_changed(self, name: str, draining: bool) -> None:
        self.ledger.set_draining(name, draining)
        self._note_fleet_change()

    def backend_removed(self, name: str) -> None:
        self.ledger.remove_backend(name)
        self.view.links.forget(name)
        self._note_fleet_change()

    def load_reported(self, name: str, load: Load) -> None:
        self.ledger.backends[name].reported(load)

    def _note_fleet_change(self) -> None:
        self.view.fleet_changed()
        self._fleet_changed, self._next_tick = True, -inf

    # Jobs

    def arrived(self, job: Job, now: float, waits: bool = True) -> None:
        """Another replica's job may have started already, and then does not wait."""
        job.peers = self.view.outputs(job.slo)
        self.view.sessions.arrived(job, now)
        if not job.owner:
            self.view.auto_slos.set_for(job)
        self.ledger.add(job)
        self.view.shares.arrived(job, now)
        self.view.capacity.arrived(job)
        if waits:
            self._enqueue(job, now)

    def _enqueue(self, job: Job, now: float) -> None:
        if self.view.candidates(job):
            self.policy.enqueue(job, now)
        elif not job.owner:
            self._strand(job, now if self._went_down_at is None else self._went_down_at)

    def _strand(self, job: Job, since: float) -> None:
        self._stranded[job] = min(since + RESCUE_WAIT, job.arrived + job.slo.longest_queued)

    def prompt_counted(self, job: Job, prompt_tokens: int, cached: int | None) -> None:
        self.ledger.correct_prompt(job, prompt_tokens, cached)

    def sliced(self, job: Job, cached: int | None, now: float, declined: bool = False) -> None:
        """A slice has ended. The job waits again, and gets no more slices if this was declined.

        It goes on at the same backend, unless that one goes down or is drained first.
        """
        self.ledger.end_slice(job, cached, now, ran=not declined)
        self._enqueue(job, now)

    def tokens_came(self, job: Job, count: int, now: float) -> None:
        if job.stage is Stage.LANDING:
            self.view.links.succeeded(self.ledger.transfers[job].source.name, job.backend)
        self.ledger.add_tokens(job, count, now)

    def redo_began(self, job: Job, now: float) -> None:
        """Its prefill is over, but its leg is making tokens that the job has had already."""
        self.ledger.start_decode(job, now)

    def tokens_recounted(self, job: Job, generated: int) -> None:
        self.ledger.rewind(job, generated)

    def eligible_changed(self, job: Job, backends: Container[str]) -> None:
        job.eligible = backends

    def reader_changed(self, job: Job, paused: bool) -> None:
        self.ledger.set_paused(job, paused)

    def exported(self, job: Job, leased: bool, now: float) -> Landing:
        """An export leg has ended. Books the job's next leg, and says where that is."""
        ledger = self.ledger
        source = ledger.backends[job.backend]
        if job.stage is Stage.PREFILLING:
            ledger.start_decode(job, now)
        move = ledger.cancel_move(job)
        if not leased:
            self.view.links.failed(source.name, ANY_TARGET, now)
            landing = Landing(source.name, "no_lease")
        elif move and ledger.backends[move.target].usable:
            landing = Landing(move.target, move.reason, move.predicted_pause)
        else:
            landing = self.policy.choose_decoder(job, source, now)
        if landing.backend == source.name:
            ledger.start_prefill(job, source, source.kept_for_export(job), now)
        else:
            ledger.land(job, ledger.backends[landing.backend], now)
        self._unseen.expect(job, now)
        return landing

    def was_cut(self, job: Job, generated: int, now: float) -> str:
        """A move has closed the job's leg after `generated` tokens. Returns the next backend."""
        ledger = self.ledger
        ledger.rewind(job, generated)
        move, _ = ledger.moves[job]
        if move.with_kv:
            ledger.start_export(job, now)
        else:
            ledger.cancel_move(job)
            target = ledger.backends[move.target]
            ledger.start_prefill(job, target, target.cached_tokens(job), now)
        return job.backend

    def paused(self, job: Job, generated: int, now: float) -> None:
        """A pause has closed the job's leg after `generated` tokens, so it waits again."""
        self.ledger.rewind(job, generated)
        self.ledger.requeue(job, now)
        job.slicing.may_go_on = False
        self._enqueue(job, now)

    def move_declined(self, job: Job, movable: bool = True) -> None:
        """If it is still `movable`, it may be asked again."""
        job.movable &= movable
        self.ledger.cancel_move(job)

    def leg_failed(self, job: Job, generated: int, now: float, movable: bool = True) -> None:
        """The job is to go on elsewhere, by recompute, from `generated` tokens."""
        job.movable = movable and job.spec.can_move
        transfer = self.ledger.transfers.get(job)
        if transfer:
            # Either end may be at fault, so the pair is blamed rather than the target.
            self.view.links.failed(transfer.source.name, job.backend, now)
        if not transfer or job.failed_on:
            job.failed_on.append(job.backend)
        self.ledger.rewind(job, generated)
        self.ledger.requeue(job, now)
        self._unseen.forget(job)
        self._stranded[job] = now + RESCUE_WAIT

    def finished(self, job: Job, now: float, completed: bool) -> None:
        if job.stage is Stage.DONE:
            return  # It was refused.
        if job.stage is Stage.QUEUED and self._stranded.pop(job, None) is None:
            self.policy.withdraw(job, now)
        if completed:
            self._unseen.completed(job, now)
        self._unseen.forget(job)
        self._remove(job, now)
        if job.slo.is_auto and not job.owner and job.arrived < self.view.auto_slos.timed_at:
            # Its SLOs were guessed, and on slow hardware it would be blamed for the guess.
            self.view.auto_slos.update(self.view.sample(self.ledger.usable), now)
            self.view.auto_slos.set_for(job)
        self.view.shares.finished(job)
        self.view.capacity.ended(job)
        job.completed = completed
        if completed:
            job.peers.add(job.length)
        counts = not job.slo.is_batch and job.spec.tenant not in self.view.shares.over_share
        if counts and (completed or job.is_late(now)):
            self.view.capacity.judged(job, completed and job.met_slo)

    def usage_reported(self, job: Job, prompt_tokens: int | None, generated: int | None) -> None:
        """The final counts of a job that has finished."""
        job.prompt_tokens = prompt_tokens or job.prompt_tokens
        job.generated = job.generated if generated is None else generated

    def _remove(self, job: Job, now: float) -> None:
        self.view.sessions.finished(job, now)
        self.ledger.remove(job, now)

    # Decisions

    def decide(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        if self._fleet_changed:
            self._fleet_changed = False
            if self._went_down_at is None:
                self._went_down_at = now
            for job in self.policy.queued():
                if not self.view.candidates(job):
                    self.policy.withdraw(job, now)
                    if not job.owner:
                        self._strand(job, now)
        if self._unseen:
            self._unseen.advance(now)
        if self._stranded:
            decisions += self._rescue(now)
        if now >= self._next_tick:
            self._next_tick = now + TICK
            self.view.warm_up.update(now, self.view.tuning.warm_up)
            if self.view.shares.is_due(now):
                self.view.shares.update(now, self.policy.waiting_by_tenant())
            self.view.capacity.update(now)
            self.view.auto_slos.update(self.view.sample(self.ledger.usable), now)
            decisions += drain_moves(self.view, now)
            decisions += self.policy.tick(now)
        if self.policy.waiting:
            for decision in self.policy.dispatch(now):
                if isinstance(decision, Refuse):
                    self._remove(decision.job, now)
                    self.view.capacity.judged(decision.job, met=False)
                elif not (decision.hand_off or decision.slice_end):
                    self._unseen.expect(decision.job, now)
                decisions.append(decision)
        return decisions

    def next_decision(self, now: float) -> float:
        if self.policy.waiting or self._unseen:
            return now + self.policy.queue_tick
        return max(self._next_tick, now + TICK / 10) if self.ledger.jobs else inf

    def _rescue(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        for job, give_up_at in list(self._stranded.items()):
            job.note_hold("no_backend", now)
            if not job.started and self.view.candidates(job):
                self.policy.enqueue(job, now)
            elif backends := self.view.candidates(job) or self._still_up(job):
                backends = self.view.sample(backends)
                backend = min(backends, key=lambda b: (not b.has_room(job.context), b.wait(now)))
                decisions.append(self.view.start(job, backend, "failover", "failover", now))
                self._unseen.expect(job, now)
            elif now > give_up_at:
                self._remove(job, now)
                decisions.append(Refuse(job, no_backend()))
            else:
                continue
            del self._stranded[job]
        return decisions

    def _still_up(self, job: Job) -> list[Backend]:
        """Going back to a backend that is being drained beats losing an answer that has begun."""
        backends = self.ledger.backends.values() if job.generated or job.spec.bound else ()
        return [b for b in backends if b.up and job.may_use(b.name)]

    # Looking

    @property
    def waiting(self) -> int:
        return self.policy.waiting + len(self._stranded)

    @property
    def live_jobs(self) -> int:
        return len(self.ledger.jobs)

    def waiting_by_tenant(self) -> dict[str, int]:
        return self.policy.waiting_by_tenant()

    def retry_after(self, tenant: str, now: float) -> float:
        """How long a tenant that is refused now had better wait."""
        return self.policy.retry_after(tenant, now)

    def backlog(self, name: str, now: float) -> float:
        return self.ledger.backends[name].backlog(now)

    def is_empty(self, name: str) -> bool:
        return self.ledger.backends[name].is_empty

    def jobs_on(self, name: str) -> list[Job]:
        return [*self.ledger.backends[name].prefills, *self.ledger.backends[name].decodes]

    def slots(self, names: Container[str]) -> int:
        """The sequences that those of them that are usable can run at once."""
        return sum([b.max_sequences for b in self.ledger.usable if b.name in names])

    def least_loaded(self, names: Container[str]) -> list[str]:
        backends = self.view.sample([b for b in self.ledger.usable if b.name in names])
        return [b.name for b in sorted(backends, key=lambda b: (b.spec.on_trial, b.requests))]

    def broken_links(self, now: float) -> list[tuple[str, str]]:
        return self.view.links.broken(self.ledger.usable, now)

    def unmeetable(self, recent: list[Job]) -> list[Unmeetable]:
        return unmeetable(recent, self.view.sample(self.ledger.usable))

    def idle_times(self, job: Job) -> IdleTimes:
        return idle_times(job, self.ledger.usable)

    def snapshot(self, now: float) -> Snapshot:
        view, usable, auto = self.view, self.ledger.usable, self.view.auto_slos
        view.capacity.update(now)
        waiting = [job for job in self.policy.queued() if not (job.owner or job.slo.is_batch)]
        return Snapshot(
            backends=len(usable),
            decode_heavy=sum(b.role is Role.DECODE for b in usable),
            idle=sum(not (b.requests or b.foreign) for b in usable),
            backends_needed=view.capacity.backends_needed(),
            transfer_cap=view.transfer_cap,
            kv_in_transfer=self.ledger.kv_in_transfer,
            tenants_over_share=sorted(view.shares.over_share),
            late=sum(job.deadline < now for job in waiting),
            oldest_wait=max([now - job.arrived for job in waiting], default=0.0),
            sessions=view.sessions.live(now),
            auto_slo=auto.speed.for_short_prompts() if auto.timed_at < inf else None,
        )

    def backend(self, name: str) -> BackendSnapshot:
        b = self.ledger.backends[name]
        return BackendSnapshot(
            spec=b.spec,
            role=b.role,
            draining=b.draining,
            warming_up=b in self.view.warm_up,
            requests=b.requests,
            prefills=len(b.prefills),
            sequences=b.sequences,
            max_sequences=b.max_sequences,
            foreign=b.foreign,
            sessions=self.view.sessions.on_backend[name],
            booked_kv=b.booked_kv,
            leased_kv=b.leased_kv,
            kv_usage=b.kv_used / b.kv_capacity if b.spec.kv_tokens else None,
            chunk_size=b.latency.chunk_size,
            decode_step=b.decode_step(),
            full_step=b.full_step(),
        )

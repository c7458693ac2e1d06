"""Books every job on its backend. Nothing else changes a backend's load."""

from dataclasses import dataclass
from math import inf

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.decisions import Move
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend, Prefill
from gateway.scheduling.load.sequences import SequenceLimit
from gateway.scheduling.load.stopwatch import Stopwatch
from gateway.scheduling.types import BackendSpec, Load

# Looking up a member of an enum shows in the cost of a token.
_DECODING = Stage.DECODING


@dataclass(slots=True)
class Transfer:
    """KV that a source holds on lease until the target has read it."""

    source: Backend
    kv_tokens: int
    sent: float


class Ledger:
    def __init__(self) -> None:
        self.backends: dict[str, Backend] = {}
        self.usable: list[Backend] = []
        self._stopwatches: dict[str, Stopwatch] = {}
        self.jobs: dict[Job, None] = {}
        self.transfers: dict[Job, Transfer] = {}
        # Moves that were ordered and have not reached their target, with the KV reserved there.
        self.moves: dict[Job, tuple[Move, int]] = {}
        self.kv_in_transfer = 0
        # The backends that decode answers which come in one piece.
        self.with_unseen: dict[Backend, None] = {}
        # The backend in whose cache each job that has started is using KV.
        self._kv_on: dict[Job, Backend] = {}
        # Backends whose prefills have changed, and our own jobs whose stage has (while other
        # replicas listen). Whoever reads them clears them.
        self.stirred: dict[Backend, None] = {}
        self.changed: dict[Job, None] | None = None

    # Backends

    def set_backend(self, spec: BackendSpec, up: bool) -> None:
        backend = self.backends.get(spec.name)
        if backend is None:
            backend = self.backends[spec.name] = Backend(spec)
            self._stopwatches[spec.name] = Stopwatch(backend)
        if not up:
            backend.prefixes.clear()
            backend.kv_correction, backend.foreign = 0.0, 0
            backend.sequence_limit = SequenceLimit()
            backend.adapters.reported(Load())
        if spec.chunk_size != backend.spec.chunk_size:
            backend.latency.set_chunk_size(spec.chunk_size)
        backend.spec, backend.up = spec, up
        backend.prefixes.set_size(backend.kv_capacity, spec.offload_tokens or 0)
        self._list_usable()

    def set_draining(self, name: str, draining: bool) -> None:
        self.backends[name].draining = draining
        self._list_usable()

    def remove_backend(self, name: str) -> None:
        if not self.backends[name].is_empty:
            raise ValueError(f"{name} still has load")
        self.backends[name].up = False
        for job in list(self.backends[name].between_slices):
            self.forget_slices(job)
        self.stirred.pop(self.backends.pop(name), None)
        del self._stopwatches[name]
        self._list_usable()

    def _list_usable(self) -> None:
        self.usable = [b for b in self.backends.values() if b.usable]
        groups: dict[str, list[Backend]] = {}
        for backend in self.backends.values():
            backend.prefixes.set_fleet_size(len(self.backends))
            for job in () if backend.usable else list(backend.between_slices):
                self.forget_slices(job)
            group = backend.spec.steps_with
            backend.ranks = groups.setdefault(group, []) if group else []
            backend.ranks.append(backend)

    # Jobs

    def add(self, job: Job) -> None:
        self.jobs[job] = None
        self._note_change(job)

    def start_prefill(
        self,
        job: Job,
        backend: Backend,
        cached: int,
        now: float,
        slice_end: int | None = None,
    ) -> None:
        self._take_off_backend(job, now)
        tokens, decodes = (slice_end or job.context) - cached, backend.decode_sequences
        step = backend.decode_step()
        work = backend.latency.work(tokens, cached, decodes, step)
        seconds = backend.latency.prefill(tokens, cached, decodes, step)
        if backend.prefills:
            backend.behind_head += seconds
        else:
            backend.head_due = now + backend.wait(now) + seconds
            self._stopwatches[backend.name].became_busy(now)
        instructive = job.spec.observed and not job.generated and not cached
        backend.adapters.add(job)
        # The time that it waits for an adapter's slot is no part of its prefill.
        instructive = instructive and not backend.adapters.too_many
        backend.prefills[job] = Prefill(tokens, cached, seconds, work, instructive, now, slice_end)
        backend.prefills[job].loaded = backend.prefixes.to_load(job)
        backend.prefill_sequences += job.spec.sequences
        backend.prefill_tokens += tokens
        backend.prefill_kv += job.context
        self._hold_kv(job, backend, now)
        job.stage, job.backend = Stage.PREFILLING, backend.name
        self.stirred[backend] = None

    def end_slice(self, job: Job, cached: int | None, now: float, ran: bool) -> None:
        backend = self.backends[job.backend]
        prefill = backend.prefills[job]
        # A short leg is mostly its call, and would skew the fit.
        is_long = 2 * prefill.tokens > backend.latency.chunk_size
        prefill.instructive = is_long and cached in (None, prefill.cached)
        if cached is not None:
            _note_hit(job, backend, cached)
        # What was evicted has been computed again, and could be once more for every slice.
        job.slicing.may_go_on = ran and (cached is None or cached >= prefill.cached // 2)
        self._end_prefill(job, backend, now, completed=ran)
        self._note_change(job)
        job.stage, job.backend = Stage.QUEUED, ""
        if backend.usable and (done := prefill.cached + ran * prefill.tokens):
            job.slicing.backend, job.slicing.tokens, backend.between_slices[job] = (
                backend.name,
                done,
                None,
            )

    def forget_slices(self, job: Job) -> None:
        if job.slicing.backend:
            del self.backends[job.slicing.backend].between_slices[job]
            job.slicing.backend, job.slicing.tokens = "", 0

    def start_export(self, job: Job, now: float) -> None:
        """Books the leg that exports a running stream from the backend that it is on."""
        source = self.backends[job.backend]
        self.start_prefill(job, source, source.kept_for_export(job), now)
        source.prefills[job].exports_stream = True

    def correct_prompt(self, job: Job, prompt_tokens: int, cached: int | None) -> None:
        """Takes the backend's own count of a prompt that it is prefilling."""
        backend = self.backends.get(job.backend)
        prefill = backend.prefills.get(job) if backend else None
        if backend is None or prefill is None or job.generated:
            # Some routes tell what was cached only at an answer's end.
            if cached is not None and not job.hit.is_reported:
                job.hit.tokens, job.hit.is_reported = cached, True
            return
        if cached is not None:
            _note_hit(job, backend, cached)
            prefill.cached, prefill.instructive = (
                cached,
                job.spec.observed and not job.hit.was_pulled,
            )
        tokens = max((prefill.slice_end or prompt_tokens) - prefill.cached, 1)
        backend.prefill_tokens += tokens - prefill.tokens
        backend.prefill_kv += prompt_tokens - job.prompt_tokens
        job.prompt_tokens, prefill.tokens = prompt_tokens, tokens
        decodes, step = backend.decode_sequences, backend.decode_step()
        prefill.work = backend.latency.work(tokens, prefill.cached, decodes, step)

    def start_decode(self, job: Job, now: float) -> None:
        """The job's prefill or its landing is over."""
        backend = self.backends[job.backend]
        if job.stage is Stage.PREFILLING:
            self._end_prefill(job, backend, now, completed=True)
            self._join_decodes(job, backend, now)
        elif transfer := self._end_transfer(job):
            self._stopwatches[backend.name].landed(transfer.kv_tokens, transfer.sent, now)
        job.stage, job.first_step = Stage.DECODING, backend.counted.steps
        self._note_change(job)

    def adopt(self, job: Job, backend: Backend, now: float) -> None:
        """Books another replica's stream, whose start we did not see."""
        self._take_off_backend(job, now)
        self._join_decodes(job, backend, now)
        self._hold_kv(job, backend, now)
        job.stage, job.backend, job.first_step = Stage.DECODING, backend.name, backend.counted.steps

    def add_tokens(self, job: Job, count: int, now: float) -> None:
        if job.stage is not _DECODING:
            self.start_decode(job, now)
        if job.first_token is None:
            job.first_token = now
        elif now - job.last_token > job.stall:
            job.stall = now - job.last_token
        job.last_token = now
        job.generated += count
        stopwatch = self._stopwatches[job.backend]
        stopwatch.backend.decode_kv += count
        if stopwatch.witness is job:
            stopwatch.witness_stepped(now, count)
        elif (
            stopwatch.witness is None
            and job.spec.observed
            and not job.paused
            and job.spec.sequences == 1
        ):
            stopwatch.choose_witness(job)

    def set_paused(self, job: Job, paused: bool) -> None:
        job.paused = paused
        self._dismiss_witness(job)

    def rewind(self, job: Job, generated: int) -> None:
        """Forgets tokens that came after the point where the job was cut."""
        backend = self.backends.get(job.backend)
        if backend and job in backend.decodes:
            backend.decode_kv -= job.generated - generated
        elif backend and job in backend.prefills:
            backend.prefill_kv -= job.generated - generated
        job.generated = generated
        if not generated:
            job.first_token = None

    def land(self, job: Job, target: Backend, now: float) -> None:
        source = self.backends[job.backend]
        self.cancel_move(job)
        self._take_off_backend(job, now)
        if job.last_moved > -inf:
            self._await(job, target, now + target.landing_seconds(job.context, now))
        self._join_decodes(job, target, now)
        self.transfers[job] = Transfer(source, job.context, now)
        source.leased_kv += job.context
        self.kv_in_transfer += job.context
        self._hold_kv(job, target, now)
        job.stage, job.backend = Stage.LANDING, target.name

    def order_move(self, move: Move, now: float) -> None:
        job = move.job
        self.moves[job] = move, job.context
        self.backends[move.target].incoming_kv += job.context
        self.kv_in_transfer += job.context
        job.last_moved = now
        export = self.backends[job.backend].backlog(now)
        self._await(job, self.backends[move.target], now + export + move.predicted_pause)

    def _await(self, job: Job, target: Backend, due: float) -> None:
        """Its KV or its recompute would wait out any prefill that got there first."""
        target.awaited[job] = due + tuned.AWAITED_LONGER

    def _stop_awaiting(self, job: Job, target: Backend) -> None:
        if target.awaited.pop(job, None) is not None:
            self.stirred[target] = None

    def cancel_move(self, job: Job) -> Move | None:
        if job not in self.moves:
            return None
        move, kv_tokens = self.moves.pop(job)
        self.backends[move.target].incoming_kv -= kv_tokens
        self._stop_awaiting(job, self.backends[move.target])
        self.kv_in_transfer -= kv_tokens
        return move

    def requeue(self, job: Job, now: float) -> None:
        self.cancel_move(job)
        self._take_off_backend(job, now)
        self._release_kv(job, now)
        job.stage, job.backend = Stage.QUEUED, ""

    def remove(self, job: Job, now: float) -> None:
        self.requeue(job, now)
        del self.jobs[job]
        job.stage = Stage.DONE

    def _note_change(self, job: Job) -> None:
        if self.changed is not None and not job.owner:
            self.changed[job] = None

    def _hold_kv(self, job: Job, backend: Backend, now: float) -> None:
        if self._kv_on.get(job) is not backend:
            self._release_kv(job, now, moves_on=True)
            self._kv_on[job] = backend
            backend.prefixes.hold(job)

    def _release_kv(self, job: Job, now: float, moves_on: bool = False) -> None:
        if backend := self._kv_on.pop(job, None):
            matters = job.turn.is_expected_back and not moves_on and backend.is_large(job.context)
            backend.prefixes.release(job, now, matters)

    def _take_off_backend(self, job: Job, now: float) -> None:
        self._note_change(job)
        if job.stage is Stage.QUEUED:
            return self.forget_slices(job)
        backend = self.backends[job.backend]
        self._end_transfer(job)
        if job.stage is Stage.PREFILLING:
            self._end_prefill(job, backend, now, completed=False)
            return
        del backend.decodes[job]
        backend.batch_decodes.pop(job, None)
        if not job.spec.observed:
            backend.unseen -= 1
            if not backend.unseen:
                del self.with_unseen[backend]
        backend.decode_sequences -= job.spec.sequences
        backend.adapters.remove(job)
        backend.tpots[job.slo.tpot] -= 1
        if not backend.tpots[job.slo.tpot]:
            del backend.tpots[job.slo.tpot]
        backend.decode_kv -= job.context
        self._dismiss_witness(job)

    def _dismiss_witness(self, job: Job) -> None:
        stopwatch = self._stopwatches.get(job.backend)
        if stopwatch and stopwatch.witness is job:
            stopwatch.choose_witness(None)

    def _join_decodes(self, job: Job, backend: Backend, now: float) -> None:
        if not job.spec.observed:
            if not backend.unseen:
                backend.counted.until, self.with_unseen[backend] = now, None
            backend.unseen += 1
        backend.decodes[job] = None
        if job.slo.is_batch:
            backend.batch_decodes[job] = None
        backend.decode_sequences += job.spec.sequences
        backend.adapters.add(job)
        backend.tpots[job.slo.tpot] += 1
        backend.decode_kv += job.context

    def _end_prefill(self, job: Job, backend: Backend, now: float, completed: bool) -> None:
        was_head = next(iter(backend.prefills)) is job
        prefill = backend.prefills.pop(job)
        self.stirred[backend] = None
        backend.prefill_sequences -= job.spec.sequences
        backend.adapters.remove(job)
        backend.prefill_tokens -= prefill.tokens
        backend.prefill_kv -= job.context
        head = next(iter(backend.prefills.values()), None)
        gone = head.seconds if head and was_head else prefill.seconds
        several = len(backend.prefills) > 1
        backend.behind_head = max(backend.behind_head - gone, 0.0) if several else 0.0
        if head and was_head:
            backend.head_due = now + head.seconds
        self._stopwatches[backend.name].prefill_ended(prefill, now, completed)

    def _end_transfer(self, job: Job) -> Transfer | None:
        transfer = self.transfers.pop(job, None)
        if transfer:
            self._stop_awaiting(job, self.backends[job.backend])
            transfer.source.leased_kv -= transfer.kv_tokens
            self.kv_in_transfer -= transfer.kv_tokens
        return transfer


def _note_hit(job: Job, backend: Backend, cached: int) -> None:
    """Only a job's first report says what the cache held before it came."""
    if job.hit.is_reported:
        return
    if not job.hit.was_pulled:
        backend.prefixes.correct(job, cached)
    job.hit.tokens, job.hit.is_reported = cached, True
    if job.turn.is_later:
        job.hit.why_cold = "" if job.is_warm_with(cached) else job.hit.why_cold or "evicted"

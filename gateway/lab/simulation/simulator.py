"""Drives the shipped scheduler over modelled engines, in virtual time."""

from collections import Counter
from collections.abc import Callable
from collections.abc import Sequence as ReadOnlyList
from dataclasses import dataclass, field, replace
from math import inf
from random import Random

from gateway.lab.engine import Engine, Sequence
from gateway.lab.hardware.profile import Profile
from gateway.lab.kv_cache import Offload
from gateway.lab.outcomes import HUNG_UP, UNFINISHED, Outcome
from gateway.lab.simulation.deployments import SESSION_POLICIES, Deployment
from gateway.lab.simulation.flight import BLOCK_SIZE, Flight
from gateway.lab.simulation.steps import Steps
from gateway.lab.simulation.timeline import Timeline
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Move, Pause, Start
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BackendSpec, Load, Tuning

# A slice's answer has to come back before the next can be sent.
_SLICE_RETURN = 0.003
_METRICS_INTERVAL = 1.0
_LEASE_SECONDS = 30.0


@dataclass
class Run:
    outcomes: list[Outcome] = field(default_factory=list)
    # Until the last answer ended.
    seconds: float = 0.0
    preemptions: int = 0
    # Hand-offs, and moves by their reason.
    seams: Counter[str] = field(default_factory=Counter)
    slices: int = 0
    given_up: bool = False


class Simulator:
    def __init__(
        self,
        fleet: ReadOnlyList[Profile],
        deployment: Deployment,
        seed: int = 0,
        tuning: Tuning | None = None,
        scheduler: Scheduler | None = None,
        ranks: int = 1,
        tells_limits: bool = True,
        *,
        offload: Offload | None = None,
        block_size: int = BLOCK_SIZE,
        stretches: bool = False,
        session_headers: bool = False,
    ) -> None:
        """Each `ranks` backends step together, as those of a mixture-of-experts model do.

        Without `tells_limits`, the scheduler has to learn chunk sizes and limits on sequences.
        With `stretches`, steps that only decode are taken many at a time.
        """
        self.scheduler = scheduler or Scheduler(deployment.build_policy(), tuning)
        self.engines: dict[str, Engine[Flight]] = {}
        self._in_engine = deployment.in_engine
        for index, profile in enumerate(fleet[::-1] if deployment.reverse else fleet):
            name, chunk = f"backend-{index}", deployment.chunk(index)
            random = Random(seed * 1000 + index)
            self.engines[name] = Engine(
                profile, chunk, block_size, random, self._in_engine, offload
            )
            spec = BackendSpec(
                name,
                role=deployment.role(index),
                kv_tokens=profile.kv_tokens,
                exports=deployment.connector,
                imports=deployment.connector,
                steps_with=f"group-{index // ranks}" if ranks > 1 else "",
                block_size=block_size,
                offload_tokens=offload.tokens if offload and offload.told else None,
            )
            if tells_limits:
                most = profile.max_sequences
                spec = replace(spec, chunk_size=chunk, max_sequences=most, knows_max_sequences=True)
            self.scheduler.backend_changed(spec, up=True)
        self.longest = min(min(p.max_model_len, p.kv_tokens - block_size) for p in fleet)
        self._block_size = block_size
        self._session_headers = session_headers or deployment.policy in SESSION_POLICIES
        self._time = Timeline()
        listeners = self.scheduler.tokens_came, self._end_step, self._imported
        self._steps = Steps(self._time, self.engines, ranks, stretches, *listeners)
        self._flights: dict[int, Flight] = {}
        self._requests: list[Request] = []
        self._next_turn: dict[int, int] = {}
        self._after: Callable[[Request], list[Request]] | None = None
        self._decide_at = inf
        # With no news, the scheduler is asked no more often than this: quicker, and less exact.
        self.least_wait = 0.0
        self._metrics_due = 0.0
        self._misses = 0
        self._run = Run()

    def run(
        self,
        requests: ReadOnlyList[Request],
        give_up_at: float = 1.0,
        until: float = inf,
        after: Callable[[Request], list[Request]] | None = None,
    ) -> Run:
        """An open loop stops early once that share of all requests has missed.

        In a closed one `after` gives what follows each request, and the last are left unfinished.
        """
        self._after, most_misses = after, inf if after else give_up_at * len(requests)
        self._send(requests)
        while self._misses <= most_misses and self._time.now <= until:
            if self._time.run_next(by=self._decide_at):
                continue
            if self._decide_at == inf:
                break
            self._time.now = self._decide_at
            self._decide()
        self._run.given_up = self._misses > most_misses
        self._run.preemptions = sum(engine.preemptions for engine in self.engines.values())
        if after:
            self._run.outcomes += [f.outcome(until, UNFINISHED) for f in self._flights.values()]
        return self._run

    def call_at(self, when: float, action: Callable[[float], None]) -> None:
        """For what changes the fleet in mid-run. It is given the time."""
        self._time.at(when, action, when)

    # The gateway's side

    def _send(self, requests: ReadOnlyList[Request]) -> None:
        for index, request in enumerate(requests, len(self._requests)):
            if request.follows is None:
                self._time.after(request.at, self._arrive, index)
            else:
                self._next_turn[request.follows] = index
        self._requests += requests

    def _arrive(self, index: int) -> None:
        request = self._requests[index]
        if request.prompt + request.output > self.longest:
            self._record(index, Outcome(request, error="too_long", arrived=self._time.now))
            return
        session = (request.session or f"request-{index}") if self._session_headers else ""
        flight = Flight(index, request, self._time.now, self._block_size, session)
        self._flights[index] = flight
        self.scheduler.arrived(flight.job, self._time.now)
        self._decide_at = self._time.now
        if request.patience < inf:
            self._time.after(request.patience, self._hang_up, flight)

    def _hang_up(self, flight: Flight) -> None:
        job, sequence, backend = flight.job, flight.sequence, flight.backend
        has_a_token = flight.request.streamed and job.first_token is not None
        if not has_a_token and flight.index in self._flights:
            self.scheduler.finished(job, self._time.now, completed=False)
            self._fail(flight, HUNG_UP)
            self._decide_at = self._time.now
            if sequence:
                self.engines[backend].remove(sequence)
                self._end_lease(flight)
                self._steps.wake(backend)

    def _fail(self, flight: Flight, error: str) -> None:
        del self._flights[flight.index]
        flight.sequence = None
        self._record(flight.index, flight.outcome(self._time.now, error))

    def _decide(self) -> None:
        now, scheduler = self._time.now, self.scheduler
        self._steps.catch_up()
        if now >= self._metrics_due:
            self._metrics_due = now + _METRICS_INTERVAL
            for name, engine in self.engines.items():
                usage = engine.cache.used / engine.cache.capacity
                running = len(engine.decoding) + len(engine.prefilling)
                drafts = engine.profile.draft_tokens
                load = Load(usage, running, len(engine.waiting), draft_tokens=drafts)
                scheduler.load_reported(name, load)
        for decision in scheduler.decide(now):
            flight = self._flights[decision.job.id]
            if isinstance(decision, Start):
                (self._pull if decision.pull_from else self._start)(flight, decision)
            elif isinstance(decision, Move):
                self._move(flight, decision)
            elif isinstance(decision, Pause):
                self._pause(flight)
            else:
                self._fail(flight, "refused")
        self._decide_at = max(scheduler.next_decision(now), now + self.least_wait)

    def _start(self, flight: Flight, start: Start, remote_tokens: int = 0) -> None:
        flight.slice_end, flight.pulling = start.slice_end, None
        flight.drops_token = not (start.keeps_first_token and flight.job.spec.keeps_first_token)
        self._open_leg(flight, start.backend, start.hand_off, remote_tokens)

    def _pull(self, flight: Flight, start: Start) -> None:
        """The holder exports the prefix as any prefill, and computes whatever it has lost."""
        self._run.seams["pull"] += 1
        flight.pulling = start
        tokens = min(start.pull_tokens, (start.slice_end or flight.job.context) - 1)
        self._send_leg(flight, start.pull_from, Sequence(flight, max(tokens, 1), flight.blocks))

    def _pulled(self, source: str, sequence: Sequence[Flight], start: Start) -> None:
        flight = sequence.owner
        flight.found_cached(sequence.cached)
        self.engines[source].remove(sequence, keep_kv=True)
        self._lease(flight, source, sequence)
        self._start(flight, start, sequence.computed)
        if flight.sequence:
            flight.sequence.cached = sequence.cached  # vLLM reports the exporter's hits.

    def _open_leg(self, flight: Flight, backend: str, export: bool, remote_tokens: int = 0) -> None:
        flight.exporting = export
        tokens = flight.slice_end or flight.job.context
        self._send_leg(flight, backend, Sequence(flight, tokens, flight.blocks, remote_tokens))

    def _send_leg(self, flight: Flight, backend: str, sequence: Sequence[Flight]) -> None:
        flight.backend, flight.sequence = backend, sequence
        seconds = self.engines[backend].profile.reach_seconds(sequence.tokens)
        self._time.after(seconds, self._reach_engine, (backend, sequence))

    def _lease(self, flight: Flight, source: str, sequence: Sequence[Flight]) -> None:
        flight.lease = source, sequence
        self._time.after(_LEASE_SECONDS, self._expire, sequence)

    def _move(self, flight: Flight, move: Move) -> None:
        job, sequence = flight.job, flight.sequence
        if sequence is None or flight.left < flight.request.tool_call_tokens:
            self.scheduler.move_declined(job, movable=False)
            return
        self._run.seams[move.reason] += 1
        flight.drops_token = not job.spec.keeps_first_token
        source, direct = job.backend, self._in_engine and move.with_kv and bool(sequence.held)
        self.engines[source].remove(sequence, keep_kv=direct)
        self._steps.cut_stretch(source)
        backend = self.scheduler.was_cut(job, job.generated, self._time.now)
        if direct:
            self._land(flight, source, sequence)
        else:
            self._open_leg(flight, backend, export=move.with_kv)

    def _pause(self, flight: Flight) -> None:
        job, sequence = flight.job, flight.sequence
        if sequence is None or flight.left < flight.request.tool_call_tokens:
            return self.scheduler.move_declined(job, movable=False)
        self._run.seams["pause"] += 1
        self.engines[job.backend].remove(sequence)
        self._steps.cut_stretch(job.backend)
        flight.sequence = None
        self.scheduler.paused(job, job.generated, self._time.now)

    def _land(self, flight: Flight, source: str, sequence: Sequence[Flight]) -> None:
        target = self.scheduler.exported(flight.job, True, self._time.now).backend
        if target == source:
            self.engines[source].release(sequence)
            self._open_leg(flight, source, export=False)
        else:
            self._run.seams["transfer"] += 1
            self._lease(flight, source, sequence)
            self._open_leg(flight, target, export=False, remote_tokens=sequence.computed)

    def _finish(self, flight: Flight, engine: Engine[Flight], sequence: Sequence[Flight]) -> None:
        job, now = flight.job, self._time.now
        engine.remove(sequence)
        if not flight.is_observed:
            self._count_prompt(flight, sequence)
            self.scheduler.tokens_came(job, flight.request.output, now)
        self.scheduler.finished(job, now, completed=True)
        flight.sequence = None
        del self._flights[flight.index]
        self._record(flight.index, flight.outcome(now))
        self._decide_at = now

    def _record(self, index: int, outcome: Outcome) -> None:
        self._run.outcomes.append(outcome)
        self._run.seconds = outcome.ended = self._time.now
        self._misses += not outcome.met
        if (turn := self._next_turn.get(index)) is not None:
            self._time.after(self._requests[turn].at, self._arrive, turn)
        if self._after:
            self._send(self._after(outcome.request))

    # The engines' side

    def _reach_engine(self, leg: tuple[str, Sequence[Flight]]) -> None:
        name, sequence = leg
        if sequence.owner.sequence is sequence:
            self.engines[name].add(sequence)
            self._steps.wake(name)

    def _imported(self, leg: tuple[str, Sequence[Flight]]) -> None:
        name, sequence = leg
        self.engines[name].imported(sequence)
        self._end_lease(sequence.owner)
        self._steps.wake(name)

    def _expire(self, leased: Sequence[Flight]) -> None:
        """Two full engines could otherwise wait for each other's leases for ever."""
        flight = leased.owner
        if flight.lease and flight.lease[1] is leased and flight.sequence:
            if flight.sequence not in self.engines[flight.backend].importing:
                flight.sequence.remote_tokens = 0  # It recomputes.
            self._end_lease(flight)

    def _end_lease(self, flight: Flight) -> None:
        if lease := flight.lease:
            flight.lease = None
            self.engines[lease[0]].release(lease[1])
            self._steps.wake(lease[0])

    def _end_step(self, name: str) -> None:
        engine, now, tokens_came = self.engines[name], self._time.now, self.scheduler.tokens_came
        prefilled, decoded, count = engine.end_step()
        for sequence in decoded:
            flight = sequence.owner
            left = flight.left
            flight.left = left - count
            if flight.is_observed:
                tokens_came(flight.job, count if count < left else left, now)
            if left <= count:
                self._finish(flight, engine, sequence)
        for sequence in prefilled:
            flight = sequence.owner
            if flight.pulling:
                self._pulled(name, sequence, flight.pulling)
            else:
                flight.found_cached(sequence.cached)
                (self._end_slice if flight.slice_end else self._first_token)(name, sequence)

    def _end_slice(self, name: str, sequence: Sequence[Flight]) -> None:
        self.engines[name].remove(sequence)  # Its blocks are now only in the evictable cache.
        self._run.slices += 1
        self._time.after(_SLICE_RETURN, self._slice_returned, sequence)

    def _slice_returned(self, sequence: Sequence[Flight]) -> None:
        if (flight := sequence.owner).sequence is sequence:
            flight.sequence, flight.was_sliced = None, True
            self.scheduler.sliced(flight.job, sequence.cached, self._time.now)
            self._decide_at = self._time.now

    def _first_token(self, name: str, sequence: Sequence[Flight]) -> None:
        flight, engine, now = sequence.owner, self.engines[name], self._time.now
        if flight.is_observed or flight.exporting:
            self._count_prompt(flight, sequence)
        if not (flight.exporting and flight.drops_token):
            flight.left, flight.first_token = flight.left - 1, min(flight.first_token, now)
            if flight.is_observed:
                self.scheduler.tokens_came(flight.job, 1, now)
        if flight.left <= 0:
            self._finish(flight, engine, sequence)
        elif flight.exporting:
            engine.remove(sequence, keep_kv=True)
            self._land(flight, name, sequence)
        self._decide_at = now

    def _count_prompt(self, flight: Flight, sequence: Sequence[Flight]) -> None:
        """After slices, what is cached is their work."""
        cached = None if flight.was_sliced else sequence.cached
        self.scheduler.prompt_counted(flight.job, flight.request.prompt, cached)

"""Drives the shipped scheduler over modelled engines, in virtual time."""

from collections import Counter
from collections.abc import Callable
from collections.abc import Sequence as ReadOnlyList
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from math import inf
from random import Random
from typing import Any

from gateway.lab.engine import Engine, Sequence
from gateway.lab.hardware.profile import Profile
from gateway.lab.outcomes import HUNG_UP, Outcome
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.flight import BLOCK_SIZE, Flight
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.workloads.base import Request
from gateway.scheduling.decisions import Move, Start
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BackendSpec, Load, Tuning

HOP = 0.002
# With the hop out, this makes the 5 ms that a slice costs on vLLM beyond its step.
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
        replicas: Replicas | None = None,
        ranks: int = 1,
        tells_limits: bool = True,
    ) -> None:
        """Each `ranks` backends step together, as those of a mixture-of-experts model do.

        Without `tells_limits`, the scheduler has to learn chunk sizes and limits on sequences.
        """
        self.scheduler = replicas or Scheduler(deployment.build_policy(), tuning)
        self.engines: dict[str, Engine[Flight]] = {}
        self._in_engine = deployment.in_engine
        self._ranks: dict[str, list[str]] = {}
        groups: dict[int, list[str]] = {}
        for index, profile in enumerate(fleet[::-1] if deployment.reverse else fleet):
            name, chunk = f"backend-{index}", deployment.chunk(index)
            random = Random(seed * 1000 + index)
            self.engines[name] = Engine(profile, chunk, BLOCK_SIZE, random, self._in_engine)
            self._ranks[name] = groups.setdefault(index // ranks, [])
            self._ranks[name].append(name)
            spec = BackendSpec(
                name,
                role=deployment.role(index),
                kv_tokens=profile.kv_tokens,
                exports=deployment.connector,
                imports=deployment.connector,
                steps_with=f"group-{index // ranks}" if ranks > 1 else "",
            )
            if tells_limits:
                most = profile.max_sequences
                spec = replace(spec, chunk_size=chunk, max_sequences=most, knows_max_sequences=True)
            self.scheduler.backend_changed(spec, up=True)
        self._longest = min(min(p.max_model_len, p.kv_tokens - BLOCK_SIZE) for p in fleet)
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._event_count = 0
        self._stepping: set[str] = set()
        self._flights: dict[int, Flight] = {}
        self._requests: ReadOnlyList[Request] = ()
        self._next_turn: dict[int, int] = {}
        self._decide_at = inf
        self._metrics_due = 0.0
        self._misses = 0
        self._run = Run()

    def run(
        self, requests: ReadOnlyList[Request], give_up_at: float = 1.0, until: float = inf
    ) -> Run:
        """Stops early once that share of all requests has missed."""
        self._requests = requests
        for index, request in enumerate(requests):
            if request.follows is None:
                self._at(request.at, self._arrive, index)
            else:
                self._next_turn[request.follows] = index
        events, most_misses = self._events, give_up_at * len(requests)
        while self._misses <= most_misses and self._now <= until:
            if events and events[0][0] <= self._decide_at:
                self._now, _, action, argument = heappop(events)
                action(argument)
            elif self._decide_at < inf:
                self._now = self._decide_at
                self._decide()
            else:
                break
        self._run.given_up = self._misses > most_misses
        self._run.preemptions = sum(engine.preemptions for engine in self.engines.values())
        return self._run

    def call_at(self, when: float, action: Callable[[float], None]) -> None:
        """For what changes the fleet in mid-run. It is given the time."""
        self._at(when, action, when)

    def _at(self, when: float, action: Callable[[Any], None], argument: Any) -> None:
        self._event_count += 1
        heappush(self._events, (when, self._event_count, action, argument))

    # The gateway's side

    def _arrive(self, index: int) -> None:
        request = self._requests[index]
        if request.prompt + request.output > self._longest:
            self._record(index, Outcome(request, error="too_long", arrived=self._now))
            return
        flight = self._flights[index] = Flight(index, request, self._now)
        self.scheduler.arrived(flight.job, self._now)
        self._decide_at = self._now
        if request.patience < inf:
            self._at(self._now + request.patience, self._hang_up, flight)

    def _hang_up(self, flight: Flight) -> None:
        job, sequence, backend = flight.job, flight.sequence, flight.job.backend
        if job.first_token is None and flight.index in self._flights:
            self.scheduler.finished(job, self._now, completed=False)
            self._fail(flight, HUNG_UP)
            self._decide_at = self._now
            if sequence:
                self.engines[backend].remove(sequence)
                self._end_lease(flight)
                self._step(backend)

    def _fail(self, flight: Flight, error: str) -> None:
        del self._flights[flight.index]
        flight.sequence = None
        self._record(flight.index, Outcome(flight.request, error=error, arrived=flight.job.arrived))

    def _decide(self) -> None:
        now, scheduler = self._now, self.scheduler
        if now >= self._metrics_due:
            self._metrics_due = now + _METRICS_INTERVAL
            for name, engine in self.engines.items():
                usage = engine.cache.used / engine.cache.capacity
                running = len(engine.decoding) + len(engine.prefilling)
                scheduler.load_reported(name, Load(usage, running, len(engine.waiting)))
        for decision in scheduler.decide(now):
            flight = self._flights[decision.job.id]
            if isinstance(decision, Start):
                flight.slice_end = decision.slice_end
                self._open_leg(flight, decision.backend, export=decision.hand_off)
            elif isinstance(decision, Move):
                self._move(flight, decision)
            else:
                self._fail(flight, "refused")
        self._decide_at = scheduler.next_decision(now)

    def _open_leg(self, flight: Flight, backend: str, export: bool, remote_tokens: int = 0) -> None:
        flight.exporting = export
        tokens = flight.slice_end or flight.job.context
        flight.sequence = Sequence(flight, tokens, flight.blocks, remote_tokens)
        self._at(self._now + HOP, self._reach_engine, (backend, flight.sequence))

    def _move(self, flight: Flight, move: Move) -> None:
        job, sequence = flight.job, flight.sequence
        if sequence is None or job.generated > flight.output - flight.request.tool_call_tokens:
            job.movable = False
            self.scheduler.move_declined(job)
            return
        self._run.seams[move.reason] += 1
        source, direct = job.backend, self._in_engine and move.with_kv and bool(sequence.held)
        self.engines[source].remove(sequence, keep_kv=direct)
        backend = self.scheduler.was_cut(job, job.generated, self._now)
        if direct:
            self._land(flight, source, sequence)
        else:
            self._open_leg(flight, backend, export=move.with_kv)

    def _land(self, flight: Flight, source: str, sequence: Sequence[Flight]) -> None:
        target = self.scheduler.exported(flight.job, True, self._now).backend
        if target == source:
            self.engines[source].release(sequence)
            self._open_leg(flight, source, export=False)
        else:
            self._run.seams["transfer"] += 1
            flight.lease = source, sequence
            self._at(self._now + _LEASE_SECONDS, self._expire, sequence)
            self._open_leg(flight, target, export=False, remote_tokens=sequence.computed)

    def _finish(self, flight: Flight, engine: Engine[Flight], sequence: Sequence[Flight]) -> None:
        job, now = flight.job, self._now
        engine.remove(sequence)
        self.scheduler.finished(job, now, completed=True)
        flight.sequence = None
        del self._flights[flight.index]
        times = job.ttft or 0.0, job.tpot or 0.0, job.stall, now - job.arrived
        self._record(flight.index, Outcome(flight.request, *times, arrived=job.arrived))
        self._decide_at = now

    def _record(self, index: int, outcome: Outcome) -> None:
        self._run.outcomes.append(outcome)
        self._run.seconds = outcome.ended = self._now
        self._misses += not outcome.met
        if (turn := self._next_turn.get(index)) is not None:
            self._at(self._now + self._requests[turn].at, self._arrive, turn)

    # The engines' side

    def _reach_engine(self, leg: tuple[str, Sequence[Flight]]) -> None:
        name, sequence = leg
        if sequence.owner.sequence is sequence:
            self.engines[name].add(sequence)
            self._step(name)

    def _step(self, name: str) -> None:
        if name in self._stepping:
            return
        ranks = self._ranks[name]
        if seconds := max([self._begin_step(rank) for rank in ranks]):
            self._stepping.update(ranks)
            self._at(self._now + seconds, self._end_steps, ranks)

    def _begin_step(self, name: str) -> float:
        engine = self.engines[name]
        seconds, imports = engine.begin_step()
        for sequence in imports:
            missing = max(sequence.remote_tokens - sequence.computed, 0)
            done = self._now + engine.profile.transfer_seconds(missing)
            self._at(done, self._imported, (name, sequence))
        return seconds

    def _imported(self, leg: tuple[str, Sequence[Flight]]) -> None:
        name, sequence = leg
        self.engines[name].imported(sequence)
        self._end_lease(sequence.owner)
        self._step(name)

    def _expire(self, leased: Sequence[Flight]) -> None:
        """Two full engines could otherwise wait for each other's leases for ever."""
        flight = leased.owner
        if flight.lease and flight.lease[1] is leased and flight.sequence:
            if flight.sequence not in self.engines[flight.job.backend].importing:
                flight.sequence.remote_tokens = 0  # It recomputes.
            self._end_lease(flight)

    def _end_lease(self, flight: Flight) -> None:
        if lease := flight.lease:
            flight.lease = None
            self.engines[lease[0]].release(lease[1])
            self._step(lease[0])

    def _end_steps(self, ranks: list[str]) -> None:
        for name in ranks:
            self._end_step(name)
        self._stepping.difference_update(ranks)
        self._step(ranks[0])

    def _end_step(self, name: str) -> None:
        engine, now, tokens_came = self.engines[name], self._now, self.scheduler.tokens_came
        prefilled, decoded, count = engine.end_step()
        for sequence in decoded:
            flight = sequence.owner
            job = flight.job
            left = flight.output - job.generated
            tokens_came(job, count if count < left else left, now)
            if left <= count:
                self._finish(flight, engine, sequence)
        for sequence in prefilled:
            (self._end_slice if sequence.owner.slice_end else self._first_token)(name, sequence)

    def _end_slice(self, name: str, sequence: Sequence[Flight]) -> None:
        self.engines[name].remove(sequence)  # Its blocks are now only in the evictable cache.
        self._run.slices += 1
        self._at(self._now + _SLICE_RETURN, self._slice_returned, sequence)

    def _slice_returned(self, sequence: Sequence[Flight]) -> None:
        if (flight := sequence.owner).sequence is sequence:
            flight.sequence = None
            self.scheduler.sliced(flight.job, sequence.cached, self._now)
            self._decide_at = self._now

    def _first_token(self, name: str, sequence: Sequence[Flight]) -> None:
        flight, engine = sequence.owner, self.engines[name]
        job = flight.job
        self.scheduler.prompt_counted(job, job.prompt_tokens, sequence.cached)
        if job.keeps_first_token or not flight.exporting:
            self.scheduler.tokens_came(job, 1, self._now)
        if job.generated >= flight.output:
            self._finish(flight, engine, sequence)
        elif flight.exporting:
            engine.remove(sequence, keep_kv=True)
            self._land(flight, name, sequence)
        self._decide_at = self._now

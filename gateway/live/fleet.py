"""Gives one model's scheduler a clock, and delivers its decisions to the requests."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from math import inf
from statistics import median_high
from time import monotonic
from typing import Protocol

from gateway.backends.bugs import report_bug
from gateway.config import Settings
from gateway.errors import Refusal, our_failure
from gateway.scheduling.decisions import Decision
from gateway.scheduling.job import Job
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.replicas.mirror import Mirror
from gateway.scheduling.replicas.reports import Report
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.snapshot import Unmeetable
from gateway.scheduling.types import BackendSpec
from gateway.telemetry.record import FleetRecord

_RECENT_JOBS = 50
_SECONDS_BETWEEN_RECORDS = 10.0


class LiveRequest(Protocol):
    request_id: str

    @property
    def why_unmovable(self) -> str | None: ...
    def obey(self, decision: Decision) -> None: ...
    def check_clocks(self, now: float, paused: float) -> None: ...
    def give_up(self, refusal: Refusal) -> None: ...


class Fleet:
    def __init__(self, name: str, settings: Settings, on_news: Callable[[], None]) -> None:
        self.name, self._on_news = name, on_news
        self.scheduler = Scheduler(POLICIES[settings.policy], settings.tuning())
        self.mirror = Mirror(self.scheduler, self.eligible)
        self.backends: set[str] = set()
        self._up: set[str] = set()
        # Each model's backends. Kept up to date in place, so that a running request can move to
        # a backend that was added later.
        self.serving: dict[str, set[str]] = {}
        # The same, by model and weights.
        self._alike: dict[tuple[str, str], set[str]] = {}
        self._weights: dict[str, Mapping[str, str]] = {}
        self.requests: dict[Job, LiveRequest] = {}
        self._recent: deque[Job] = deque(maxlen=_RECENT_JOBS)
        self._loop = asyncio.get_running_loop()
        self._soon = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._record_due = -inf

    def eligible(self, model: str) -> set[str]:
        return self.serving.setdefault(model, set())

    def alike(self, model: str, weights: str) -> set[str]:
        """Where an answer that those weights began may go on."""
        return self._alike.setdefault((model, weights), set())

    def least_loaded(self, model: str) -> list[str]:
        return self.scheduler.least_loaded(self.eligible(model))

    def unmeetable(self) -> list[Unmeetable]:
        return self.scheduler.unmeetable(list(self._recent))

    def record_if_due(self, now: float) -> FleetRecord | None:
        if now < self._record_due:
            return None
        self._record_due = now + _SECONDS_BETWEEN_RECORDS
        up = [self.scheduler.backend(name) for name in self._up]
        if not (usable := [backend for backend in up if not backend.draining]):
            return None
        return FleetRecord(
            backends=len(usable),
            requests=sum([b.requests + b.foreign for b in up]),
            chunk_size=median_high([b.chunk_size for b in usable]),
            kv_tokens=median_high([b.spec.kv_tokens or 0 for b in usable]) or None,
            max_sequences=median_high([b.max_sequences for b in usable]),
            transfers=any(b.spec.exports for b in usable) and any(b.spec.imports for b in usable),
        )

    def set_backend(self, spec: BackendSpec, up: bool, weights: Mapping[str, str]) -> None:
        """`weights` has each of its models."""
        self.backends.add(spec.name)
        (self._up.add if up else self._up.discard)(spec.name)
        self._set_models(spec.name, weights)
        self.scheduler.backend_changed(spec, up)
        self.decide_soon()

    def remove_backend(self, name: str) -> None:
        self.backends.remove(name)
        self._up.discard(name)
        self._set_models(name, {})
        del self._weights[name]
        self.scheduler.backend_removed(name)
        self.decide_soon()

    def _set_models(self, backend: str, weights: Mapping[str, str]) -> None:
        before, self._weights[backend] = self._weights.get(backend, {}), weights
        for model, old in before.items() - weights.items():
            self.eligible(model).discard(backend)
            self.alike(model, old).discard(backend)
            # Nothing shows on which side of the change these began, so they go on nowhere else.
            for job in self.scheduler.jobs_on(backend) if model in weights else ():
                if job.eligible is self.alike(model, old):
                    self.scheduler.eligible_changed(job, frozenset())
        for model, new in weights.items():
            self.eligible(model).add(backend)
            self.alike(model, new).add(backend)

    def heard(self, replica: str, report: Report, now: float) -> None:
        self.mirror.heard(replica, report, now)
        if report.jobs and (self.scheduler.waiting or not self._timer):
            self.decide_soon()

    def admit(self, job: Job, request: LiveRequest) -> None:
        self.requests[job] = request
        self.scheduler.arrived(job, monotonic())
        self.decide_soon()

    def release(self, job: Job, completed: bool) -> None:
        self.requests.pop(job, None)
        self.scheduler.finished(job, monotonic(), completed)
        if completed:
            self._recent.append(job)
        self.stage_changed()

    def stage_changed(self) -> None:
        if self.scheduler.waiting:
            self.decide_soon()
        elif self.mirror.has_news:
            self._on_news()

    def check_clocks(self, now: float, paused: float) -> None:
        for job, request in list(self.requests.items()):
            try:
                request.check_clocks(now, paused)
            except Exception as error:
                self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        """An error of ours ends the request that met it, and no other."""
        report_bug("A request could not be carried on", error)
        try:
            if request := self.requests.get(job):
                request.give_up(our_failure())
        except Exception as again:
            report_bug("A request could not be ended", again)
        if job in self.requests:
            self.release(job, completed=False)

    def decide_soon(self) -> None:
        """On the loop's next turn, so that no decision re-enters the request that caused it."""
        if not self._soon:
            self._soon = True
            self._loop.call_soon(self._decide)

    def _tick(self) -> None:
        self._timer, self._timer_due = None, inf
        self._decide()

    def _decide(self) -> None:
        self._soon = False
        now = monotonic()
        try:
            for decision in self.scheduler.decide(now):
                # An earlier decision of this batch may have ended it.
                if request := self.requests.get(decision.job):
                    try:
                        request.obey(decision)
                    except Exception as error:
                        self._fail(decision.job, error)
        finally:
            if self.mirror.has_news:
                self._on_news()
            due = self.scheduler.next_decision(now)
            if due < self._timer_due:
                if self._timer:
                    self._timer.cancel()
                self._timer = self._loop.call_later(due - now, self._tick)
                self._timer_due = due

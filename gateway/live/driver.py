"""Gives the scheduler a clock, and delivers its decisions to the requests that wait for them."""

import asyncio
from collections import deque
from math import inf
from time import monotonic
from typing import Protocol

from gateway.config import Settings
from gateway.scheduling.decisions import Decision
from gateway.scheduling.job import Job
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler

_RECENT_JOBS = 50


class LiveRequest(Protocol):
    request_id: str

    @property
    def why_unmovable(self) -> str | None: ...
    def obey(self, decision: Decision) -> None: ...
    def check_clocks(self, now: float) -> None: ...
    def shut_down(self) -> None: ...


class Driver:
    def __init__(self, settings: Settings) -> None:
        self.scheduler = Scheduler(POLICIES[settings.policy], settings.tuning())
        self.requests: dict[Job, LiveRequest] = {}
        self.recent: deque[Job] = deque(maxlen=_RECENT_JOBS)
        self._soon = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf

    def admit(self, job: Job, request: LiveRequest) -> None:
        self.requests[job] = request
        self.scheduler.arrived(job, monotonic())
        self.decide_soon()

    def release(self, job: Job, completed: bool) -> None:
        del self.requests[job]
        self.scheduler.finished(job, monotonic(), completed)
        job.prefix = ()
        if completed:
            self.recent.append(job)
        if self.scheduler.waiting:
            self.decide_soon()

    def decide_soon(self) -> None:
        """On the loop's next turn, so that no decision re-enters the request that caused it."""
        if not self._soon:
            self._soon = True
            asyncio.get_running_loop().call_soon(self._decide)

    def _tick(self) -> None:
        self._timer, self._timer_due = None, inf
        self._decide()

    def _decide(self) -> None:
        self._soon = False
        now = monotonic()
        try:
            for decision in self.scheduler.decide(now):
                self.requests[decision.job].obey(decision)
        finally:
            due = self.scheduler.next_decision(now)
            if due < self._timer_due:
                if self._timer:
                    self._timer.cancel()
                self._timer = asyncio.get_running_loop().call_later(due - now, self._tick)
                self._timer_due = due

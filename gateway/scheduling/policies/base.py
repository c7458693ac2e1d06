"""What a policy has to decide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gateway.scheduling.decisions import Landing, Move, Pause, Refuse, Start
from gateway.scheduling.fleet.view import FleetView
from gateway.scheduling.job import Job
from gateway.scheduling.load.backend import Backend


class Policy(ABC):
    def __init__(self, view: FleetView) -> None:
        self.view = view

    @property
    @abstractmethod
    def waiting(self) -> int: ...

    @property
    def queue_tick(self) -> float:
        """How often to look at the queue while any request waits."""
        return 0.01

    @abstractmethod
    def queued(self) -> list[Job]:
        """Other replicas' jobs too, which `waiting` does not count."""

    def waiting_by_tenant(self) -> dict[str, int]:
        return {}

    def retry_after(self, tenant: str, now: float) -> float:
        return 1.0

    @abstractmethod
    def enqueue(self, job: Job, now: float) -> None: ...

    @abstractmethod
    def withdraw(self, job: Job, now: float) -> None: ...

    @abstractmethod
    def dispatch(self, now: float) -> list[Start | Refuse]:
        """Takes from the queue the jobs that should start, or be refused, now."""

    def choose_decoder(self, job: Job, source: Backend, now: float) -> Landing:
        return Landing(source.name, "pinned")

    def tick(self, now: float) -> Sequence[Move | Pause]:
        return []


class Immediate(Policy):
    """A policy with no queue: every request is sent the moment that it arrives."""

    def __init__(self, view: FleetView) -> None:
        super().__init__(view)
        self._arrived: list[Job] = []

    @abstractmethod
    def route(self, job: Job, backends: list[Backend], now: float) -> Start: ...

    @property
    def waiting(self) -> int:
        return len(self._arrived)

    def queued(self) -> list[Job]:
        return list(self._arrived)

    def enqueue(self, job: Job, now: float) -> None:
        if not job.owner:
            self._arrived.append(job)

    def withdraw(self, job: Job, now: float) -> None:
        if not job.owner:
            self._arrived.remove(job)

    def dispatch(self, now: float) -> list[Start | Refuse]:
        arrived, self._arrived = self._arrived, []
        return [self.route(job, self.view.candidates(job), now) for job in arrived]

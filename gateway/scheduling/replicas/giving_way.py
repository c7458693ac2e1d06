"""When the policy picks another replica's job for a backend, that replica is given time to act."""

from gateway.scheduling import thresholds as tuned
from gateway.scheduling.job import Job, Stage
from gateway.scheduling.load.backend import Backend


class GivingWay:
    def __init__(self) -> None:
        self._left: dict[Backend, tuple[Job, float]] = {}

    def leave(self, backend: Backend, job: Job, now: float) -> None:
        self._left[backend] = job, now + tuned.LEAVE_FOR
        job.wait.passed_over_until = now + tuned.PASS_OVER

    def not_left(self, backends: list[Backend], now: float) -> list[Backend]:
        if self._left:
            left = self._left.items()
            self._left = {b: (j, t) for b, (j, t) in left if j.stage is Stage.QUEUED and now < t}
        return [b for b in backends if b not in self._left]

"""Takes many like decode steps as one event, so that an hour of long contexts is quick to run."""

from collections.abc import Callable

from gateway.lab.engine import Engine
from gateway.lab.simulation.flight import Flight
from gateway.scheduling.job import Job

# They share one duration, though their contexts grow.
_MOST_STEPS = 64


class Stretch:
    """Its steps are handed out whenever anyone looks, but for the last, which ends as any other."""

    def __init__(self, engine: Engine[Flight], start: float, step: float) -> None:
        left = [s.owner.output - s.owner.job.generated for s in engine.decoding]
        self.steps = min(engine.like_steps(), _MOST_STEPS, *left)
        self._engine, self._start, self._step = engine, start, step

    @property
    def end(self) -> float:
        return self._start + self.steps * self._step

    def catch_up(self, now: float, tokens_came: Callable[[Job, int, float], None]) -> None:
        done = min(int((now - self._start) / self._step), self.steps - 1)
        if done > 0:
            self.steps -= done
            self._start += done * self._step
            for sequence in self._engine.decode(done):
                job = sequence.owner.job
                stall = job.stall
                tokens_came(job, done, self._start)
                job.stall = max(stall, self._step)

"""Keeps the modelled engines stepping in virtual time, for as long as they have work."""

from collections.abc import Callable

from gateway.lab.engine import Engine, Sequence
from gateway.lab.simulation.flight import Flight
from gateway.lab.simulation.timeline import Timeline
from gateway.scheduling.job import Job

# A stretch's steps share one duration, though their contexts grow.
_MOST_STEPS = 64


class Steps:
    def __init__(
        self,
        time: Timeline,
        engines: dict[str, Engine[Flight]],
        ranks: int,
        stretches: bool,
        tokens_came: Callable[[Job, int, float], None],
        step_ended: Callable[[str], None],
        imported: Callable[[tuple[str, Sequence[Flight]]], None],
    ) -> None:
        """Each `ranks` engines step together. `tokens_came` is for the steps of a stretch."""
        self._time, self._engines = time, engines
        self._tokens_came, self._step_ended, self._imported = tokens_came, step_ended, imported
        names = list(engines)
        groups = [names[start : start + ranks] for start in range(0, len(names), ranks)]
        self._ranks = {name: group for group in groups for name in group}
        self._takes_stretches = stretches and ranks == 1
        self._stretches: dict[str, _Stretch] = {}
        self._stepping: set[str] = set()

    def wake(self, name: str) -> None:
        """That engine may have new work."""
        if name in self._stepping:
            return self.cut_stretch(name)
        ranks, time = self._ranks[name], self._time
        if seconds := max([self._begin(rank) for rank in ranks]):
            self._stepping.update(ranks)
            if self._takes_stretches and self._engines[name].like_steps() > 1:
                stretch = self._stretches[name] = _Stretch(self._engines[name], time.now, seconds)
                time.at(stretch.end, self._end_stretch, (name, stretch))
            else:
                time.after(seconds, self._end, ranks)

    def catch_up(self) -> None:
        for stretch in self._stretches.values():
            stretch.catch_up(self._time.now, self._tokens_came)

    def cut_stretch(self, name: str) -> None:
        """Something has changed on the engine, so the step that it is in is its stretch's last."""
        if stretch := self._stretches.pop(name, None):
            stretch.catch_up(self._time.now, self._tokens_came)
            stretch.steps = 1
            self._time.at(max(stretch.end, self._time.now), self._end, self._ranks[name])

    def _end_stretch(self, ended: "tuple[str, _Stretch]") -> None:
        name, stretch = ended
        if self._stretches.get(name) is stretch:
            self._stretches.pop(name).catch_up(self._time.now, self._tokens_came)
            self._end(self._ranks[name])

    def _begin(self, name: str) -> float:
        engine = self._engines[name]
        seconds, imports = engine.begin_step()
        for sequence in imports:
            self._time.after(engine.import_seconds(sequence), self._imported, (name, sequence))
        return seconds

    def _end(self, ranks: list[str]) -> None:
        for name in ranks:
            self._step_ended(name)
        self._stepping.difference_update(ranks)
        self.wake(ranks[0])


class _Stretch:
    """Many like decode steps as one event, so that an hour of long contexts is quick to run.

    They are handed out whenever anyone looks, but for the last, which ends as any other.
    """

    def __init__(self, engine: Engine[Flight], start: float, step: float) -> None:
        left = [s.owner.left for s in engine.decoding]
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
                flight = sequence.owner
                flight.left -= done
                if flight.is_observed:
                    stall = flight.job.stall
                    tokens_came(flight.job, done, self._start)
                    flight.job.stall = max(stall, self._step)

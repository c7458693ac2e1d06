"""Each policy at its best settings on one trial, for `simulate`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gateway.lab.cores import on_every_core
from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE, judge, steady
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.simulation.tuning import UNTUNED, best_knob, climb, starting_point
from gateway.lab.traffic import OpenLoop

# Baselines are tuned on other requests than those that they are measured on.
TUNING_SEED_OFFSET = 1000
_CURVE = (0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)


@dataclass
class Comparison:
    trial: Trial
    # Without one, each policy is measured at its own goodput.
    load: float | None
    connector: bool = True
    # Fixed for every policy, and then none is tuned.
    chunk_size: int | None = None

    def measure(self, policy: str) -> dict[str, Any]:
        trial, (deployment, guess) = self.trial, self._deployment(policy)
        if self.load:
            return trial.report(deployment, self.load)
        goodput = trial.goodput(deployment, guess)
        rate = goodput or 0.1 * trial.bound
        strict = min(trial.goodput(deployment, 0.8 * rate, 0.02, STRICT_SHARE), goodput)
        run = trial.settled_run(deployment, rate)
        if goodput and judge(run.outcomes).score() < GOODPUT_SHARE:
            # Goodput lies between a rate that passed and one that failed, up to 2% apart.
            rate /= 1.02
            run = trial.settled_run(deployment, rate)
        return trial.report(deployment, rate, run) | {"goodput": goodput, "goodput_99": strict}

    def _deployment(self, policy: str) -> tuple[Deployment, float | None]:
        """With its goodput, if tuning found that."""
        traffic, size = self.trial.traffic, self.chunk_size
        other = replace(self.trial, seed=self.trial.seed + TUNING_SEED_OFFSET)
        if not isinstance(traffic, OpenLoop):
            start = Deployment(policy, size or 2048, connector=self.connector)
            return start if size else best_knob(other, start, self.load or 1), None
        start = replace(starting_point(self.trial, policy), connector=self.connector)
        if size:
            return replace(start, chunk_size=size, prefill_chunk_size=size), None
        if policy in UNTUNED:
            return start, None
        return climb(replace(other, traffic=replace(traffic, recorded=())), start)


def draw(trial: Trial, results: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    """Each curve is centred on its own policy's rate; the scatter is at the first policy's."""
    from gateway.lab.plots import plot

    deployments = {result["name"]: Deployment(**result["settings"]) for result in results}
    points = [(result["name"], share * result["rate"]) for result in results for share in _CURVE]

    def in_slo(point: tuple[str, float]) -> float:
        return attainment(steady(trial.run(deployments[point[0]], point[1]).outcomes))

    curves: dict[str, list[tuple[float, float]]] = {name: [] for name in deployments}
    for (name, rate), share in on_every_core(in_slo, points):
        curves[name].append((rate, share))
    rate = results[0]["rate"]
    scatters = {n: trial.run(deployments[n], rate).outcomes for n in list(deployments)[:2]}
    plot(path, title, curves, scatters, rate)

"""Each policy at its best settings on one workload, for `simulate`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE, judge, report, steady
from gateway.lab.outcomes import attainment
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads.base import Request

# Baselines are tuned on other requests than those that they are measured on.
TUNING_SEED_OFFSET = 1000
_CURVE = (0.5, 0.75, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0)


@dataclass
class Comparison:
    experiment: Experiment
    connector: bool = True
    # Fixed for every policy; otherwise 2,048 for ours and for stock, and searched for the rest.
    chunk_size: int | None = None
    # Played in place of a sample at the rate given.
    recorded: Sequence[Request] = ()
    deployments: dict[str, Deployment] = field(default_factory=dict)
    results: list[dict[str, Any]] = field(default_factory=list)

    def add(self, policy: str, rate: float | None) -> None:
        """Measures at `rate`, or else at the policy's own goodput."""
        experiment = self.experiment
        deployment = replace(experiment.starting_point(policy), connector=self.connector)
        guess = None
        if self.chunk_size:
            size = self.chunk_size
            deployment = replace(deployment, chunk_size=size, prefill_chunk_size=size)
        elif policy not in ("taichi", "stock"):
            tuning = replace(experiment, seed=experiment.seed + TUNING_SEED_OFFSET)
            deployment, guess = tuning.tune(deployment)
        result: dict[str, Any] = {"name": policy, "settings": asdict(deployment)}
        if rate is None:
            result["goodput"] = experiment.goodput(deployment, guess)
            rate = result["goodput"] or 0.1 * experiment.bound()
            strict = experiment.goodput(deployment, 0.8 * rate, 0.02, STRICT_SHARE)
            result["goodput_99"] = min(strict, result["goodput"])
            run = experiment.settled_run(deployment, rate)
            if result["goodput"] and judge(run.outcomes).score() < GOODPUT_SHARE:
                # Goodput lies between a rate that passed and one that failed, up to 2% apart.
                rate /= 1.02
                run = experiment.settled_run(deployment, rate)
        elif self.recorded:
            run = experiment.simulator(deployment).run(self.recorded)
        else:
            run = experiment.run(deployment, rate)
        counts = {"preemptions": run.preemptions, "seams": dict(run.seams), "slices": run.slices}
        self.results.append(result | {"rate": rate} | report(run.outcomes) | counts)
        self.deployments[policy] = deployment

    def draw(self, path: Path) -> None:
        rates = {result["name"]: result["rate"] for result in self.results}
        draw(self.experiment, self.deployments, rates, path)


def draw(
    experiment: Experiment, deployments: dict[str, Deployment], rates: dict[str, float], path: Path
) -> None:
    """Each curve is centred on its own policy's rate; the scatter is at the first policy's."""
    from gateway.lab.plots import plot

    def curve(name: str) -> Sequence[tuple[float, float]]:
        tried = [share * rates[name] for share in _CURVE]
        runs = ((r, experiment.run(deployments[name], r)) for r in tried)
        return [(r, attainment(steady(run.outcomes))) for r, run in runs]

    rate = next(iter(rates.values()))
    scatters = {n: experiment.run(deployments[n], rate).outcomes for n in list(deployments)[:2]}
    title = f"{experiment.workload.name} on {len(experiment.fleet)} backends (simulated)"
    plot(path, title, {name: curve(name) for name in deployments}, scatters, rate)

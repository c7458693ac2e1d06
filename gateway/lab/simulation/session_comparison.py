"""Each policy on one closed loop of sessions, for `simulate --sessions`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.lab.simulation.closed_loop import KNOBS, ClosedLoop
from gateway.lab.simulation.comparison import TUNING_SEED_OFFSET
from gateway.lab.simulation.deployments import SESSION_POLICIES, Deployment

COMPARED = ("taichi", "stock", "cache-aware", *SESSION_POLICIES)


@dataclass
class SessionComparison:
    loop: ClosedLoop
    connector: bool = True
    # For every policy. If it is given, no baseline is tuned.
    chunk_size: int | None = None
    on_run: Callable[[str], None] = lambda doing: None
    results: list[dict[str, Any]] = field(default_factory=list)

    def add(self, policy: str) -> None:
        deployment = Deployment(policy, connector=self.connector)
        if self.chunk_size:
            deployment = replace(deployment, chunk_size=self.chunk_size)
        elif policy in KNOBS:
            self.on_run(f"tuning {policy}")
            other = replace(self.loop, seed=self.loop.seed + TUNING_SEED_OFFSET)
            deployment = other.tuned(deployment)
        self.on_run(f"running {policy}")
        self.results.append(self.loop.measure(deployment))

"""Coding-agent sessions in a closed loop, simulated: each policy as the contexts outgrow the KV.

python -m loadtests.sessions --trace DIR [--cell 2x] [--policy taichi] [--seed 1] [--tuning-half]
"""

import argparse
import json
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean
from time import process_time

from gateway.lab.hardware import roofline
from gateway.lab.hardware.profile import A100
from gateway.lab.kv_cache import Offload
from gateway.lab.simulation.closed_loop import KNOBS, ClosedLoop
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.replicas import Replicas
from gateway.lab.turns import Window
from gateway.lab.workloads.base import Request
from gateway.lab.workloads.coding_agents import coding_agents
from gateway.lab.workloads.session_files import read_sessions
from gateway.lab.workloads.sessions import LONGEST_THINK, fitted, scaled
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.sharing import DELAY

BACKENDS, SEEDS, WINDOW = 4, (1, 2, 3), Window(600, 2400)
BASELINES = ("sticky", "cache-aware", "session-admission")
# Qwen3-30B-A3B in 16 bits on two H100s, with the 256K context of its Coder variant.
PROFILE = replace(
    roofline.derive("2xh100", roofline.find_gpu("h100"), roofline.find_shape("qwen3-30b-a3b"), 2),
    max_model_len=262_144,
    kv_tokens=891_000,
)


@dataclass(frozen=True)
class Cell:
    # Live sessions for each backend.
    each: int
    # The offload tier, in units of the KV, and whether the scheduler is told of it.
    offload: float = 0
    told: bool = True
    replicas: int = 1
    # Batch requests that are outstanding at all times, for each backend.
    flood: int = 0
    # Prompts, answers and KV are multiplied by `size`, and think times by `think`.
    size: float = 1
    think: float = 1
    # On A100s with a dense model, and their own KV, which is twice the scaled one.
    slow: bool = False
    connector: bool = False


CELLS = {
    "0.9x": Cell(8),
    "1.4x": Cell(12),
    "2x": Cell(18),
    "3x": Cell(27),
    "3x-offload": Cell(27, offload=4),
    "3x-offload-untold": Cell(27, offload=4, told=False),
    "2x-replicas": Cell(18, replicas=4),
    "2x-flood": Cell(18, flood=16),
    "2x-connector": Cell(18, connector=True),
    "2x-eighth": Cell(18, size=1 / 8, think=0.5),
    "3x-eighth": Cell(27, size=1 / 8, think=0.5),
    "2x-eighth-a100": Cell(36, size=1 / 8, think=0.5, slow=True),
    "3x-eighth-a100": Cell(54, size=1 / 8, think=0.5, slow=True),
}


@cache
def _recorded(trace):
    sessions = read_sessions(Path(trace)) if trace else coding_agents()
    return [s for s in fitted(sessions, PROFILE.max_model_len - 512) if len(s.turns) > 1]


@cache
def sessions_of(trace, tuning_half, size=1, think=1):
    """Every other session is for tuning. With no `trace`, they are the built-in ones."""
    half = _recorded(trace)[0 if tuning_half else 1 :: 2]
    return half if size == think == 1 else scaled(half, size, think)


def closed_loop(cell, trace=None, seed=1, tuning_half=False, policy="taichi", window=WINDOW):
    cell = CELLS.get(cell, cell)
    profile = A100 if cell.slow else replace(PROFILE, kv_tokens=int(cell.size * PROFILE.kv_tokens))
    sessions = sessions_of(trace, tuning_half, cell.size, cell.think)
    loop = ClosedLoop(sessions, [profile] * BACKENDS, cell.each * BACKENDS, window, seed)
    loop.longest_think = cell.think * LONGEST_THINK
    if cell.offload:
        loop.offload = Offload(int(cell.offload * profile.kv_tokens), told=cell.told)
    if cell.replicas > 1 and policy not in BASELINES:
        loop.replicas = lambda: Replicas(
            [Scheduler(POLICIES[policy]) for _ in range(cell.replicas)], DELAY
        )
    random, batch = Random(seed), BUILT_IN_CLASSES["batch"]
    loop.background = [
        Request(int(cell.size * random.uniform(8000, 56_000)), random.randint(100, 500), slo=batch)
        for _ in range(cell.flood * BACKENDS)
    ]
    return loop


def run(cell, policy="taichi", trace=None, seed=1, tuning_half=False, knob=0, window=WINDOW):
    """One run of one cell, which is a name in `CELLS` or a `Cell`."""
    deployment = Deployment(policy, knob=knob, connector=CELLS.get(cell, cell).connector)
    return closed_loop(cell, trace, seed, tuning_half, policy, window).measure(deployment)


def best_knob(cell, policy, trace=None, window=WINDOW):
    if policy not in KNOBS:
        return 0
    loop = closed_loop(cell, trace, 0, True, policy, window)
    return loop.tuned(Deployment(policy, connector=False)).knob


def measure(cell, policy="taichi", trace=None, seeds=SEEDS, tuning_half=False, window=WINDOW):
    """A row of the table: means over the seeds, but the longest wait of any."""
    knob = best_knob(cell, policy, trace, window)
    runs = [run(cell, policy, trace, seed, tuning_half, knob, window) for seed in seeds]

    def mean(key, rank=None):
        return fmean([(r[key][rank] if rank else r.get(key)) or 0 for r in runs])

    keys = "turns_per_s attainment cache_hits new_session_wait_s lost_minutes_per_hour"
    row = {key: mean(key) for key in (*keys.split(), "contexts_over_kv", "background_per_s")}
    row |= {rank: mean("ttft_s", rank) for rank in ("p50", "p99")}
    row |= {"max": max(r["ttft_s"]["max"] for r in runs), "each": [r["turns_per_s"] for r in runs]}
    failed = sum(sum(r["errors"].values()) for r in runs)
    return row | {"cell": cell, "policy": policy, "knob": knob, "failed": failed}


HEADING = """\
| Cell | Contexts ÷ KV | Policy | Turns/s | In SLO | Hits | TTFT p50/p99/max, s | New session, s \
| Lost, min/h | Notes |
|---|---|---|---|---|---|---|---|---|---|"""


def line(row):
    notes = [" ".join(f"{rate:.2f}" for rate in row["each"])] * (len(row["each"]) > 1)
    notes += [f"{row['failed']} failed"] * bool(row["failed"])
    notes += [f"{row['background_per_s']:.2f} batch/s"] * bool(row["background_per_s"])
    name = f"{row['policy']} ({row['knob']:g})" if row["knob"] else row["policy"]
    return (
        f"| {row['cell']} | {row['contexts_over_kv']:.1f} | {name} | {row['turns_per_s']:.2f} "
        f"| {row['attainment']:.1%} | {row['cache_hits']:.1%} "
        f"| {row['p50']:.1f}/{row['p99']:.0f}/{row['max']:.0f} | {row['new_session_wait_s']:.1f} "
        f"| {row['lost_minutes_per_hour']:.1f} | {'; '.join(notes)} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--trace", help="recorded sessions; the built-in ones by default")
    add("--cell", action="append", choices=CELLS, help="repeatable; all by default")
    add("--policy", action="append", help="repeatable; ours and the baselines by default")
    add("--seed", action="append", type=int, help="repeatable; three by default")
    add("--tuning-half", action="store_true", help="in place of the half that is reported")
    add("--seconds", type=float, default=WINDOW.seconds, help="measured, after the warm-up")
    add("--json", action="store_true")
    given = parser.parse_args()
    window, seeds = replace(WINDOW, seconds=given.seconds), given.seed or SEEDS
    if not given.json:
        print(HEADING)
    for cell in given.cell or CELLS:
        for policy in given.policy or (*BASELINES, "taichi"):
            began = process_time()
            row = measure(cell, policy, given.trace, seeds, given.tuning_half, window)
            row["cpu_s"] = process_time() - began
            print(json.dumps(row) if given.json else line(row), flush=True)


if __name__ == "__main__":
    main()

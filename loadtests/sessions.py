"""Coding-agent sessions in a closed loop, simulated: each policy as the contexts outgrow the KV.

python -m loadtests.sessions --trace DIR [--cell 2x] [--policy taichi] [--seed 1] [--tuning-half]
"""

import argparse
import json
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean

from gateway.lab.hardware import roofline
from gateway.lab.hardware.gpus import find_gpu
from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.shapes import find_shape
from gateway.lab.kv_cache import Offload
from gateway.lab.reports import comparison
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.simulation.tuning import best_knob
from gateway.lab.traffic import ClosedLoop, Window
from gateway.lab.workloads.base import Request, untold
from gateway.lab.workloads.coding_agents import coding_agents
from gateway.lab.workloads.session_files import read_sessions
from gateway.lab.workloads.sessions import LONGEST_THINK, fitted
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.sharing import gateways

BACKENDS, SEEDS, WINDOW = 4, (1, 2, 3), Window(600, 2400)
BASELINES = ("sticky", "cache-aware", "session-admission")
# Qwen3-30B-A3B in 16 bits on two H100s, with the 256K context of its Coder variant.
PROFILE = replace(
    roofline.derive("2xh100", find_gpu("h100"), find_shape("qwen3-30b-a3b"), 2),
    max_model_len=262_144,
    kv_tokens=891_000,
)


def scaled(sessions, size, think):
    """Prompts and answers times `size`, and think times times `think`."""

    def tokens(count):
        return max(round(count * size), 1)

    def scale(turn):
        segments = tuple([(name, round(length * size) or 1) for name, length in turn.segments])
        own = turn.prompt - sum([length for _, length in turn.segments])
        return replace(
            turn,
            prompt=sum([length for _, length in segments]) + (own and tokens(own)),
            output=tokens(turn.output),
            at=turn.at * think,
            segments=segments,
            tool_call_tokens=turn.tool_call_tokens and tokens(turn.tool_call_tokens),
            added=turn.added and tokens(turn.added),
        )

    return [session.changed(scale) for session in sessions]


@dataclass
class WithBatchWork(ClosedLoop):
    # Each is sent again, with a new prompt, as soon as it ends.
    batch: list[Request] = field(default_factory=list)

    def script(self, *arguments):
        script, numbers = super().script(*arguments), count()

        def again(request):
            return replace(request, at=0.1, session=f"batch-{next(numbers)}")

        def after(request):
            return [again(request)] if request.slo.is_batch else script.after(request)

        return replace(script, requests=[*script.requests, *map(again, self.batch)], after=after)

    def report(self, outcomes, load):
        served = [o.request for o in self.counted(outcomes) if not o.error]
        done = [request for request in served if request.slo.is_batch]
        seconds = sum(PROFILE.least_seconds(request.prompt, request.output) for request in done)
        turns = [o for o in outcomes if not o.request.slo.is_batch]
        return super().report(turns, load) | {
            "batch_share": seconds / BACKENDS / self.window.seconds
        }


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
    # The gateway is given no SLO, and the turns are still judged by theirs.
    no_slos: bool = False

    @property
    def live(self):
        return self.each * BACKENDS

    def trial(self, trace=None, seed=1, tuning_half=False, window=WINDOW):
        """Every other session is for tuning. With no `trace`, they are the built-in ones."""
        sessions = _recorded(trace)[0 if tuning_half else 1 :: 2]
        if self.size != 1 or self.think != 1:
            sessions = scaled(sessions, self.size, self.think)
        if self.no_slos:
            sessions = [session.changed(untold) for session in sessions]
        random, slo = Random(seed), BUILT_IN_CLASSES["batch"]
        batch = [
            Request(
                int(self.size * random.uniform(8000, 56_000)), random.randint(100, 500), slo=slo
            )
            for _ in range(self.flood * BACKENDS)
        ]
        traffic = WithBatchWork(sessions, window, self.think * LONGEST_THINK, batch)
        profile = (
            A100 if self.slow else replace(PROFILE, kv_tokens=int(self.size * PROFILE.kv_tokens))
        )
        tier = Offload(int(self.offload * profile.kv_tokens), told=self.told)
        return Trial(traffic, [profile] * BACKENDS, seed, offload=tier if self.offload else None)


CELLS = {
    "0.9x": Cell(8),
    "1.4x": Cell(12),
    "2x": Cell(18),
    "3x": Cell(27),
    "3x-offload": Cell(27, offload=4),
    "3x-offload-untold": Cell(27, offload=4, told=False),
    "2x-replicas": Cell(18, replicas=4),
    "2x-flood": Cell(18, flood=16),
    "2x-no-slos": Cell(18, no_slos=True),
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


def measure(cell, policy, trace, seeds, tuning_half, window):
    """Means over the seeds, but the longest wait of any."""
    start = Deployment(policy, connector=cell.connector)
    deployment = best_knob(cell.trial(trace, 0, True, window), start, cell.live)
    trials = [cell.trial(trace, seed, tuning_half, window) for seed in seeds]
    if cell.replicas > 1 and policy not in BASELINES:
        trials = [
            replace(t, scheduler=partial(gateways, *[policy] * cell.replicas)) for t in trials
        ]
    runs = [trial.report(deployment, cell.live) for trial in trials]
    result = _mean(runs)
    result["ttft_s"]["max"] = max(run["ttft_s"]["max"] for run in runs)
    each = " ".join(f"{run['turns_per_s']:.2f}" for run in runs)
    batch = f"batch work had {result['batch_share']:.1%} of the fleet's time"
    said = f"knob {deployment.knob:g}; turns/s by seed {each}; {batch}"
    return result | {"name": policy, "settings": runs[0]["settings"], "warnings": [said]}


def _mean(values):
    """Of each number in the reports. A count that one of them lacks is 0."""
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value.get(key, 0) for value in values]) for key in keys}
    if not all(isinstance(value, int | float) for value in values):
        return None
    return fmean(values)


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
    for name in given.cell or CELLS:
        results = [
            measure(CELLS[name], policy, given.trace, seeds, given.tuning_half, window)
            for policy in given.policy or (*BASELINES, "taichi")
        ]
        if given.json:
            print(json.dumps({"cell": name, "results": results}), flush=True)
        else:
            print(f"Simulated: {name}.", comparison(results), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()

"""Replays the start of a trace against four emulated backends, under `aggregated` and `taichi`.

    python -m loadtests.replay --trace AzureLLMInferenceTrace_code.csv
    python -m loadtests.replay --too-slow

With --too-slow the backends cannot meet the default SLO, and nobody has set another.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from gateway.lab.reports import comparison
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Recorded
from gateway.lab.workloads.traces import read_trace
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.rig import Rig, bench


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--trace", type=Path)
    source.add_argument("--too-slow", action="store_true")
    parser.add_argument("--rate", type=float, default=4.0)
    parser.add_argument("--requests", type=int, default=800)
    args = parser.parse_args()
    if args.too_slow:
        prompts, outputs = (
            synthetic.lognormal(500, 1, 16, 4000),
            synthetic.lognormal(40, 0.6, 4, 150),
        )
        workload = synthetic.independent("short", prompts, outputs, BUILT_IN_CLASSES["chat"])
        speed, rate, count = "0.15", 2.0, 200
    else:
        rows = [replace(r, slo=synthetic.slo("code", 3, 80)) for r in read_trace(args.trace)]
        workload = Recorded(args.trace.name, rows, real_times=True)
        speed, rate, count = "1", args.rate, args.requests
    results = []
    for policy in ("aggregated", "taichi"):
        with Rig() as rig:
            url = rig.gateway(rig.emulators(4, "--speed", speed), "--policy", policy)
            results.append(bench(policy, url, workload, rate, count))
    print("Emulated.", comparison(results), sep="\n")
    for result in results:
        times = {rank: round(seconds, 2) for rank, seconds in result["end_to_end_s"].items()}
        print(f"{result['name']}: end to end, s: {times}")


if __name__ == "__main__":
    main()

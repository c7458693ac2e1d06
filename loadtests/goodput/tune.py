"""Searches each baseline's best settings, row by row, and stores them in baselines.json.

python -m loadtests.goodput.tune --traces DIR [--only TEXT] [--again]
"""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from gateway.lab.cores import on_every_core
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.tuning import climb, starting_point
from loadtests.goodput.rows import rows

STORE = Path(__file__).with_name("baselines.json")
TUNING_SEED = 1
PINNING = ("stock", "aggregated", "predicted-latency", "shortest-first")
SPLITTING = ("disaggregated", "split-shortest-first", "taichi-in-engine", "taichi-paper")


def load():
    return json.loads(STORE.read_text())["rows"] if STORE.exists() else {}


def deployment(row, stored):
    return Deployment(**stored["settings"], connector=row.connector)


def tune_row(row, stored):
    trial, found = row.trial(TUNING_SEED), dict(stored)
    for policy in PINNING + SPLITTING * row.connector:
        if policy in found:
            continue
        start, guess = starting_point(trial, policy), None
        if policy == "taichi-paper":
            start = replace(deployment(row, found["taichi-in-engine"]), policy=policy)
        elif policy == "split-shortest-first":
            plain = found["disaggregated"]
            start = replace(deployment(row, plain), policy=policy, knob=start.knob)
            guess = plain["goodput"]
        elif policy in ("predicted-latency", "shortest-first"):
            start = replace(start, chunk_size=found["aggregated"]["settings"]["chunk_size"])
            guess = found["aggregated"]["goodput"]
        best, goodput = climb(trial, replace(start, connector=row.connector), guess)
        settings = {k: v for k, v in asdict(best).items() if k != "connector"}
        found[policy] = {"settings": settings, "goodput": round(goodput, 3)}
    return found


def save(stored):
    def row(name):
        lines = [f'  "{policy}": {json.dumps(found)}' for policy, found in stored[name].items()]
        return f' "{name}": {{\n' + ",\n".join(lines) + "\n }"

    STORE.write_text('{"version": 1, "rows": {\n' + ",\n".join(map(row, stored)) + "\n}}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, required=True)
    parser.add_argument("--only", default="", help="only rows whose name holds this text")
    parser.add_argument("--again", action="store_true", help="also those that are stored")
    args = parser.parse_args()
    stored = load()
    chosen = [row for row in rows(args.traces) if args.only in row.name]
    kept = {} if args.again else stored
    for row, found in on_every_core(lambda row: tune_row(row, kept.get(row.name, {})), chosen):
        stored[row.name] = found
        save(stored)
        print(row.name, {policy: f["goodput"] for policy, f in found.items()}, flush=True)


if __name__ == "__main__":
    main()

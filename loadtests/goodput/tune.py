"""Searches each baseline's best settings, row by row, and stores them in baselines.json.

python -m loadtests.goodput.tune --traces DIR [--only TEXT] [--again]
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from itertools import groupby, repeat
from pathlib import Path

from gateway.lab.simulation.deployments import Deployment
from loadtests.goodput.rows import rows

STORE = Path(__file__).with_name("baselines.json")
TUNING_SEED = 1
PINNING = ("stock", "aggregated", "predicted-latency", "shortest-first")


def baselines(row):
    names = list(PINNING)
    if row.group == "prefix" or "agents" in row.name:
        names.append("cache-aware")
    if row.connector:
        names += ["disaggregated", "split-shortest-first", "taichi-in-engine"]
        names += ["taichi-paper"] * (not row.like)
    return names


def load():
    return json.loads(STORE.read_text())["rows"] if STORE.exists() else {}


def deployment(row, stored):
    return Deployment(**stored["settings"], connector=row.connector)


def tune_row(traces, name, stored):
    row = next(row for row in rows(traces) if row.name == name)
    experiment, found = row.experiment(TUNING_SEED), dict(stored.get(name, {}))
    like = stored.get(row.like, {})
    for policy in baselines(row):
        if policy in found:
            continue
        if row.group == "slow link" and policy in PINNING:
            found[policy] = like[policy]  # It never uses the link.
            continue
        start, guess = experiment.starting_point(policy), None
        if policy in like:
            start = deployment(row, like[policy])
            guess = like[policy]["goodput"] * (0.8 if row.group == "unequal GPUs" else 1)
        elif policy == "taichi-paper":
            start = replace(deployment(row, found["taichi-in-engine"]), policy=policy)
        elif policy == "split-shortest-first":
            plain = found["disaggregated"]
            start = replace(deployment(row, plain), policy=policy, knob=start.knob)
            guess = plain["goodput"]
        elif policy in ("predicted-latency", "cache-aware", "shortest-first"):
            start = replace(start, chunk_size=found["aggregated"]["settings"]["chunk_size"])
            guess = found["aggregated"]["goodput"]
        best, goodput = experiment.tune(replace(start, connector=row.connector), guess)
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
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    stored = load()
    chosen = [row for row in rows(args.traces) if args.only in row.name]
    for row in chosen * args.again:
        stored.pop(row.name, None)
    # A variant starts from its steady row's result, so those have to be stored first.
    for _, group in groupby(chosen, key=lambda row: bool(row.like)):
        names = [row.name for row in group]
        with ProcessPoolExecutor(args.jobs) as pool:
            results = pool.map(tune_row, repeat(args.traces), names, repeat(dict(stored)))
            for name, found in zip(names, results, strict=True):
                stored[name] = found
                save(stored)
                print(name, {policy: f["goodput"] for policy, f in found.items()}, flush=True)


if __name__ == "__main__":
    main()

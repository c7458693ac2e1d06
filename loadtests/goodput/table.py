"""Makes the goodput tables and their plots again, from the stored baseline settings.

    python -m loadtests.goodput.table --traces DIR [--only TEXT] [--out DIR]

Everything is simulated, on a seed that neither the baselines nor our policy were tuned on.
"""

import argparse
import json
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import attainment, summarise
from gateway.lab.simulation.comparison import draw
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Adjusted
from gateway.scheduling.types import Slo
from loadtests.goodput import ablations, markdown, tune
from loadtests.goodput.rows import rows

SEED = 7
OURS = Deployment("taichi")
PLOTTED = ("mixed classes", "Azure code 3/80, real times")
# A variant's baselines are measured again only if they came this close to the best when tuned.
CONTENDER = 0.93


def measure_row(traces, name, out):
    row = next(row for row in rows(traces) if row.name == name)
    experiment, stored = row.experiment(SEED), tune.load()[name]
    best_tuned = max(found["goodput"] for found in stored.values())
    deployments = {policy: tune.deployment(row, found) for policy, found in stored.items()}
    goodputs = {
        policy: experiment.goodput(deployments[policy], found["goodput"] or None)
        for policy, found in stored.items()
        if not row.like or found["goodput"] >= CONTENDER * best_tuned
    }
    best, ours = max(goodputs, key=goodputs.get), replace(OURS, connector=row.connector)
    rate = experiment.goodput(ours, 1.02 * goodputs[best])
    result = {"name": name, "group": row.group, "bound": experiment.bound(), "baselines": goodputs}
    result["taichi"] = rate

    if row.group == "prefix" or rate < 0.98 * goodputs[best]:
        # As `plan` does: try the chunk size that suits plain routing, and twice that.
        small, planned = deployments["aggregated"].chunk_size, (rate, ours.chunk_size)
        for chunk in (2 * small, small):
            smaller = replace(ours, chunk_size=min(chunk, 2048))
            if experiment.score(smaller, 1.015 * planned[0]) >= 0.9:
                planned = experiment.goodput(smaller, 1.045 * planned[0]), smaller.chunk_size
        result["planned"] = planned
    if row.group in ("steady", "changing"):
        result["at_goodput"] = summarise(experiment.run(ours, rate).outcomes)
    if row.group == "steady":
        shedding = Adjusted(
            experiment.workload, lambda r: replace(r, slo=replace(r.slo, shed=True))
        )
        overloaded = replace(experiment, workload=shedding).run(ours, 1.5 * rate)
        result["shedding"] = attainment(overloaded.outcomes)
    if name in ablations.ROWS:
        result["without"] = ablations.without_each_rule(experiment, rate)
    if name in PLOTTED:
        shown = {"taichi": ours, "stock": deployments["stock"], best: deployments[best]}
        rates = {"taichi": rate} | goodputs
        draw(experiment, shown, rates, out / f"{re.sub(r'[^a-z]+', '-', name.lower())}.png")
    return result


def measure_size(backends):
    experiment = Experiment(synthetic.summaries(), [A100] * backends, 150 * backends, SEED)
    return {"backends": backends, "each": experiment.goodput(OURS, 0.61 * backends) / backends}


def measure_harm(label, slo, load):
    """With an SLO that cannot be met, at a share of the load that stock can sustain."""
    experiment = Experiment(synthetic.chat(slo), [A100] * 4, 2000, SEED)
    rate = load * 0.9 * experiment.bound()
    ours, stock = (experiment.run(Deployment(policy), rate) for policy in ("taichi", "stock"))
    mine, theirs = summarise(ours.outcomes), summarise(stock.outcomes)
    return {
        "harm": f"{label}, {load:.0%} load",
        "refused": sum(mine["errors"].values()),
        "throughput": stock.seconds / ours.seconds,
        "p99": mine["end_to_end_s"]["p99"] / theirs["end_to_end_s"]["p99"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", type=Path, required=True)
    parser.add_argument("--only", default="", help="only rows whose name holds this text")
    parser.add_argument("--out", type=Path, default=Path("loadtests/out"))
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    names = [row.name for row in rows(args.traces) if args.only in row.name]
    tasks = [(measure_row, args.traces, name, args.out) for name in names]
    if args.only in "harm":
        slos = {"TPOT 10 ms": (1, 0.01), "TPOT 25 ms": (1, 0.025), "TTFT 20 ms": (0.02, 0.1)}
        for label, limits in slos.items():
            tasks += [(measure_harm, label, Slo("chat", *limits, chosen=True), x) for x in (0.5, 1)]
    if args.only in "size":
        tasks += [(measure_size, backends) for backends in (4, 16, 64)]
    with ProcessPoolExecutor(args.jobs) as pool, (args.out / "results.jsonl").open("w") as log:
        results = []
        for future in [pool.submit(*task) for task in tasks]:
            results.append(future.result())
            print(json.dumps(results[-1]), file=log, flush=True)
    (args.out / "tables.md").write_text(text := markdown.tables(results))
    print(text)


if __name__ == "__main__":
    main()

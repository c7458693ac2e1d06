"""Replay a workload against policies in virtual time, and find each one's goodput.

examples:
  taichi-gateway simulate --workload mixed --policy taichi --policy stock
  taichi-gateway simulate --trace requests.jsonl --ttft-slo 3s --tpot-slo 80ms --plot out.png
  taichi-gateway simulate --gpu h100 --model llama-3.1-70b --backends 8 --rate 20 --policy taichi
"""

import argparse
from pathlib import Path

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

MOST_BACKENDS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lab_flags.add_workload(parser)
    lab_flags.add_hardware(parser)
    add = parser.add_argument
    add("--backends", type=values.count, default=4, metavar="N", help="they take --profile in turn")
    add("--policy", action="append", type=str.lower, help="repeatable; all of them by default")
    add("--rate", type=values.positive, help="run at these requests/s, and do not search")
    add("--requests", type=values.count, metavar="N", help="in a run, at least; default 2000")
    add("--chunk-size", type=values.count, metavar="N", help="fix it, and tune no baseline")
    add("--no-connector", action="store_true", help="no KV can move between backends")
    add("--shed", action="store_true", help="taichi refuses what would be late")
    add("--plot", type=Path, metavar="FILE", help="draw the curves and the scatter (.png, .svg)")


def run(arguments: argparse.Namespace) -> None:
    from gateway.lab.progress import Progress
    from gateway.lab.reports import comparison as as_table
    from gateway.lab.reports import printable
    from gateway.lab.simulation.comparison import Comparison
    from gateway.lab.simulation.experiments import Experiment

    if arguments.backends > MOST_BACKENDS:
        raise UsageError(f"argument --backends: must be at most {MOST_BACKENDS}")
    lab_flags.require_writable(arguments.plot)
    policies, profiles = _policies(arguments), lab_flags.profiles_from(arguments)
    fleet = [profiles[index % len(profiles)] for index in range(arguments.backends)]
    workload, progress = lab_flags.workload_from(arguments, arguments.shed), Progress()
    experiment = Experiment(
        workload, fleet, lab_flags.request_count(arguments, 2000), arguments.seed
    )
    experiment.on_run = lambda tried, rate: progress.show(
        f"{tried.policy} at {rate:.3g} requests/s"
    )
    comparison = Comparison(experiment, not arguments.no_connector, arguments.chunk_size)
    bound = experiment.bound()
    try:
        for policy in policies:
            comparison.add(policy, arguments.rate)
        if arguments.plot:
            comparison.draw(arguments.plot)
    finally:
        progress.clear()
        names = [profile.name for profile in fleet]
        if arguments.json:
            about = {"source": "simulated", "workload": workload.name, "fleet": names}
            lab_flags.print_json(about | {"bound": bound, "results": comparison.results})
        elif comparison.results:
            on = f"{len(fleet)} x {' + '.join(dict.fromkeys(names))}"
            print(f"Simulated: {printable(workload.name)} on {on}; bound {bound:.3g} requests/s.\n")
            print(as_table(comparison.results))


def _policies(arguments: argparse.Namespace) -> list[str]:
    from gateway.lab.simulation.deployments import SIMULATED_POLICIES
    from gateway.lab.simulation.experiments import SPLIT_POLICIES

    can_split = arguments.backends > 1 and not arguments.no_connector
    possible = [name for name in SIMULATED_POLICIES if can_split or name not in SPLIT_POLICIES]
    asked = [name.strip() for given in arguments.policy or () for name in given.split(",")]
    if not set(asked) <= set(possible):
        raise UsageError(
            f"argument --policy: on this fleet it must be one of {', '.join(possible)}"
        )
    return list(dict.fromkeys(asked)) or possible

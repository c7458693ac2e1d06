"""Replay a workload against policies in virtual time, and find each one's goodput.

examples:
  taichi-gateway simulate --workload mixed --policy taichi --policy stock
  taichi-gateway simulate --trace requests.jsonl --ttft-slo 3s --tpot-slo 80ms --plot out.png
  taichi-gateway simulate --gpu h100 --model llama-3.1-70b --backends 8 --rate 20 --policy taichi
  taichi-gateway simulate --workload coding-agents --sessions 48 --gpu h200 --model qwen3-30b-a3b
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.hardware.profile import Profile
    from gateway.lab.workloads.base import Session, Workload

MOST_BACKENDS = 1024
_OPEN_LOOP = (
    "At a rate, a turn does not wait for the one before, which overstates an overload. "
    "With --as-recorded or --sessions it does."
)
_AT_THE_BOUND = (
    "A goodput that equals the bound was capped there, because its run was too short to show "
    "an overload. Raise --requests."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lab_flags.add_workload(parser)
    lab_flags.add_hardware(parser)
    add = parser.add_argument
    add("--backends", type=values.count, default=4, metavar="N", help="they take --profile in turn")
    add("--policy", action="append", type=str.lower, help="repeatable; all of them by default")
    add("--rate", type=values.positive, help="run at these requests/s, and do not search")
    add("--requests", type=values.count, metavar="N", help="in a run, at least; default 2000")
    add("--duration", type=values.duration, metavar="TIME", help="with --sessions; default 40m")
    lab_flags.add_closed_loop(parser)
    add("--chunk-size", type=values.count, metavar="N", help="fix it, and tune no baseline")
    add("--no-connector", action="store_true", help="no KV can move between backends")
    add("--shed", action="store_true", help="taichi refuses what would be late")
    add("--plot", type=Path, metavar="FILE", help="draw the curves and the scatter (.png, .svg)")


def run(arguments: argparse.Namespace) -> None:
    if arguments.backends > MOST_BACKENDS:
        raise UsageError(f"argument --backends: must be at most {MOST_BACKENDS}")
    lab_flags.require_for(arguments, "--sessions", "--duration", "--warm-up", "--session-header")
    lab_flags.refuse_beside(arguments, "--sessions", "--requests", "--plot")
    lab_flags.refuse_beside(arguments, "--as-recorded", "--sessions", "--plot")
    lab_flags.require_writable(arguments.plot)
    policies, workload = _policies(arguments), lab_flags.workload_from(arguments, arguments.shed)
    sessions = lab_flags.sessions_from(arguments, workload)
    profiles = lab_flags.profiles_from(arguments, workload, sessions)
    fleet = [profiles[index % len(profiles)] for index in range(arguments.backends)]
    if sessions:
        _run_sessions(arguments, policies, workload.name, sessions, fleet)
    else:
        _run_requests(arguments, policies, workload, fleet)


def _run_requests(
    arguments: argparse.Namespace, policies: list[str], workload: "Workload", fleet: "list[Profile]"
) -> None:
    from gateway.lab import reports
    from gateway.lab.progress import Progress
    from gateway.lab.simulation.comparison import Comparison
    from gateway.lab.simulation.experiments import Experiment

    count, progress = lab_flags.request_count(arguments, 2000), Progress()
    experiment = Experiment(workload, fleet, count, arguments.seed)
    experiment.offload = lab_flags.offload_from(arguments)
    experiment.on_run = lambda tried, rate: progress.show(
        f"{tried.policy} at {rate:.3g} requests/s"
    )
    comparison = Comparison(experiment, not arguments.no_connector, arguments.chunk_size)
    comparison.recorded = lab_flags.recorded_from(arguments, workload)
    if not comparison.recorded:
        lab_flags.warn_of_part_played(workload, count)
    # The gateway that wrote a log had to learn its backends' chunk sizes.
    experiment.tells_limits = not comparison.recorded
    rate = workload.natural_rate if comparison.recorded else arguments.rate
    is_open = workload.natural_rate and not comparison.recorded and workload.sessions()
    bound, about = experiment.bound(), _about(workload.name, fleet, [_OPEN_LOOP] if is_open else [])
    try:
        for policy in policies:
            comparison.add(policy, rate)
        if any(result.get("goodput") == bound for result in comparison.results):
            about["notes"].append(_AT_THE_BOUND)
        if arguments.plot:
            comparison.draw(arguments.plot)
    finally:
        progress.clear()
        if arguments.json:
            lab_flags.print_json(about | {"bound": bound, "results": comparison.results})
        elif comparison.results:
            _print(about, f"bound {bound:.3g} requests/s", reports.comparison(comparison.results))


def _run_sessions(
    arguments: argparse.Namespace,
    policies: list[str],
    name: str,
    sessions: "Sequence[Session]",
    fleet: "list[Profile]",
) -> None:
    from gateway.lab import reports
    from gateway.lab.progress import Progress
    from gateway.lab.simulation.closed_loop import ClosedLoop
    from gateway.lab.simulation.session_comparison import SessionComparison

    window, progress = lab_flags.window_from(arguments, 2400), Progress()
    loop = ClosedLoop(sessions, fleet, arguments.sessions, window, arguments.seed)
    loop.offload, loop.session_headers = lab_flags.offload_from(arguments), arguments.session_header
    about, connector = _about(name, fleet, loop.warnings()), not arguments.no_connector
    comparison = SessionComparison(loop, connector, arguments.chunk_size, progress.show)
    try:
        for policy in policies:
            comparison.add(policy)
    finally:
        progress.clear()
        if arguments.json:
            lab_flags.print_json(about | {"results": comparison.results})
        elif comparison.results:
            load = f"{loop.live:,} sessions for {window.seconds:g} s"
            _print(about, load, reports.session_comparison(comparison.results))


def _about(workload: str, fleet: "list[Profile]", warnings: Sequence[str] = ()) -> dict[str, Any]:
    notes = [note for profile in fleet for note in profile.notes]
    return {
        "source": "simulated",
        "workload": workload,
        "fleet": [profile.name for profile in fleet],
        "gpus": sum([profile.gpus for profile in fleet]),
        "notes": [*dict.fromkeys(notes), *warnings],
    }


def _print(about: dict[str, Any], load: str, table: str) -> None:
    from gateway.lab.reports import printable

    names, gpus = about["fleet"], about["gpus"]
    on = f"{len(names)} x {' + '.join(map(printable, dict.fromkeys(names)))}"
    on += f" ({gpus} GPUs)" if gpus > len(names) else ""
    print(f"Simulated: {printable(about['workload'])} on {on}; {load}.", table, sep="\n\n")
    if about["notes"]:
        print("", *[printable(note, 1000) for note in about["notes"]], sep="\n")


def _policies(arguments: argparse.Namespace) -> list[str]:
    from gateway.lab.simulation.deployments import SIMULATED_POLICIES
    from gateway.lab.simulation.experiments import SPLIT_POLICIES
    from gateway.lab.simulation.session_comparison import COMPARED

    can_split = arguments.backends > 1 and not arguments.no_connector
    possible = [name for name in SIMULATED_POLICIES if can_split or name not in SPLIT_POLICIES]
    where = "on this fleet, and without --sessions,"
    if arguments.sessions:
        possible, where = list(COMPARED), "with --sessions"
    asked = [name.strip() for given in arguments.policy or () for name in given.split(",")]
    if not set(asked) <= set(possible):
        raise UsageError(f"argument --policy: {where} it must be one of {', '.join(possible)}")
    return list(dict.fromkeys(asked)) or possible

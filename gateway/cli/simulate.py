"""Compare this gateway with other routing on a workload, in virtual time.

examples:
  taichi-gateway simulate --workload mixed --rate 6
  taichi-gateway simulate --workload mixed --policy all
  taichi-gateway simulate --trace requests.jsonl --ttft-slo 3s --tpot-slo 80ms --plot out.png
  taichi-gateway simulate --gpu h100 --model llama-3.1-70b --backends 8 --rate 20 --policy taichi
  taichi-gateway simulate --workload coding-agents --sessions 48 --gpu h200 --model qwen3-30b-a3b
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.simulation.trial import Trial
    from gateway.lab.workloads.base import Workload

MOST_BACKENDS = 1024
_UNTUNED = (
    "stock is plain routing, and is not tuned. A tuned baseline can come much closer, or win: "
    "--policy all tunes each of them on every core, which takes minutes."
)
_SHARE_OF_BOUND = 0.8
_ONE_RATE = (
    f"This is one run at {_SHARE_OF_BOUND:.0%} of the bound, which is a heavy load. --rate sets "
    "another, and --policy taichi,stock searches for the goodput of each."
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
    add(
        "--policy",
        action="append",
        type=str.lower,
        help="repeatable, or all; taichi and stock by default",
    )
    add("--rate", type=values.positive, help="requests/s; without it, --policy finds goodput")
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
    _compare(arguments, _policies(arguments))


def _compare(arguments: argparse.Namespace, policies: list[str]) -> None:
    from gateway.lab.cores import on_every_core
    from gateway.lab.progress import ProgressLine
    from gateway.lab.simulation.comparison import Comparison, draw

    workload, progress = lab_flags.workload_from(arguments, arguments.shed), ProgressLine()
    trial = _trial(arguments, workload, progress.show)
    about = _about(workload.name, trial, is_closed=bool(arguments.sessions))
    load = workload.natural_rate if arguments.as_recorded else arguments.sessions or arguments.rate
    # A search takes dozens of runs. JSON with no rate has to have its `goodput`.
    if not (load or arguments.policy or arguments.json):
        load = _SHARE_OF_BOUND * trial.bound
        about["notes"].append(_ONE_RATE)
    comparison = Comparison(trial, load, not arguments.no_connector, arguments.chunk_size)
    if set(policies) == {"taichi", "stock"}:
        about["notes"].append(_UNTUNED)
    elif arguments.chunk_size and policies != ["taichi"]:
        about["notes"].append("With --chunk-size, no baseline is tuned.")
    found: dict[str, dict[str, Any]] = {}
    try:
        for policy, result in on_every_core(comparison.measure, policies):
            found[policy] = result
        if not load and any(result["goodput"] == trial.bound for result in found.values()):
            about["notes"].append(_AT_THE_BOUND)
        if arguments.plot:
            title = f"{workload.name} on {len(trial.fleet)} backends (simulated)"
            draw(trial, [found[policy] for policy in policies], title, arguments.plot)
    finally:
        progress.clear()
        results = [found[policy] for policy in policies if policy in found]
        if arguments.json:
            lab_flags.print_json(about | {"results": results})
        elif results:
            _print(about, results)


def _trial(
    arguments: argparse.Namespace, workload: "Workload", on_run: Callable[[str], None]
) -> "Trial":
    from gateway.lab.simulation.trial import Trial
    from gateway.lab.traffic import ClosedLoop

    traffic = lab_flags.traffic_from(arguments, workload, requests=2000, seconds=2400)
    sessions = traffic.sessions if isinstance(traffic, ClosedLoop) else ()
    profiles = lab_flags.profiles_from(arguments, workload, sessions)
    return Trial(
        traffic,
        [profiles[index % len(profiles)] for index in range(arguments.backends)],
        arguments.seed,
        offload=lab_flags.offload_from(arguments),
        # The gateway that wrote a log had to learn its backends' chunk sizes.
        tells_limits=not arguments.as_recorded,
        session_headers=arguments.session_header,
        on_run=on_run,
    )


def _about(workload: str, trial: "Trial", is_closed: bool) -> dict[str, Any]:
    notes = [note for profile in trial.fleet for note in profile.notes]
    about = {
        "source": "simulated",
        "workload": workload,
        "fleet": [profile.name for profile in trial.fleet],
        "gpus": sum([profile.gpus for profile in trial.fleet]),
        "notes": [*dict.fromkeys(notes), *trial.warnings()],
    }
    return about if is_closed else about | {"bound": trial.bound}


def _print(about: dict[str, Any], results: list[dict[str, Any]]) -> None:
    from gateway.lab.reports import comparison, printable

    names, gpus = about["fleet"], about["gpus"]
    on = f"{len(names)} x {' + '.join(map(printable, dict.fromkeys(names)))}"
    on += f" ({gpus} GPUs)" if gpus > len(names) else ""
    if "bound" in about:
        load = f"bound {about['bound']:.3g} requests/s"
    else:
        load = "{sessions:,} sessions for {seconds:g} s".format(**results[0])
    print(f"Simulated: {printable(about['workload'])} on {on}; {load}.\n")
    print(comparison(results))
    if about["notes"]:
        print("", *[printable(note, 1000) for note in about["notes"]], sep="\n")


def _policies(arguments: argparse.Namespace) -> list[str]:
    from gateway.lab.simulation.deployments import CLOSED_LOOP_POLICIES, SIMULATED_POLICIES
    from gateway.lab.simulation.tuning import SPLIT_POLICIES, UNTUNED

    can_split = arguments.backends > 1 and not arguments.no_connector
    possible = [name for name in SIMULATED_POLICIES if can_split or name not in SPLIT_POLICIES]
    where = "on this fleet, and without --sessions,"
    if arguments.sessions:
        possible, where = list(CLOSED_LOOP_POLICIES), "with --sessions"
    asked = [name.strip() for given in arguments.policy or UNTUNED for name in given.split(",")]
    if not set(asked) <= {*possible, "all"}:
        choices = ", ".join(possible)
        raise UsageError(f"argument --policy: {where} it must be all, or one of {choices}")
    return possible if "all" in asked else list(dict.fromkeys(asked))

"""Recommend a fleet for a workload, its SLOs and its rate or its number of sessions.

examples:
  taichi-gateway plan --workload mixed --rate 20
  taichi-gateway plan --trace requests.jsonl --ttft-slo 2s --tpot-slo 60ms \\
      --gpu h100 --model llama-3.1-70b --gpu-price 2.5 --config-out gateway.yaml
  taichi-gateway plan --sessions 200 --gpu h200 --model qwen3-30b-a3b
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.planning.demand import Demand


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lab_flags.add_workload(parser)
    lab_flags.add_hardware(parser)
    add = parser.add_argument
    add("--rate", type=values.positive, help="requests/s to carry; a trace's own by default")
    add("--gpu-price", type=values.positive, default=2.0, help="for one GPU-hour; default 2")
    add("--config-out", type=Path, metavar="FILE", help="write the gateway's config here")


def run(arguments: argparse.Namespace) -> None:
    from gateway.lab.planning.plan import make_plan
    from gateway.lab.planning.text import describe
    from gateway.lab.progress import ProgressLine

    lab_flags.require_writable(arguments.config_out)
    demand, progress = demand_from(arguments), ProgressLine()
    demand.on_run = progress.show
    try:
        plan = make_plan(demand, arguments.gpu_price)
    finally:
        progress.clear()
    lab_flags.print_json(plan) if arguments.json else print(describe(plan))
    if arguments.config_out and plan["feasible"]:
        lab_flags.write_file(arguments.config_out, plan["config"])


def demand_from(arguments: argparse.Namespace) -> "Demand":
    from gateway.lab.planning.at_a_rate import AtARate
    from gateway.lab.planning.of_sessions import OfSessions

    workload = lab_flags.workload_from(arguments)
    sessions = lab_flags.sessions_from(arguments, workload)
    profile, *others = lab_flags.profiles_from(arguments, workload, sessions)
    if others:
        raise UsageError("argument --profile: a plan is for one kind of backend")
    seed, offload = arguments.seed, lab_flags.offload_from(arguments)
    if sessions:
        return OfSessions(profile, arguments.sessions, seed, offload, sessions=sessions)
    if rate := arguments.rate or workload.natural_rate:
        return AtARate(profile, rate, seed, offload, workload=workload)
    needed = "--rate or --sessions" if workload.sessions() else "--rate"
    raise UsageError(f"{needed} is needed, because {workload.name} has no arrival times")

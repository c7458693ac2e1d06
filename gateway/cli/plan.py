"""Recommend a fleet for a workload, its SLOs and its rate.

examples:
  taichi-gateway plan --workload mixed --rate 20
  taichi-gateway plan --trace requests.jsonl --ttft-slo 2s --tpot-slo 60ms \\
      --gpu h100 --model llama-3.1-70b --gpu-price 2.5 --config-out gateway.yaml
"""

import argparse
from pathlib import Path

from gateway.cli import lab_flags, values
from gateway.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lab_flags.add_workload(parser)
    lab_flags.add_hardware(parser)
    add = parser.add_argument
    add("--rate", type=values.positive, help="requests/s to carry; a trace's own by default")
    add("--gpu-price", type=values.positive, default=2.0, help="for one GPU-hour; default 2")
    add("--config-out", type=Path, metavar="FILE", help="write the gateway's config here")


def run(arguments: argparse.Namespace) -> None:
    from gateway.lab.planning.plan import describe, make_plan
    from gateway.lab.planning.sizing import Sizer
    from gateway.lab.progress import Progress

    lab_flags.require_writable(arguments.config_out)
    workload, profiles = lab_flags.workload_from(arguments), lab_flags.profiles_from(arguments)
    if len(profiles) > 1:
        raise UsageError("argument --profile: a plan is for one kind of backend")
    if not (rate := arguments.rate or workload.natural_rate):
        raise UsageError(f"--rate is needed, because {workload.name} has no arrival times")
    progress = Progress()
    sizer = Sizer(
        workload,
        profiles[0],
        rate,
        arguments.seed,
        lambda tried, rate: progress.show(f"{tried.policy} at {rate:.3g} requests/s"),
    )
    try:
        plan = make_plan(sizer, profiles[0], rate, arguments.gpu_price)
    finally:
        progress.clear()
    lab_flags.print_json(plan) if arguments.json else print(describe(plan))
    if arguments.config_out and plan["feasible"]:
        lab_flags.write_file(arguments.config_out, plan["config"])

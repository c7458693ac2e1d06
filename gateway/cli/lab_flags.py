"""The flags that `simulate`, `plan` and `bench` share."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.cli import values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.hardware.profile import Profile
    from gateway.lab.workloads.base import Request, Workload

MOST_REQUESTS = 1_000_000


def add_workload(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--trace", type=Path, metavar="FILE", help="a trace, table or request log")
    source.add_argument(
        "--workload",
        type=str.lower,
        metavar="NAME",
        help="chat (default), summaries, code, agents, tool-agents, reasoning, long-prompts, "
        "mixed or shifting",
    )
    add = parser.add_argument
    add("--arrivals", type=str.lower, choices=("real", "poisson"), help="a trace's own by default")
    add("--ttft-slo", type=values.duration, metavar="TIME", help="for every request, such as 1s")
    add("--tpot-slo", type=values.duration, metavar="TIME", help="for every request, such as 100ms")
    add("--patience", type=values.duration, metavar="TIME", help="clients leave if no token comes")
    add("--seed", type=int, default=0, help="0 starts a trace at its first row")
    add("--json", action="store_true", help="print the result as JSON")


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", action="append", metavar="NAME", help="a built-in profile or a file")
    add("--gpu", help="derive a profile: a100, h100, h200, l40s, ..., or GiB,GB/s,TFLOPS")
    add("--model", help="with --gpu: a known model, a config.json, or a name on the Hub")
    add("--tensor-parallel", type=values.count, metavar="N", help="with --gpu: GPUs to a backend")
    add("--kv-tokens", type=values.count, metavar="N", help="each backend's KV cache")
    add("--link-gbps", type=values.positive, metavar="N", help="between backends, in Gb/s")


def workload_from(arguments: argparse.Namespace, shed: bool = False) -> "Workload":
    from gateway.lab.workloads.base import Adjusted, Recorded
    from gateway.lab.workloads.synthetic import BUILT_IN
    from gateway.lab.workloads.traces import read_trace

    workload: Workload
    if arguments.trace:
        rows = read_trace(arguments.trace)
        workload = Recorded(arguments.trace.name, rows, arguments.arrivals != "poisson")
    elif (name := arguments.workload or "chat") in BUILT_IN:
        workload = BUILT_IN[name]()
    else:
        raise UsageError(f"argument --workload: must be one of {', '.join(BUILT_IN)}")
    if arguments.arrivals == "real" and not workload.natural_rate:
        raise UsageError(f"argument --arrivals: {workload.name} has no arrival times")
    ttft, tpot = arguments.ttft_slo, arguments.tpot_slo

    def with_slos(request: "Request") -> "Request":
        slo = request.slo
        changed = replace(slo, ttft=ttft or slo.ttft, tpot=tpot or slo.tpot, chosen=True, shed=shed)
        return replace(request, slo=changed)

    if patience := arguments.patience:
        workload = Adjusted(workload, lambda request: replace(request, patience=patience))
    return Adjusted(workload, with_slos) if ttft or tpot or shed else workload


def request_count(arguments: argparse.Namespace, default: int) -> int:
    if (arguments.requests or 0) > MOST_REQUESTS:
        raise UsageError(f"argument --requests: must be at most {MOST_REQUESTS:,}")
    return int(arguments.requests or default)


def profiles_from(arguments: argparse.Namespace) -> "list[Profile]":
    from gateway.lab.hardware import roofline
    from gateway.lab.hardware.store import load_profile

    if arguments.gpu and arguments.profile:
        raise UsageError("give either --gpu or --profile, not both")
    if (arguments.model or arguments.tensor_parallel) and not arguments.gpu:
        raise UsageError("--model and --tensor-parallel need --gpu")
    if arguments.gpu:
        model = arguments.model or "qwen2.5-14b"
        gpu, shape = roofline.find_gpu(arguments.gpu), roofline.find_shape(model)
        profiles = [
            roofline.derive(f"{arguments.gpu}-{model}", gpu, shape, arguments.tensor_parallel)
        ]
    else:
        profiles = [load_profile(name) for name in arguments.profile or ["a100"]]
    if arguments.kv_tokens:
        profiles = [replace(profile, kv_tokens=arguments.kv_tokens) for profile in profiles]
    if arguments.link_gbps:
        profiles = [replace(profile, link_gb_per_s=arguments.link_gbps / 8) for profile in profiles]
    return profiles


def require_writable(path: Path | None) -> None:
    """Before a long run rather than after it."""
    if path and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise UsageError(f"cannot write {path}: it is a folder, or its folder does not exist")


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))

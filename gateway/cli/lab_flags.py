"""The flags that `simulate`, `plan` and `bench` share."""

import argparse
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.cli import values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.hardware.profile import Profile
    from gateway.lab.kv_cache import Offload
    from gateway.lab.traffic import ClosedLoop, OpenLoop
    from gateway.lab.workloads.base import Request, Session, Workload

MOST_REQUESTS = 1_000_000
MOST_SESSIONS, LONGEST_RUN = 10_000, 86_400

log = logging.getLogger(__name__)


def add_workload(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--trace", type=Path, metavar="PATH", help="a trace, a request log, or a folder of sessions"
    )
    source.add_argument(
        "--workload",
        type=str.lower,
        metavar="NAME",
        help="chat (default), summaries, code, agents, tool-agents, coding-agents, reasoning, "
        "long-prompts, mixed or shifting",
    )
    add = parser.add_argument
    add("--sessions", type=values.count, metavar="N", help="keep N sessions alive; not with --rate")
    add("--arrivals", type=str.lower, choices=("real", "poisson"), help="a trace's own by default")
    add("--time-column", metavar="NAME", help="the trace's column of arrival times, or none")
    add(
        "--time-unit",
        type=str.lower,
        choices=("s", "ms", "us", "ns", "days"),
        help="of the trace's times; a spreadsheet counts dates in days",
    )
    add("--ttft-slo", type=values.slo, metavar="TIME", help="for every request: 1s, say, or auto")
    add("--ttft-per-1k", type=values.duration, metavar="TIME", help="more for 1,000 added tokens")
    add("--tpot-slo", type=values.slo, metavar="TIME", help="the same, such as 100ms; or auto")
    add("--patience", type=values.duration, metavar="TIME", help="clients leave if no token comes")
    add("--unstreamed", action="store_true", help="no request streams; judged by its whole time")
    add("--tools", action="store_true", help="every request offers tools")
    add("--seed", type=int, default=0, help="0 starts a trace at its first row")
    add("--json", action="store_true", help="print the result as JSON")


def add_closed_loop(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--as-recorded", action="store_true", help="play a trace once, each turn after the last")
    add("--warm-up", type=values.duration, metavar="TIME", help="default: a quarter of --duration")
    add("--session-header", action="store_true", help="with --sessions: clients send X-Session-ID")


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--profile", action="append", metavar="NAME", help="a built-in profile or a file")
    add("--gpu", help="derive a profile: a100, h100, h200, l40s, ..., or GiB,GB/s,TFLOPS")
    add("--model", help="with --gpu: a known model, a config.json, or a name on the Hub")
    add_derivation(parser)
    add("--max-model-len", type=values.count, metavar="N", help="the longest request, in tokens")
    add("--kv-tokens", type=values.count, metavar="N", help="each backend's KV cache")
    add("--link-gbps", type=values.positive, metavar="N", help="between backends, in Gb/s")
    add("--offload-tokens", type=values.count, metavar="N", help="each backend's CPU offload tier")
    add("--offload-gbps", type=values.positive, metavar="N", help="its speed, in Gb/s; default 200")


def add_derivation(parser: argparse.ArgumentParser) -> None:
    """What a profile is derived from, beside `--gpu` and `--model`."""
    add = parser.add_argument
    add("--tensor-parallel", type=values.count, metavar="N", help="GPUs to a backend")
    add(
        "--weights",
        type=str.lower,
        choices=("bf16", "fp8", "nvfp4", "int4"),
        help="as if the model were quantised so; by default, what its config says",
    )
    add(
        "--kv-cache-dtype",
        type=str.lower,
        choices=("auto", "fp8", "bfloat16"),
        help="as vLLM's flag; by default, what the model's config says",
    )
    add(
        "--context",
        type=values.count,
        metavar="N",
        help="tokens in a typical sequence, for models with windows or states; by default the "
        "workload's mean, or 4,096 where there is no workload",
    )
    add("--rough-sizes", action="store_true", help="size a model that is only partly understood")


def refuse_beside(arguments: argparse.Namespace, flag: str, *others: str) -> None:
    for other in others:
        if _is_given(arguments, flag) and _is_given(arguments, other):
            raise UsageError(f"argument {other}: not allowed with {flag}")


def require_for(arguments: argparse.Namespace, flag: str, *others: str) -> None:
    for other in others:
        if _is_given(arguments, other) and not _is_given(arguments, flag):
            raise UsageError(f"argument {other}: needs {flag}")


def _is_given(arguments: argparse.Namespace, flag: str) -> bool:
    return bool(getattr(arguments, flag[2:].replace("-", "_")))


def workload_from(arguments: argparse.Namespace, shed: bool = False) -> "Workload":
    from gateway.lab.workloads.arrivals import Clock
    from gateway.lab.workloads.base import Adjusted, with_tools
    from gateway.lab.workloads.files import read_workload
    from gateway.lab.workloads.synthetic import BUILT_IN

    name = arguments.workload or ("coding-agents" if arguments.sessions else "chat")
    require_for(arguments, "--trace", "--time-column", "--time-unit")
    if arguments.trace:
        clock = Clock(arguments.time_column, arguments.time_unit)
        workload = read_workload(arguments.trace, arguments.arrivals != "poisson", clock)
    elif name in BUILT_IN:
        workload = BUILT_IN[name]()
    else:
        raise UsageError(f"argument --workload: must be one of {', '.join(BUILT_IN)}")
    if arguments.arrivals == "real" and not workload.natural_rate:
        raise UsageError(f"argument --arrivals: {workload.name} has no arrival times")
    ttft, tpot, per_1k = arguments.ttft_slo, arguments.tpot_slo, arguments.ttft_per_1k

    def with_slos(request: "Request") -> "Request":
        # With `auto` the gateway is not told, and the run is judged by the workload's own times.
        slo, auto_ttft, auto_tpot = request.slo, ttft == "auto", tpot == "auto"
        slo = slo.with_times(slo.ttft if auto_ttft else ttft, slo.tpot if auto_tpot else tpot)
        slo = replace(slo, auto_ttft=auto_ttft, auto_tpot=auto_tpot, shed=shed)
        return replace(request, slo=replace(slo, ttft_per_1k=per_1k or slo.ttft_per_1k))

    if arguments.tools:
        workload = Adjusted(workload, with_tools)
    if arguments.unstreamed:
        workload = Adjusted(workload, lambda request: replace(request, streamed=False))
    if patience := arguments.patience:
        workload = Adjusted(workload, lambda request: replace(request, patience=patience))
    return Adjusted(workload, with_slos) if ttft or tpot or per_1k or shed else workload


def sessions_from(arguments: argparse.Namespace, workload: "Workload") -> "Sequence[Session]":
    """Those that `--sessions` plays; none without that flag."""
    from gateway.lab.workloads.sessions import turn_count

    if not arguments.sessions:
        return ()
    refuse_beside(arguments, "--sessions", "--rate", "--arrivals")
    if arguments.sessions > MOST_SESSIONS:
        raise UsageError(f"argument --sessions: must be at most {MOST_SESSIONS:,}")
    if sessions := workload.sessions():
        if workload.length and (alone := workload.length - turn_count(sessions)):
            message = "%s: left out requests that are in no session of several turns: %d of %d"
            log.warning(message, workload.name, alone, workload.length)
        return sessions
    raise UsageError(
        f"argument --sessions: {workload.name} has no session of several turns; use coding-agents, "
        "agents, a folder of sessions, or a request log whose lines have a session"
    )


def traffic_from(
    arguments: argparse.Namespace, workload: "Workload", requests: int, seconds: float
) -> "OpenLoop | ClosedLoop":
    """Unless the flags say otherwise, a run has that many requests, or sessions for that long."""
    from gateway.lab.traffic import ClosedLoop, OpenLoop, Window

    if sessions := sessions_from(arguments, workload):
        seconds = arguments.duration or seconds
        window = Window(arguments.warm_up or seconds / 4, seconds)
        if window.end > LONGEST_RUN:
            raise UsageError("argument --duration: with its warm-up, a run lasts at most 24 hours")
        return ClosedLoop(sessions, window)
    refuse_beside(arguments, "--as-recorded", "--rate", "--requests", "--duration", "--arrivals")
    if arguments.as_recorded:
        return OpenLoop(workload, requests, recorded=workload.as_recorded())
    traffic = OpenLoop(workload, arguments.requests or requests, arguments.duration)
    count = traffic.count_at(arguments.rate or workload.natural_rate or 1.0)
    if count > MOST_REQUESTS:
        flag = "--duration" if arguments.duration else "--requests"
        raise UsageError(f"argument {flag}: a run has at most {MOST_REQUESTS:,} requests")
    # A table of lengths is only a sample, but a stretch of a trace may miss its peak.
    if workload.natural_rate and workload.length and count < workload.length:
        log.warning(
            "%s: a run plays a stretch of %d of its %d requests, or more if it has not settled; "
            "--requests sets the length, --seed moves it, and --as-recorded plays them all",
            workload.name,
            count,
            workload.length,
        )
    return traffic


def derived_profile(arguments: argparse.Namespace, model: str, context: int = 0) -> "Profile":
    from gateway.lab.hardware import gpus, roofline, shapes

    return roofline.derive(
        "-".join(filter(None, (arguments.gpu, model, arguments.weights))),
        gpus.find_gpu(arguments.gpu),
        shapes.find_shape(model, arguments.weights),
        arguments.tensor_parallel,
        arguments.kv_cache_dtype or "auto",
        arguments.context or context or roofline.CONTEXT,
        arguments.rough_sizes,
    )


def profiles_from(
    arguments: argparse.Namespace, workload: "Workload", sessions: "Sequence[Session]"
) -> "list[Profile]":
    from gateway.lab.hardware.store import load_profile
    from gateway.lab.workloads.sessions import mean_prompt

    if arguments.gpu and arguments.profile:
        raise UsageError("give either --gpu or --profile, not both")
    derivation = "--model", "--tensor-parallel", "--weights", "--kv-cache-dtype", "--context"
    require_for(arguments, "--gpu", *derivation, "--rough-sizes")
    if arguments.gpu:
        context = round(mean_prompt(sessions)) if sessions else workload.typical_context()
        profiles = [derived_profile(arguments, arguments.model or "qwen2.5-14b", context)]
    else:
        profiles = [load_profile(name) for name in arguments.profile or ["a100"]]
    if arguments.max_model_len:
        profiles = [replace(profile, max_model_len=arguments.max_model_len) for profile in profiles]
    if arguments.kv_tokens:
        profiles = [replace(profile, kv_tokens=arguments.kv_tokens) for profile in profiles]
    if arguments.link_gbps:
        profiles = [replace(profile, link_gb_per_s=arguments.link_gbps / 8) for profile in profiles]
    return profiles


def offload_from(arguments: argparse.Namespace) -> "Offload | None":
    from gateway.lab.kv_cache import Offload

    require_for(arguments, "--offload-tokens", "--offload-gbps")
    if not arguments.offload_tokens:
        return None
    tier = Offload(arguments.offload_tokens)
    return replace(tier, gb_per_s=arguments.offload_gbps / 8) if arguments.offload_gbps else tier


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

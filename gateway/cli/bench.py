"""Put load on any OpenAI-compatible URL, and report attainment or goodput.

examples:
  taichi-gateway bench --url http://127.0.0.1:8080 --workload mixed --rate 5
  taichi-gateway bench --url gateway:8080 --url router:30000 --trace trace.csv --duration 3m
  taichi-gateway bench --url http://127.0.0.1:8080 --sweep --ttft-slo 1s --tpot-slo 80ms
  taichi-gateway bench --url http://127.0.0.1:8080 --workload coding-agents --sessions 32
  taichi-gateway bench --url http://gpu1:8000 --fit-profile mine.yaml
"""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.lab.bench.target import Calling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", action="append", type=values.url, help="repeat it to compare; default :8080")
    lab_flags.add_workload(parser)
    add("--rate", type=values.positive, help="requests/s; a trace's own by default, or else 1")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--requests", type=values.count, metavar="N", help="in each run; default 200")
    size.add_argument(
        "--duration", type=values.duration, metavar="TIME", help="of each run; 10m with --sessions"
    )
    lab_flags.add_closed_loop(parser)
    add("--sweep", action="store_true", help="search for goodput, starting from --rate")
    add("--cache", type=str.lower, choices=("cold", "warm"), default="cold", help="default cold")
    add("--api", type=str.lower, choices=("chat", "completions"), default="chat")
    add("--model", help="the first that the server lists, by default")
    add("--api-key", metavar="KEY", help="or set OPENAI_API_KEY")
    add("--timeout", type=values.duration, default=600.0, metavar="TIME", help="for one request")
    add("--no-slo-headers", action="store_true", help="do not tell the server each request's SLOs")
    add(
        "--fit-profile", type=Path, metavar="FILE", help="time one idle backend, and save a profile"
    )


def run(arguments: argparse.Namespace) -> None:
    import uvloop

    from gateway.lab import reports
    from gateway.lab.bench.runs import Bench
    from gateway.lab.progress import ProgressLine

    lab_flags.require_for(arguments, "--sessions", "--warm-up", "--session-header")
    lab_flags.refuse_beside(arguments, "--sessions", "--requests", "--sweep", "--fit-profile")
    lab_flags.refuse_beside(arguments, "--as-recorded", "--sessions", "--sweep")
    if arguments.sessions and arguments.cache == "warm":
        raise UsageError("argument --cache: sessions fill the cache themselves, in --warm-up")
    if arguments.tools and arguments.api != "chat":
        raise UsageError("argument --tools: needs --api chat")
    urls, calling = arguments.url or ["http://127.0.0.1:8080"], _calling(arguments)
    if arguments.fit_profile:
        return _fit_profile(urls[0], calling, arguments.fit_profile)
    workload, progress = lab_flags.workload_from(arguments), ProgressLine()
    traffic = lab_flags.traffic_from(arguments, workload, requests=200, seconds=600)
    load = arguments.sessions or arguments.rate or workload.natural_rate or 1.0
    warm = arguments.cache == "warm"
    bench = Bench(traffic, load, calling, arguments.seed, warm, arguments.sweep)
    try:
        uvloop.run(bench.run(urls, progress))
    finally:
        progress.clear()
        if bench.results and arguments.json:
            about = {"source": "measured", "workload": workload.name}
            lab_flags.print_json(about | {"results": bench.results})
        elif bench.results:
            print(reports.comparison(bench.results))


def _calling(arguments: argparse.Namespace) -> "Calling":
    from gateway.lab.bench.target import Calling

    key = (arguments.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("argument --api-key: must be printable ASCII")
    return Calling(
        arguments.model,
        key or None,
        chat=arguments.api == "chat",
        slo_headers=not arguments.no_slo_headers,
        timeout=arguments.timeout,
        session_header=arguments.session_header,
        tools=arguments.tools,
    )


def _fit_profile(url: str, calling: "Calling", path: Path) -> None:
    import uvloop

    from gateway.lab.bench.fitting import fit_profile
    from gateway.lab.bench.target import Target
    from gateway.lab.hardware.store import dump_profile
    from gateway.lab.progress import ProgressLine

    lab_flags.require_writable(path)
    progress = ProgressLine()
    text = dump_profile(uvloop.run(fit_profile(Target(url, calling), progress)))
    progress.clear()
    note = (
        "# vLLM does not report kv_bytes_per_token, max_sequences, gpus or the link: check them.\n"
    )
    lab_flags.write_file(path, note + text)
    print(text, end="")

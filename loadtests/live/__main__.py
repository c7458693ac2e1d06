"""Runs live load tests: real processes and sockets, on this machine's loopback.

python -m loadtests.live SCENARIO ...
"""

import argparse
import json
import resource
import sys
from dataclasses import replace
from pathlib import Path

from gateway.errors import UsageError
from loadtests.live.dilation import factor
from loadtests.live.fronts import FRONTS
from loadtests.live.runner import play
from loadtests.live.scenarios import SCENARIOS
from loadtests.timed.fleet import Timed


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:18}{scenario.about}" for name, scenario in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS, metavar="SCENARIO")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="keeps each run, and skips those that it has"
    )
    add = parser.add_argument_group("in place of the scenario's own").add_argument
    add("--fronts", nargs="+", choices=FRONTS, metavar="NAME", help=", ".join(FRONTS))
    add("--loads", nargs="+", type=float, help="requests a second, or live sessions")
    add("--seeds", nargs="+", type=int)
    add("--requests", type=int)
    add("--seconds", type=float)
    add("--dilation", type=factor, help="timed vLLM runs this many times as slowly")
    add = parser.add_argument_group("what some scenarios use").add_argument
    add("--trace", type=Path, help="a trace of requests, or recorded sessions")
    add("--warm-up", type=float, default=120, help="of sessions, in seconds")
    add("--router", default="vllm-router", help="the vllm-router command")
    add("--router-config", type=json.loads, default={}, help="JSON for its program scheduling")
    add("--backend", action="append", metavar="URL", help="a server that is running")
    add("--engine", metavar="COMMAND", help="starts a server on {port}")
    add("--tokenizer", metavar="DIR", help="a chat model's config and tokenizer")
    add("--measurements", metavar="DIR", help="real GPUs' kernel timings and runs, for timed vLLM")
    add("--dynamo", metavar="PYTHON", help="a Python that has ai-dynamo")
    add("--chunk-size", type=int, default=8192, help="of Dynamo's mockers")
    flags, results = parser.parse_args(arguments), []
    given = {key: getattr(flags, key) for key in ("fronts", "loads", "seeds", "seconds")}
    changes = {key: value for key, value in given.items() if value is not None}
    # Each stream takes a socket.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        for name in flags.scenarios:
            scenario = replace(SCENARIOS[name], **changes)
            if flags.dilation:
                if not isinstance(scenario.fleet, Timed):
                    raise UsageError(f"--dilation is for timed vLLM, which {name} does not run")
                scenario = replace(scenario, fleet=replace(scenario.fleet, dilation=flags.dilation))
            results += play(scenario, flags)
    except (UsageError, FileNotFoundError) as error:
        parser.error(str(error))
    return results


if __name__ == "__main__":
    sys.exit(any(result["void"] for result in main()))

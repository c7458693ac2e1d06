"""The flags of `python -m loadtests.live`, and what they change in a scenario."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from gateway.errors import UsageError
from loadtests.live.dilation import factor
from loadtests.live.fronts import FRONTS
from loadtests.live.scenarios import SCENARIOS
from loadtests.timed.fleet import Timed


def flag_parser(description=None):
    parser = argparse.ArgumentParser(
        description=description,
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
    add("--chunk-size", type=int, help="of timed vLLM, or of Dynamo's mockers")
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
    return parser


def scenario_of(name, flags):
    def given(*keys):
        return {key: value for key in keys if (value := getattr(flags, key)) is not None}

    scenario = replace(SCENARIOS[name], **given("fronts", "loads", "seeds", "seconds"))
    if isinstance(scenario.fleet, Timed):
        fleet = replace(scenario.fleet, **given("dilation", "chunk_size", "measurements"))
        return replace(scenario, fleet=fleet)
    if flags.dilation:
        raise UsageError(f"--dilation is for timed vLLM, which {name} does not run")
    return scenario

"""Coding-agent sessions at twice the KV, live on emulators: `taichi` beside vllm-router.

python -m loadtests.sessions_live [--trace DIR] [--router COMMAND] [--seed 1]

Only the router is given session headers. The gateway's request log is then simulated.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import uvloop

from gateway.lab.bench.runs import Bench
from gateway.lab.bench.target import Calling
from gateway.lab.progress import ProgressLine
from gateway.lab.reports import comparison
from gateway.lab.traffic import Window
from loadtests.rig import Rig, parser_with_router
from loadtests.sessions import BACKENDS, CELLS

CELL, CHUNK_SIZE = "2x-eighth-a100", 2048
# Runs differ much, but its best was with its defaults. A global queue, a shorter window, the KV's
# size, and all three with the engine's own costs did no better.
PROGRAM_SCHEDULING = {"program_scheduling_enable_key": "auto"}


def hardware(loop):
    profile = loop.fleet[0]
    flags = ["--profile", profile.name, "--kv-tokens", str(profile.kv_tokens)]
    return [*flags, "--chunk-size", str(CHUNK_SIZE), "--no-connector"]


def bench(name, url, loop, calling):
    run = Bench(loop.traffic, CELLS[CELL].live, calling, loop.seed)
    uvloop.run(run.run([url], ProgressLine()))
    result = run.results[0] | {"name": name}
    kv_tokens = BACKENDS * loop.fleet[0].kv_tokens
    return result | {"contexts_over_kv": (result["mean_prompt"] or 0) * run.load / kv_tokens}


def ours(loop, log):
    with Rig() as rig:
        url = rig.gateway(rig.emulators(BACKENDS, *hardware(loop)), "--request-log", str(log))
        result = bench("taichi", url, loop, Calling())
        time.sleep(2)  # For the log's last lines.
        return result


def theirs(loop, command, overrides):
    config = json.dumps(PROGRAM_SCHEDULING | overrides)
    flags = "--enable-program-scheduling", "--program-scheduling-config-json", config
    with Rig() as rig:
        url = rig.router(command, rig.emulators(BACKENDS, *hardware(loop)), "cache_aware", *flags)
        result = bench("vllm-router", url, loop, Calling(session_header=True))
        return result, httpx.get(f"{url}/scheduling/diagnostics", trust_env=False).json()


def engagement(diagnostics):
    """Without a header that it accepts, the router would silently route each request by itself."""
    ranks = diagnostics["ranks"]
    programs = sum(len(rank["programs"]) for rank in ranks)
    if not (diagnostics["enabled"] and programs and all(r["observation_fresh"] for r in ranks)):
        sys.exit("The router's program scheduling was not engaged, so its figures do not count.")
    ready = sum(rank["rolling"]["continuity_window_complete"] for rank in ranks)
    return (
        f"The router scheduled {programs} programs, and had learned enough to protect contexts on "
        f"{ready} of {len(ranks)} backends."
    )


def logged_attainment(log):
    """Of the requests that a replay has: those that got a token."""
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if "outcome" in line]
    judged = [line for line in lines if line["output_tokens"] and line["outcome"] != "left"]
    return sum(line["outcome"] == "met" for line in judged) / len(judged)


def simulated_attainment(loop, log):
    command = [sys.executable, "-m", "gateway", "simulate", "--trace", str(log), "--as-recorded"]
    command += ["--policy", "taichi", "--backends", str(BACKENDS), "--json", *hardware(loop)]
    return json.loads(subprocess.check_output(command))["results"][0]["attainment"]


def main():
    parser = parser_with_router(__doc__)
    add = parser.add_argument
    add("--trace", help="recorded sessions; the built-in ones by default")
    add("--seed", type=int, default=1)
    add("--warm-up", type=float, default=120)
    add("--seconds", type=float, default=210, help="measured, after the warm-up")
    add("--router-config", type=json.loads, default={}, help="JSON that overrides its settings")
    add("--request-log", type=Path, help="keep the gateway's here")
    given = parser.parse_args()
    loop = CELLS[CELL].trial(given.trace, given.seed, window=Window(given.warm_up, given.seconds))
    # Each has a fleet of its own, and they run at once.
    with TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        log = given.request_log or Path(folder, "requests.jsonl")
        log.write_text("")
        runs = (
            pool.submit(ours, loop, log),
            pool.submit(theirs, loop, given.router, given.router_config),
        )
        gateway, (router, diagnostics) = (run.result() for run in runs)
        print("Emulated:", comparison([gateway, router]), "", sep="\n", flush=True)
        print(engagement(diagnostics), flush=True)
        live, simulated = logged_attainment(log), simulated_attainment(loop, log)
        print(f"The gateway's whole log, in SLO: {live:.1%} live, and {simulated:.1%} simulated.")


if __name__ == "__main__":
    main()

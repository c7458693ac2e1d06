"""The estimate of plain routing from an emulated run's log, beside a run under plain routing.

python -m loadtests.report.emulated [--workload mixed --rate 6.3 --requests 600] [--logs DIR]

Both runs get the same requests, each on four emulated A100s. The report is given only the first
log. They run at the same time, because a busy machine slows emulators, and 5% costs 8 points.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import uvloop

from gateway.lab.bench.runs import Bench
from gateway.lab.log_report.fleets import Given
from gateway.lab.log_report.report import make_report
from gateway.lab.log_report.text import describe
from gateway.lab.progress import ProgressLine
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.synthetic import BUILT_IN
from loadtests.live.dilation import dilated, factor
from loadtests.rig import Rig

POLICIES, BACKENDS = ("taichi", "aggregated"), 4
MOST_POINTS_OFF = 5


def play(flags, folder, policy):
    if (log := folder / f"{policy}.jsonl").exists():
        return log
    first = POLICIES.index(policy) * (BACKENDS + 1)
    ports = [flags.port and flags.port + first + n for n in range(BACKENDS + 1)]
    with Rig() as rig:
        speed = "--speed", str(1 / flags.dilation), *["--no-connector"] * flags.no_connector
        urls = [rig.start("emulate", *speed, port=port) for port in ports[1:]]
        rig.wait_until_up(*urls, within=180)
        settings, written = [f"--backend={url}" for url in urls], Path(rig.path(""))
        settings += f"--policy={policy}", "--tokenizer=none", f"--request-log={written}"
        url = rig.start("serve", *settings, port=ports[0])
        rig.wait_until_up(url, path="/ready", within=180)
        traffic = dilated(OpenLoop(BUILT_IN[flags.workload](), flags.requests), flags.dilation)
        uvloop.run(Bench(traffic, flags.rate, seed=flags.seed).run([url], ProgressLine()))
        # Its log is whole once it has stopped.
        rig.children[url].terminate()
        rig.children[url].wait()
        log.write_bytes(written.read_bytes())
    return log


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workload", choices=BUILT_IN, default="mixed")
    add("--rate", type=float, default=6.3, help="requests a second, before dilation")
    add("--requests", type=int, default=600)
    add("--seed", type=int, default=12)
    add(
        "--dilation", type=factor, default=4.0, help="steps, arrivals and SLOs are this much slower"
    )
    add("--no-connector", action="store_true")
    add("--port", type=int, help="the first of the ports to use; any by default")
    add("--logs", type=Path, metavar="DIR", help="keeps each log, and skips the runs that it has")
    flags = parser.parse_args(arguments)
    with Rig() as scratch, ThreadPoolExecutor() as threads:
        folder = flags.logs or Path(scratch.path())
        logs = list(threads.map(partial(play, flags, folder), POLICIES))
        (ours, _), (plain, _) = make_report(logs[:1], given=Given()), make_report(logs[1:])
    print(describe(ours), end="\n\n")
    (replay,), real = ours["replays"], plain["total"]["attainment"]
    if replay["skipped"] or replay["requests"] < flags.requests:
        parser.error("the run must be within one busiest stretch, with enough requests to replay")
    off = 100 * (replay["plain_attainment"] - real)
    print(f"Plain routing had {real:.1%} in SLO (emulated); the estimate is {off:+.1f} points off.")
    return replay["trusted"] and abs(off) <= MOST_POINTS_OFF


if __name__ == "__main__":
    raise SystemExit(not main())

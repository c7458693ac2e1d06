"""The estimate of plain routing from simulated runs' logs, beside simulated plain routing.

python -m loadtests.report.simulated [--seed 22] [--row NAME]

The report is not told the backends' profile, so this shows how well it is fitted. Plain routing
is judged by the SLOs that each request had in the log.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.store import load_profile
from gateway.lab.log_report.fleets import Given
from gateway.lab.log_report.report import make_report
from gateway.lab.log_report.text import percent
from gateway.lab.outcomes import attainment
from gateway.lab.reports import table
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.workloads.synthetic import BUILT_IN
from gateway.scheduling.types import AUTO, Slo
from loadtests.report.simulated_logs import simulated_log, write_log

LLAMA_8B, QWEN_32B = load_profile("rtxpro6000-llama"), load_profile("rtxpro6000-qwen")
USUAL, LARGE_CHUNKS = Deployment("taichi"), Deployment("taichi", 8192, connector=False)
NO_SLO = "mixed, no SLO given"
# The workload, its rate, its requests, the fleet, and how that is run.
ROWS = {
    NO_SLO: ("mixed", 6, 600, [A100] * 4, USUAL),
    "code, Qwen3-32B": ("code", 7.5, 600, [QWEN_32B] * 4, LARGE_CHUNKS),
    "mixed, Llama-8B": ("mixed", 12, 700, [LLAMA_8B] * 2, LARGE_CHUNKS),
    "mixed, two kinds of GPU": ("mixed", 4.5, 500, [A100, A100.slowed(1.6)] * 2, USUAL),
    "agents with tools": ("tool-agents", 9, 700, [A100] * 2, USUAL),
    "summaries, 16 backends": ("summaries", 8, 1200, [A100] * 16, USUAL),
}


def row(name, seed):
    workload, rate, count, fleet, deployment = ROWS[name]
    requests = BUILT_IN[workload]().sample(rate, count, seed)
    if name == NO_SLO:
        requests = [replace(request, slo=AUTO) for request in requests]
    records = simulated_log(requests, fleet, deployment)
    for record in records:
        index = int(record.request_id, 16)
        slo = Slo(record.slo_class, record.ttft_slo_ms / 1000, record.tpot_slo_ms / 1000)
        requests[index] = replace(requests[index], slo=slo)
    with TemporaryDirectory() as folder:
        log = write_log(Path(folder, "log"), records)
        (replay,) = make_report([log], given=Given())[0]["replays"]
    plain = Simulator(fleet, replace(deployment, policy="aggregated"), stretches=True).run(requests)
    shares = [replay[f"{kind}_attainment"] for kind in ("logged", "replayed", "plain")]
    cells = map(percent, [*shares, attainment(plain.outcomes)])
    more = ", ".join([str(need["more_backends"]) for need in replay["plain_needs"]])
    return [name, *cells, more, "; ".join(replay["doubts"])]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=22)
    parser.add_argument("--row", action="append", choices=ROWS)
    flags = parser.parse_args(arguments)
    heading = ["simulated", "logged", "replayed", "estimate", "plain", "more backends", "doubts"]
    print(table([heading, *[row(name, flags.seed) for name in flags.row or ROWS]]))


if __name__ == "__main__":
    main()

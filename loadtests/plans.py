"""Whether plans hold: each planned fleet, and a smaller one, on a longer run with another seed.

python -m loadtests.plans [--traces DIR] [--row NAME]

The table goes to standard output, and each plan to standard error.
"""

import argparse
import shlex
import sys
from math import ceil
from time import process_time

from gateway.cli import plan as command
from gateway.lab.goodput import judge
from gateway.lab.outcomes import attainment
from gateway.lab.planning.at_a_rate import repeated
from gateway.lab.planning.plan import make_plan
from gateway.lab.planning.text import describe
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import ClosedLoop, Window

# `plan` has used seeds 0 and 1.
SEED = 7
ROWS = {
    "mixed": "--workload mixed --rate 9",
    "summaries": "--workload summaries --rate 4 --gpu h200 --model llama-3.3-70b-fp8",
    "azure-code": "--trace {traces}/AzureLLMInferenceTrace_code.csv --ttft-slo 3s --tpot-slo 80ms "
    "--gpu h100 --model gpt-oss-120b --rate 10",
    "tool-agents": "--workload tool-agents --rate 15",
    "coding-agents": "--sessions 64 --gpu h200 --model qwen3-30b-a3b",
}
# Each is at least twice as long as the plan's own check.
REQUESTS, WINDOW = 12_000, Window(600, 6600)
HEADING = """\
| Workload | Plan's CPU time | Backends | In SLO in its check | Margin | In the longer run \
| With fewer |
|---|---|---|---|---|---|---|"""


def at_a_rate(demand, deployment, backends):
    """With none of the short cuts that `plan` takes."""
    workload, rate = demand.workload, demand.load
    if workload.natural_rate:
        whole = workload.sample(rate, 10**9, SEED)
        requests = repeated(whole, rate, max(2 * len(whole), REQUESTS))
    else:
        requests = workload.sample(rate, REQUESTS, SEED)
    run = Simulator([demand.profile] * backends, deployment, SEED).run(requests, give_up_at=0.15)
    if run.given_up:
        return "under 85%"
    verdict = judge(run.outcomes)
    share = attainment(run.outcomes) if workload.natural_rate else verdict.attainment
    faults = ", some starved" * verdict.starved + ", queue grows" * verdict.queue_grows
    return f"{share:.1%}{faults}"


def of_sessions(demand, deployment, backends):
    trial = Trial(ClosedLoop(demand.sessions, WINDOW), [demand.profile] * backends, SEED)
    result = trial.report(deployment, demand.load)
    return f"{result['attainment']:.1%}, longest wait {result['ttft_s']['max']:.0f} s"


def row(name, flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    began, arguments = process_time(), parser.parse_args(shlex.split(flags))
    demand = command.demand_from(arguments)
    plan = make_plan(demand, arguments.gpu_price)
    cells = [name, f"{process_time() - began:.0f} s"]
    print(describe(plan), f"CPU time: {cells[1]}", sep="\n", file=sys.stderr, flush=True)
    if not plan["feasible"]:
        return [*cells, *plan["advice"]]
    ours, check = plan["recommended"], plan["check"]
    deployment = Deployment("taichi", ours["chunk_size"], connector=ours["connector"])
    run, backends = of_sessions if arguments.sessions else at_a_rate, ours["backends"]
    fewer = min(backends - 1, ceil(0.85 * backends))
    cells += [str(backends), f"{check['attainment']:.1%}", f"{check['headroom']:.0%}"]
    cells += [run(demand, deployment, backends)]
    return [*cells, f"{fewer}: {run(demand, deployment, fewer)}" if fewer else "none"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", help="a folder with Azure's trace; without it, that row is out")
    parser.add_argument("--row", action="append", choices=ROWS, help="repeatable; all by default")
    given = parser.parse_args()
    print(HEADING)
    for name in given.row or ROWS:
        if given.traces or "{traces}" not in ROWS[name]:
            flags = ROWS[name].format(traces=shlex.quote(given.traces or ""))
            print("|", " | ".join(row(name, flags)), "|", flush=True)


if __name__ == "__main__":
    main()

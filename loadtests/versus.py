"""`taichi` beside vllm-router's policies, live.

python -m loadtests.versus [--router COMMAND]             # on emulators, and in the simulator
python -m loadtests.versus --backend URL --backend URL    # on two real vLLM servers on CPUs
python -m loadtests.versus --dynamo PYTHON --tokenizer DIR    # on NVIDIA's Dynamo mocker
python -m loadtests.versus --simulate                     # our simulator's forecast of those runs
"""

from statistics import fmean

import psutil

from gateway.lab.hardware.profile import A100
from gateway.lab.reports import comparison, table
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Recorded, Request
from loadtests.mocker import DYNAMO, FITTED, MOCKERS, MockerRig, has_only_loopback
from loadtests.one_server import long_and_short
from loadtests.rig import Rig, bench, metric, parser_with_router

ROUTER_POLICIES = ("round_robin", "power_of_two", "cache_aware")
# Requests a second, and how many.
LOADS = {"mixed": (7.5, 700), "agents": (14.0, 800)}
# The best of each kind on seed 1; docs/benchmarks.md lists what else was tried.
TUNED = ("taichi:8192", "dynamo-least-loaded:8192", "dynamo-2p2d-queue:8192")
# The simulator's nearest to each of those, and the gateway as it would be with a KV connector.
SIMULATED = {
    "taichi, no connector": Deployment("taichi", 8192, connector=False),
    "stock": Deployment("stock", 8192),
    "split-shortest-first": Deployment("split-shortest-first", 8192, 2, 8192),
    "taichi": Deployment("taichi", 8192),
}
SUMMARY = (
    *("", "requests/s", "in SLO, warmed up", "range", "by tokens", "longest tenth"),
    *("TTFT p99, s", "queue grows", "failed"),
)


def on_emulators(router, name, policy):
    with Rig() as rig:
        backends = rig.emulators(4)
        url = rig.gateway(backends) if policy == "taichi" else rig.router(router, backends, policy)
        return bench(policy, url, synthetic.BUILT_IN[name](), *LOADS[name])


def emulated(router):
    for name, (rate, count) in LOADS.items():
        trial = Trial(OpenLoop(synthetic.BUILT_IN[name](), count), [A100] * 4)
        simulated = trial.report(Deployment("taichi"), rate) | {"name": "taichi, simulated"}
        results = [simulated]
        results += [on_emulators(router, name, policy) for policy in ("taichi", *ROUTER_POLICIES)]
        print(f"{name}, emulated:", comparison(results), "", sep="\n", flush=True)


def on_mockers(args, setup, rate, seed):
    name, _, chunk_size = setup.partition(":")
    workload = synthetic.BUILT_IN[args.workload]()
    with MockerRig(args.dynamo, args.tokenizer, int(chunk_size or 2048)) as rig:
        url = rig.proxy(name, args.router)
        psutil.cpu_percent()
        result = bench(setup, url, workload, rate, args.requests, seed=seed)
        busy = f"This machine's CPUs were {psutil.cpu_percent():.0f}% busy."
    print(f"{args.workload} on Dynamo's mocker, seed {seed}:", comparison([result]), busy, sep="\n")
    print(flush=True)
    return result


def summary(runs):
    """One row for the runs of one set-up at one rate. Shares are means, and times the worst."""
    lasting = [run["lasting"]["attainment"] for run in runs]
    return [
        runs[0]["name"],
        f"{runs[0]['rate']:g}",
        f"{fmean(lasting):.1%}",
        f"{min(lasting):.1%} to {max(lasting):.1%}",
        f"{fmean(run['attainment_by_tokens'] for run in runs):.0%}",
        f"{fmean(run['attainment_longest_tenth'] for run in runs):.0%}",
        f"{max(run['ttft_s']['p99'] for run in runs):.1f}",
        f"{sum(run['lasting']['queue_grows'] for run in runs)} of {len(runs)}",
        str(sum(sum(run["errors"].values()) for run in runs)),
    ]


def mocked(args):
    rows = [
        summary([on_mockers(args, setup, rate, seed) for seed in args.seeds])
        for rate in args.rates
        for setup in args.proxies
    ]
    print(table([SUMMARY, *rows]))


def simulated_mockers(args):
    def run(name, rate, seed):
        workload = synthetic.BUILT_IN[args.workload]()
        trial = Trial(OpenLoop(workload, args.requests), [FITTED] * MOCKERS, seed)
        return trial.report(SIMULATED[name], rate) | {"name": name}

    rows = [
        summary([run(name, rate, seed) for seed in args.seeds])
        for rate in args.rates
        for name in SIMULATED
    ]
    print("Simulated:", table([SUMMARY, *rows]), sep="\n")


def predicted(url, *load):
    """Runs a load, and says how the real times to the first token compared with the predicted."""
    name = "taichi_prefill_prediction_ratio"

    def counts():
        within = metric(url, f"{name}_bucket", le="1.15") - metric(url, f"{name}_bucket", le="0.85")
        return metric(url, f"{name}_count"), metric(url, f"{name}_sum"), within

    before, result = counts(), bench("taichi", url, *load)
    count, total, within = (b - a for a, b in zip(before, counts(), strict=True))
    return result, f"{total / count:.2f} on average; {within:.0f} of {count:.0f} within 15%"


def real(router, backends, rate):
    workload = long_and_short(synthetic.slo("cpu", 6, 350))
    with Rig() as rig:
        url = rig.gateway(backends, tokenizer="auto")
        bench("settling", url, workload, rate, 24, seed=1)
        lone = [Request(tokens, 8, at=4.0 * n) for n, tokens in enumerate((100, 250, 400) * 2)]
        _, alone = predicted(url, Recorded("lone", lone, real_times=True), 0.25, len(lone))
        ours, under_load = predicted(url, workload, rate, 80)
        rig.kill(url)
        theirs = bench(
            "vllm-router", rig.router(router, backends, "cache_aware"), workload, rate, 80
        )
    print("Measured on real vLLM:", comparison([ours, theirs]), sep="\n")
    print(f"Real over predicted prefill, under load: {under_load}\nOne at a time: {alone}")


def main():
    parser = parser_with_router(__doc__)
    add = parser.add_argument
    add("--backend", action="append")
    add("--rate", type=float, default=0.9, help="requests a second, with --backend")
    add = parser.add_argument_group("on Dynamo's mocker").add_argument
    add("--dynamo", metavar="PYTHON", help="a Python that has ai-dynamo")
    add("--tokenizer", metavar="DIR", help="any chat model's config and tokenizer")
    add("--simulate", action="store_true", help="use our simulator, fitted to one idle mocker")
    proxies = ", ".join(["taichi", *DYNAMO, *ROUTER_POLICIES])
    add("--proxies", nargs="+", metavar="NAME[:CHUNK_SIZE]", default=TUNED, help=proxies)
    add("--workload", choices=LOADS, default="mixed")
    add("--rates", nargs="+", type=float, default=[4, 6, 8])
    add("--seeds", nargs="+", type=int, default=[7, 8, 9])
    add("--requests", type=int, default=500)
    args = parser.parse_args()
    if args.backend:
        real(args.router, args.backend, args.rate)
    elif args.simulate:
        simulated_mockers(args)
    elif not args.dynamo:
        emulated(args.router)
    elif not args.tokenizer:
        parser.error("--dynamo needs --tokenizer")
    elif not has_only_loopback():
        parser.error(
            "Dynamo would listen on every interface. Give it a network of its own: "
            "unshare -rn sh -c 'ip link set lo up && python -m loadtests.versus ...'"
        )
    else:
        mocked(args)


if __name__ == "__main__":
    main()

"""`taichi` beside vllm-router's policies, live.

python -m loadtests.versus [--router COMMAND]             # on emulators, and in the simulator
python -m loadtests.versus --backend URL --backend URL    # on two real vLLM servers on CPUs
python -m loadtests.versus --dynamo PYTHON --tokenizer DIR    # on NVIDIA's Dynamo mocker
"""

import psutil

from gateway.lab.goodput import report
from gateway.lab.hardware.profile import A100
from gateway.lab.reports import comparison
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Recorded, Request
from loadtests.mocker import MockerRig, has_only_loopback
from loadtests.one_server import long_and_short
from loadtests.rig import Rig, bench, metric, parser_with_router

ROUTER_POLICIES = ("round_robin", "power_of_two", "cache_aware")
# Requests a second, and how many.
LOADS = {"mixed": (7.5, 700), "agents": (14.0, 800)}


def on_emulators(router, name, policy):
    with Rig() as rig:
        backends = rig.emulators(4)
        url = rig.gateway(backends) if policy == "taichi" else rig.router(router, backends, policy)
        return bench(policy, url, synthetic.BUILT_IN[name](), *LOADS[name])


def emulated(router):
    for name, (rate, count) in LOADS.items():
        run = Experiment(synthetic.BUILT_IN[name](), [A100] * 4, count).run(
            Deployment("taichi"), rate
        )
        simulated = report(run.outcomes) | {"name": "taichi, simulated", "rate": rate}
        results = [simulated]
        results += [on_emulators(router, name, policy) for policy in ("taichi", *ROUTER_POLICIES)]
        print(f"{name}, emulated:", comparison(results), "", sep="\n", flush=True)


def on_mockers(args, chunk_size):
    workload = synthetic.BUILT_IN[args.workload]()
    results, busiest = [], 0.0
    for name in args.proxies:
        with MockerRig(args.dynamo, args.tokenizer, chunk_size) as rig:
            url = rig.proxy(name, args.router, 4)
            psutil.cpu_percent()
            rate = args.rate or 6.0
            results.append(bench(name, url, workload, rate, args.requests, seed=args.seed))
            busiest = max(busiest, psutil.cpu_percent())
    heading = f"{args.workload}, on Dynamo's mocker, chunk size {chunk_size}:"
    busy = f"This machine's CPUs were at most {busiest:.0f}% busy over a run."
    print(heading, comparison(results), busy, "", sep="\n", flush=True)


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
    add("--rate", type=float, help="0.9 with --backend, and 6 with --dynamo")
    add = parser.add_argument_group("on Dynamo's mocker").add_argument
    add("--dynamo", metavar="PYTHON", help="a Python that has ai-dynamo")
    add("--tokenizer", metavar="DIR", help="any chat model's config and tokenizer")
    add("--proxies", nargs="+", default=["taichi", "dynamo-kv", "cache_aware"])
    add("--chunk-sizes", nargs="+", type=int, default=[8192, 2048, 512])
    add("--workload", choices=LOADS, default="mixed")
    add("--requests", type=int, default=360)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.backend:
        real(args.router, args.backend, args.rate or 0.9)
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
        for chunk_size in args.chunk_sizes:
            on_mockers(args, chunk_size)


if __name__ == "__main__":
    main()

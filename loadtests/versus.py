"""`taichi` beside vllm-router's policies, live.

python -m loadtests.versus [--router COMMAND]             # on emulators, and in the simulator
python -m loadtests.versus --backend URL --backend URL    # on two real vLLM servers on CPUs
"""

from concurrent.futures import ProcessPoolExecutor

from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import summarise
from gateway.lab.reports import comparison
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.experiments import Experiment
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import mix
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
        simulated = summarise(run.outcomes) | {"name": "taichi, simulated", "rate": rate}
        policies = ("taichi", *ROUTER_POLICIES)
        # Each has a fleet of its own, and they run at once.
        with ProcessPoolExecutor(len(policies)) as pool:
            futures = [pool.submit(on_emulators, router, name, policy) for policy in policies]
            results = [simulated, *(future.result() for future in futures)]
        print(f"{name}, emulated:", comparison(results), "", sep="\n", flush=True)


def prediction_counts(url):
    name = "taichi_prefill_prediction_ratio"
    within = metric(url, f"{name}_bucket", le="1.15") - metric(url, f"{name}_bucket", le="0.85")
    return metric(url, f"{name}_count"), metric(url, f"{name}_sum"), within


def real(router, backends, rate):
    target, outputs = synthetic.slo("cpu", 6, 350), synthetic.lognormal(16, 0.4, 8, 40)
    short = synthetic.independent("short", synthetic.lognormal(70, 0.3, 45, 150), outputs, target)
    long = synthetic.independent("long", synthetic.lognormal(500, 0.3, 300, 900), outputs, target)
    workload = mix("long and short", [(0.7, short), (0.3, long)])
    with Rig() as rig:
        url = rig.gateway(backends, tokenizer="auto")
        bench("settling", url, workload, rate, 24, seed=1)
        before = prediction_counts(url)
        results = [bench("taichi", url, workload, rate, 80)]
        count, total, within = (b - a for a, b in zip(before, prediction_counts(url), strict=True))
        rig.kill(url)
        url = rig.router(router, backends, "cache_aware")
        results.append(bench("vllm-router", url, workload, rate, 80))
    print("Measured on real vLLM:", comparison(results), sep="\n")
    print(f"Time to the first token, real over predicted: {total / count:.2f} on average;")
    print(f"{within / count:.0%} of {count:.0f} requests were within 15%.")


if __name__ == "__main__":
    parser = parser_with_router(__doc__)
    parser.add_argument("--backend", action="append")
    parser.add_argument("--rate", type=float, default=0.9, help="with --backend")
    args = parser.parse_args()
    real(args.router, args.backend, args.rate) if args.backend else emulated(args.router)

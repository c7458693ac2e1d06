"""What the suite measures of one row on one seed, with clients that never leave."""

from dataclasses import replace

from gateway.lab.goodput import GOODPUT_SHARE, STRICT_SHARE
from gateway.lab.outcomes import summarise
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.workloads import synthetic
from gateway.scheduling.types import Slo
from loadtests.goodput import tune
from loadtests.goodput.rows import Row
from loadtests.goodput.store import kept

# A baseline is measured only if it came this close to the best in tuning.
CONTENDER = 0.93


def deployment(row, policy="taichi"):
    if policy == "taichi":
        return Deployment(policy, connector=row.connector)
    return tune.deployment(row, tune.load()[row.name][policy])


@kept
def goodput(row, seed, policy):
    tuned = {name: found["goodput"] / 1.02 for name, found in tune.load()[row.name].items()}
    guess = tuned.get(policy) or row.near or max(tuned.values())
    return row.trial(seed).goodput(deployment(row, policy), guess)


@kept
def passes(row, seed, policy, rate):
    return row.trial(seed).score(deployment(row, policy), rate) >= GOODPUT_SHARE


def best_baseline(row, seed):
    """The winner of the tuning, unless another passes at a rate 1% over its goodput."""
    tuned = {policy: found["goodput"] for policy, found in tune.load()[row.name].items()}
    first, *others = sorted(tuned, key=tuned.get, reverse=True)
    best = goodput(row, seed, first), first
    for policy in others:
        is_close = tuned[policy] >= CONTENDER * tuned[first]
        if is_close and passes(row, seed, policy, round(1.01 * best[0], 4)):
            best = max(best, (goodput(row, seed, policy), policy))
    return best


@kept
def strict_goodput(row, seed, policy):
    usual = goodput(row, seed, policy)
    guess = usual * (0.88 if policy == "taichi" else 0.55)
    strict = row.trial(seed).goodput(deployment(row, policy), guess, 0.041, STRICT_SHARE)
    return min(strict, usual)


@kept
def goodput_on_h100_defaults(row, seed):
    """The same GPUs, with the limits that vLLM picks on an H100, and the scheduler not told."""
    usual = row.trial(seed)
    fleet = [replace(profile, max_sequences=1024) for profile in usual.fleet]
    trial = replace(usual, fleet=fleet, tells_limits=False)
    large = replace(deployment(row), chunk_size=8192)
    return trial.goodput(large, goodput(row, seed, "taichi") / 1.02)


@kept
def harm(ttft, tpot, load, seed):
    """With an SLO that cannot be met, at a share of the load that stock can sustain."""
    workload = synthetic.chat(Slo("chat", ttft, tpot))
    trial = Row("chat", lambda: workload, 2000).trial(seed)
    rate = load * 0.9 * trial.bound
    ours, stock = (trial.run(Deployment(policy), rate) for policy in ("taichi", "stock"))
    mine, theirs = summarise(ours.outcomes), summarise(stock.outcomes)
    return {
        "refused": sum(mine["errors"].values()),
        "throughput": stock.seconds / ours.seconds,
        "p99": mine["end_to_end_s"]["p99"] / theirs["end_to_end_s"]["p99"],
    }

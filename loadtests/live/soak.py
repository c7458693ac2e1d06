"""Two replicas in overload, while backends and Redis are killed and frozen.

Every answer is compared with the one that a backend gave directly. A wrong or silently short
answer ends the test with status 1, and so does a process that dies without being killed.
"""

import asyncio
import sys
from collections import Counter
from itertools import count, cycle
from random import Random
from signal import SIGCONT, SIGKILL, SIGSTOP
from time import monotonic
from uuid import uuid4

from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Calling, Target
from gateway.lab.goodput import steady
from gateway.lab.outcomes import Outcome, attainment
from loadtests.live.fronts import gateway
from loadtests.rig import metric

# A client hangs up if it has had no token for this long, which bounds the queue in overload.
PATIENCE = 45.0
# Seconds between two faults, of one fault, and of rest at the end.
CALM, FAULT, REST = 20.0, 15.0, 10.0


async def soak(run, second_policy="taichi"):
    redis = run.gateways[run.url]["redis"]
    gateways = [run.url, gateway(run, policy=second_policy, redis=redis)]
    direct, *targets = [Target(url, Calling()) for url in (run.backends[0], *gateways)]
    for target in (direct, *targets):
        await target.prepare()
    requests, prompts = run.requests, Prompts("soak", 0, True)
    cases = [(prompts.fields(number, request), request) for number, request in enumerate(requests)]
    answers = await asyncio.gather(*(direct.call(prompt, r.output) for prompt, r in cases))
    cases = [(*case, right) for case, right in zip(cases, answers, strict=True)]
    tally, outcomes, random = Counter(), [], Random(run.seed)

    async def ask(target, case):
        verdict, outcome = await _ask(target, *case)
        tally[verdict] += 1
        outcomes.append(outcome)

    async with asyncio.TaskGroup() as beside:
        faults = beside.create_task(_make_faults(run, redis.replace("redis", "http"), tally))
        watching = beside.create_task(_watch(run, tally))
        end = monotonic() + run.scenario.seconds
        async with asyncio.TaskGroup() as asking:
            while monotonic() < end:
                asking.create_task(ask(random.choice(targets), random.choice(cases)))
                await asyncio.sleep(random.expovariate(run.load))
            faults.cancel()
        watching.cancel()
    await asyncio.sleep(REST)
    run.wait_until_up(*run.backends, within=600)
    tally["crashes"] += _dead(run)
    if run.scenario.fleet.kind == "emulated":
        tally["wrong answers"] += sum(metric(b, "emulator:violations_total") for b in run.backends)
    if tally["wrong answers"] or tally["crashes"]:
        sys.exit(f"The soak failed: {dict(tally)}")
    for name in ("handoffs_total", "moves_total", "live_requests", "backend_requests"):
        tally[f"taichi_{name}"] = sum(metric(url, f"taichi_{name}") for url in gateways)
    figures = {"requests a second": run.load, "% in SLO": 100 * attainment(steady(outcomes))}
    return figures | tally | _usage(run)


async def _ask(target, prompt, request, right):
    slos = {"x-slo-ttft-ms": request.slo.ttft, "x-slo-tpot-ms": request.slo.tpot}
    headers = {name: f"{1e3 * seconds:.0f}" for name, seconds in slos.items()}
    salted = prompt | {"cache_salt": uuid4().hex}
    stream = await target.call(salted, request.output, headers, PATIENCE)
    ttft, error = stream.first - stream.sent, stream.error
    outcome = Outcome(request, ttft, stream.tpot, error=error, arrived=stream.sent)
    text, whole = "".join(stream.text), "".join(right.text)
    if (text, stream.tokens, error) == (whole, right.tokens, None):
        return "whole answers", outcome
    is_told = error not in (None, "cut_short") and whole.startswith(text)
    return error if is_told else "wrong answers", outcome


async def _make_faults(run, redis, tally):
    backends = cycle(run.backends)
    for is_redis, kills in cycle([(False, False), (True, True), (False, True), (True, False)]):
        await asyncio.sleep(CALM)
        url = redis if is_redis else next(backends)
        tally["crashes"] += _dead(run)
        tally["faults"] += 1
        run.signal(url, SIGKILL if kills else SIGSTOP)
        try:
            await asyncio.sleep(FAULT)
        finally:
            run.restart(url) if kills else run.signal(url, SIGCONT)
        if not is_redis:
            await asyncio.to_thread(run.wait_until_up, url, within=600)


async def _watch(run, tally):
    for minute in count(1):
        await asyncio.sleep(60)
        print(f"minute {minute}: {_usage(run) | +tally}", flush=True)


def _dead(run):
    return sum(child.poll() is not None for child in run.children.values())


def _usage(run):
    return {
        "a replica's MB": max(run.memory(url) for url in run.gateways) // 10**6,
        "a replica's open files": max(run.family(url)[0].num_fds() for url in run.gateways),
    }

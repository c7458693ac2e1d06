"""Two replicas on real sockets, overloaded, while backends and Redis are killed and frozen.

    python -m loadtests.soak
    python -m loadtests.soak --minutes 5 --rate 0.6 --engine 'vllm serve MODEL ... --port {port}'

Every answer is compared with the one that a backend gave directly. Without --engine there are
four emulators, at 1.2 times the simulator's goodput. It prints the share in SLO, and exits 1 on a
wrong or silently short answer, or if a process dies that it did not kill.
"""

import argparse
import asyncio
import shlex
import signal
import sys
from collections import Counter
from contextlib import suppress
from itertools import cycle
from random import Random
from time import monotonic
from uuid import uuid4

import psutil
import uvloop

from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Calling, Target
from gateway.lab.goodput import steady
from gateway.lab.hardware.profile import A100
from gateway.lab.outcomes import Outcome, attainment
from gateway.lab.processes import free_port
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads import synthetic
from gateway.lab.workloads.base import Drawn, Request
from loadtests.rig import Rig, metric

# A client hangs up if it has had no token for this long, which bounds the queue in overload.
PATIENCE = 45.0


class Soak:
    def __init__(self, rig, command, backends):
        self.rig, self.command, self.tally, self.outcomes = rig, command, Counter(), []
        self.backends = [self.start_backend(free_port()) for _ in range(backends)]
        self.redis_port = free_port()
        rig.wait_until_up(*self.backends, within=600)
        redis = rig.redis(self.redis_port)
        # On real vLLM the light load would pin everything, so one replica always hands off.
        policies = ("taichi", "taichi" if backends == 4 else "disaggregated")
        self.gateways = [
            rig.gateway(self.backends, "--redis", redis, "--policy", p) for p in policies
        ]

    def start_backend(self, port):
        return self.rig.start_other(shlex.split(self.command.format(port=port)), port)

    async def run(self, requests, rate, seconds):
        direct, *targets = [
            Target(url, Calling(timeout=600)) for url in (self.backends[0], *self.gateways)
        ]
        for target in (direct, *targets):
            await target.prepare()
        prompts = [
            Prompts("soak", 0, True).fields(n, request) for n, request in enumerate(requests)
        ]
        calls = (direct.call(p, r.output) for p, r in zip(prompts, requests, strict=True))
        cases = list(zip(prompts, requests, await asyncio.gather(*calls), strict=True))
        side_tasks = [asyncio.create_task(each) for each in (self.misbehave(), self.watch())]
        random, end = Random(0), monotonic() + seconds
        async with asyncio.TaskGroup() as asking:
            while monotonic() < end:
                asking.create_task(self.ask(random.choice(targets), *random.choice(cases)))
                await asyncio.sleep(random.expovariate(rate))
            side_tasks[0].cancel()
        side_tasks[1].cancel()
        for result in await asyncio.gather(*side_tasks, return_exceptions=True):
            if not isinstance(result, asyncio.CancelledError):
                raise result
        await asyncio.sleep(10)
        self.show("idle")
        print(f"in SLO, between warm-up and cool-down: {attainment(steady(self.outcomes)):.1%}")

    async def ask(self, target, prompt, request, right):
        slos = {
            "x-slo-ttft-ms": f"{request.slo.ttft * 1e3:.0f}",
            "x-slo-tpot-ms": f"{request.slo.tpot * 1e3:.0f}",
        }
        salted = prompt | {"cache_salt": uuid4().hex}
        stream = await target.call(salted, request.output, slos, PATIENCE)
        self.outcomes.append(
            Outcome(
                request,
                ttft=stream.first - stream.sent,
                tpot=stream.tpot,
                error=stream.error,
                arrived=stream.sent,
            )
        )
        text, whole = "".join(stream.text), "".join(right.text)
        if stream.error in (None, "cut_short"):
            self.tally[
                "whole"
                if (text, stream.tokens, stream.error) == (whole, right.tokens, None)
                else "WRONG"
            ] += 1
        else:
            self.tally[stream.error if whole.startswith(text) else "WRONG"] += 1

    async def misbehave(self):
        redis, backends = f"http://127.0.0.1:{self.redis_port}", cycle(self.backends)
        for is_redis, kills in cycle([(False, False), (True, True), (False, True), (True, False)]):
            await asyncio.sleep(20)
            url = redis if is_redis else next(backends)
            self.check_alive()
            process = psutil.Process(self.rig.children[url].pid)
            family = [process, *process.children(recursive=True)]
            _signal(family, signal.SIGKILL if kills else signal.SIGSTOP)
            self.tally["faults"] += 1
            try:
                await asyncio.sleep(15)
            finally:
                if not kills:
                    _signal(family, signal.SIGCONT)
                else:
                    self.rig.kill(url)
                    port = int(url.rpartition(":")[2])
                    self.rig.redis(port) if is_redis else self.start_backend(port)
            if not is_redis:
                await asyncio.to_thread(self.rig.wait_until_up, url, within=600)

    def check_alive(self):
        self.tally["CRASHED"] += sum(
            child.poll() is not None for child in self.rig.children.values()
        )

    async def watch(self):
        for minute in range(1, 10_000):
            await asyncio.sleep(60)
            self.show(f"minute {minute}")

    def show(self, when):
        processes = [psutil.Process(self.rig.children[url].pid) for url in self.gateways]
        usage = [f"{p.memory_info().rss / 1e6:.0f} MB and {p.num_fds()} files" for p in processes]
        print(f"{when}: {'; '.join(usage)}; {dict(+self.tally)}", flush=True)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def simulated_goodput(requests):
    """Of these very requests, which are too few to cost what their workload does on average."""
    workload = Drawn("soak", lambda random: random.choice(requests))
    return Trial(OpenLoop(workload), (A100,) * 4).goodput(Deployment("taichi"), precision=0.02)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--engine", help="a command that serves on {port}; two are started")
    parser.add_argument("--load", type=float, default=1.2, help="as a multiple of goodput")
    parser.add_argument("--rate", type=float, help="requests a second, in place of --load")
    args = parser.parse_args()
    workload = synthetic.BUILT_IN["mixed"]()
    if args.engine:
        slo = synthetic.slo("chat", 6, 350)
        requests = [Request(prompt, 24, slo=slo) for prompt in (20, 30, 50, 80, 120, 300)]
        rate = args.rate or 0.6
    else:
        requests = workload.sample(1.0, 150, 0)
        rate = args.rate or args.load * simulated_goodput(requests)
    print(f"{rate:.3g} requests a second", flush=True)
    with Rig() as rig:
        emulator = f"{shlex.quote(sys.executable)} -m gateway emulate --port {{port}}"
        soak = Soak(rig, args.engine or emulator, 2 if args.engine else 4)
        uvloop.run(soak.run(requests, rate, 60 * args.minutes))
        soak.check_alive()
        rig.wait_until_up(*soak.backends, within=600)
        for name in ("handoffs_total", "moves_total", "live_requests", "backend_requests"):
            print(name, [metric(url, f"taichi_{name}") for url in soak.gateways])
        soak.tally["WRONG"] += sum(
            metric(url, "emulator:violations_total") for url in soak.backends
        )
    sys.exit(bool(soak.tally["WRONG"] or soak.tally["CRASHED"]))


if __name__ == "__main__":
    main()

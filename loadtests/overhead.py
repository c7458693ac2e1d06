"""The gateway's own cost beside vllm-router's, on the same emulated backends in one run.

    python -m loadtests.overhead [--router COMMAND]

The gateway runs its default policy, with a real tokenizer, metrics and Redis.
"""

import asyncio
from statistics import median
from uuid import uuid4

import uvloop

from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Calling, Target
from gateway.lab.reports import table
from gateway.lab.workloads.base import Request
from loadtests.rig import Rig, parser_with_router

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS, TOKENS, ROUNDS = 200, 300, 5
# Loose enough that no request is held back or handed off: this measures the relay.
SLOS = {"x-slo-ttft-ms": "10000", "x-slo-tpot-ms": "1000"}


async def call(target, prompt, output):
    fields = Prompts(uuid4().hex, 0, chat=True).fields(0, Request(prompt, output))
    stream = await target.call(fields, output, SLOS)
    if stream.error:
        raise RuntimeError(f"{target.url}: {stream.error}")
    return stream


async def cpu_per_event(rig, target):
    before = rig.cpu_seconds(target.url)
    streams = await asyncio.gather(*(call(target, 20, TOKENS) for _ in range(STREAMS)))
    return 1e6 * (rig.cpu_seconds(target.url) - before) / sum(s.events for s in streams)


async def cpu_per_request(rig, target):
    async def one_after_another():
        for _ in range(40):
            await call(target, 20, 2)

    before = rig.cpu_seconds(target.url)
    await asyncio.gather(*(one_after_another() for _ in range(25)))
    return 1e6 * (rig.cpu_seconds(target.url) - before) / 1000


async def added_ttft(targets, direct):
    """Each proxy's median TTFT over a direct call's, in milliseconds, with nothing else running."""
    times = {target: [] for target in (*targets, direct)}
    for _ in range(200):
        for target, each in times.items():
            stream = await call(target, 1000, 1)
            each.append(1e3 * (stream.first - stream.sent))
    return [median(times[target]) - median(times[direct]) for target in targets]


async def prepared(*urls):
    targets = [Target(url, Calling(model="emulated")) for url in urls]
    for target in targets:
        await target.prepare()
    return targets


async def measure(rig, urls):
    targets = await prepared(*urls)
    rows = [["", "gateway", "vllm-router", "ratio"]]
    for label, cost in (("event", cpu_per_event), ("short request", cpu_per_request)):
        # The two take turns, so that a change in the machine's speed touches both.
        rounds = [[await cost(rig, target) for target in targets] for _ in range(ROUNDS + 1)]
        del rounds[0]  # It opens the connections, and the tokenizer may still be loading.
        ratios = [ours / theirs for ours, theirs in rounds]
        ours, theirs = (median(each) for each in zip(*rounds, strict=True))
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([f"CPU per {label}, us", f"{ours:.1f}", f"{theirs:.1f}", spread])
    return rows


async def _ttft(urls):
    *proxies, direct = await prepared(*urls)
    return await added_ttft(proxies, direct)


def main():
    parser = parser_with_router(__doc__)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    args = parser.parse_args()
    with Rig() as rig:
        backends = rig.emulators(2, "--speed", "0.8")
        gateway = rig.gateway(backends, "--redis", rig.redis(), tokenizer=args.tokenizer)
        router = rig.router(args.router, backends)
        print(table(uvloop.run(measure(rig, [gateway, router]))), flush=True)
    with Rig() as rig:
        # So fast that the backend's own jitter does not hide a millisecond.
        backends = rig.emulators(1, "--speed", "100")
        gateway = rig.gateway(backends, "--redis", rig.redis(), tokenizer=args.tokenizer)
        urls = gateway, rig.router(args.router, backends), backends[0]
        print("Added TTFT, ms: gateway {:.2f}, vllm-router {:.2f}".format(*uvloop.run(_ttft(urls))))


if __name__ == "__main__":
    main()

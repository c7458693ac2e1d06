"""The gateway's own cost beside vllm-router's, on the same emulated backends in one run.

    python -m loadtests.overhead [PART ...] [--router COMMAND] [--earlier FOLDER]

The gateway runs its default policy, with a real tokenizer, metrics and Redis.
"""

import argparse
import asyncio
import sys
from itertools import product
from pathlib import Path
from statistics import median
from uuid import uuid4

import uvloop

from gateway.lab.processes import free_port
from gateway.lab.reports import table
from loadtests import turns
from loadtests.live.streams import prepared, prompt
from loadtests.rig import TOKENIZER, Rig, metric

STREAMS, TOKENS, ROUNDS = 200, 300, 3
CLIENTS, REQUESTS, IDLE_REQUESTS = 25, 1000, 200
# A turn's bytes, and the turns in a round.
TURNS = ((450_000, 20), (4_500_000, 10))
# Loose enough that no request is held back or handed off: this measures the relay.
SLOS = {"x-slo-ttft-ms": "10000", "x-slo-tpot-ms": "10000"}


async def call(target, tokens, output):
    stream = await target.call(prompt(tokens), output, SLOS)
    if stream.error:
        raise RuntimeError(f"{target.url}: {stream.error}")
    return stream


async def chat_events(target, tokens):
    streams = await asyncio.gather(*(call(target, 20, tokens) for _ in range(STREAMS)))
    return sum(stream.events for stream in streams)


async def named_events(path, body, token, end, target):
    async def events():
        turns = [{"role": "user", "content": uuid4().hex}]
        given = {"model": "emulated", "stream": True} | body(turns)
        reply = await target.client.post(path, json=given, headers=SLOS, timeout=120)
        if b"event: " + end not in reply.content:
            raise RuntimeError(f"{target.url}: {reply.status_code} {reply.text[-300:]}")
        return reply.content.count(b"event: " + token)

    return sum(await asyncio.gather(*(events() for _ in range(STREAMS))))


def message_events(target, tokens):
    def body(turns):
        return {"messages": turns, "max_tokens": tokens, "min_tokens": tokens}

    return named_events("/v1/messages", body, b"content_block_delta", b"message_stop", target)


def response_events(target, tokens):
    def body(turns):
        return {"input": turns, "max_output_tokens": tokens, "ignore_eos": True}

    token, end = b"response.output_text.delta", b"response.incomplete"
    return named_events("/v1/responses", body, token, end, target)


async def short_requests(target, count):
    async def one_after_another():
        for _ in range(count // CLIENTS):
            await call(target, 20, 2)

    await asyncio.gather(*(one_after_another() for _ in range(CLIENTS)))
    return count


async def cpu_in_rounds(rig, urls, load, size, rounds):
    """Microseconds for each thing that `load` counts. The proxies take turns, so that a change in
    the machine's speed touches them all.
    """

    async def cost(target):
        before = rig.cpu_seconds(target.url)
        count = await load(target, size)
        return 1e6 * (rig.cpu_seconds(target.url) - before) / count

    targets = [await prepared(url) for url in urls]
    for target in targets:
        await load(target, size // 10)
    return [[await cost(target) for target in targets] for _ in range(rounds)]


async def added_ttft(*urls):
    """Each one's median TTFT over that of the first, in milliseconds, with nothing else running."""
    times = {await prepared(url): [] for url in urls}
    for _ in range(IDLE_REQUESTS):
        for target, each in times.items():
            stream = await call(target, 1000, 1)
            each.append(1e3 * (stream.first - stream.sent))
    direct, *others = map(median, times.values())
    return [other - direct for other in others]


def row(label, rounds):
    """Each round has vllm-router's figure, and then each gateway's."""
    theirs, *gateways = zip(*rounds, strict=True)
    cells = [label, f"{median(theirs):.1f}"]
    for ours in gateways:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        cells += f"{median(ours):.1f}", spread
    return cells


def show(title, rows):
    headings = [title, "vllm-router", "gateway", "ratio", "earlier", "ratio"][: len(rows[0])]
    print(table([headings, *rows]), end="\n\n", flush=True)


def start_gateway(rig, backends, tokenizer, checkout=None):
    """With a Redis of its own, or it would take the other gateway for a replica."""
    url = rig.gateway(backends, checkout, redis=rig.redis(), tokenizer=tokenizer)
    if tokenizer != "none":
        rig.wait_for_tokenizer(url)
    return url


def start_proxies(rig, args, backends):
    checkouts = [None, args.earlier] if args.earlier else [None]
    gateways = [start_gateway(rig, backends, args.tokenizer, each) for each in checkouts]
    return [rig.router(args.router, backends), *gateways]


def measure_streams(rig, args):
    urls = start_proxies(rig, args, rig.emulators(2))
    costs = [
        ("an event of a chat", urls, chat_events, TOKENS),
        ("an event of a message", urls, message_events, TOKENS),
        ("an event of a response", urls, response_events, TOKENS),
        ("a short request", urls, short_requests, REQUESTS),
    ]
    rows = [row(name, uvloop.run(cpu_in_rounds(rig, *how, args.rounds))) for name, *how in costs]
    show("CPU, us, for", rows)
    for name, url in zip(("gateway", "earlier gateway"), urls[1:], strict=False):
        # A target's first call, which names no SLO, may be one.
        if (count := metric(url, "taichi_handoffs_total")) > 1:
            print(f"The {name}'s figures include {count:.0f} hand-offs. Is the machine busy?\n")


def measure_ttft(rig, args):
    # So fast that the backend's own jitter does not hide a millisecond.
    backends = rig.emulators(1, "--speed", "100")
    added = uvloop.run(added_ttft(*backends, *start_proxies(rig, args, backends)))
    named = zip(("vllm-router", "gateway", "earlier"), added, strict=False)
    print("Added TTFT, ms:", ", ".join(f"{name} {ms:.2f}" for name, ms in named), end="\n\n")


def measure_turns(rig, args):
    port = free_port()
    command = [sys.executable, "-m", "loadtests.instant_backend", str(port)]
    rig.wait_until_up(backend := rig.start_other(command, port))
    backends = [backend, *rig.emulators(1, "--model", "neighbour", "--speed", "10")]
    router = rig.router(args.router, [backend])
    for tokenizer in (args.tokenizer, "none"):
        gateway, rows = start_gateway(rig, backends, tokenizer), []
        for path, (size, count) in product(turns.APIS, TURNS):
            rounds = turns.cpu_in_rounds(rig, (router, gateway), path, size, count, args.rounds)
            rows.append(row(f"{size / 1e6} MB on {path}", rounds))
        show(f"CPU for a turn, ms; tokenizer: {tokenizer.split('/')[-1]}", rows)
        rows = [["Others' longest wait for 4.5 MB, ms", "in CPU", "in all"]]
        for path in turns.APIS:
            waits = turns.longest_hold_up(rig, gateway, path, TURNS[-1][0])
            rows.append([f"on {path}", *(f"{wait:.0f}" for wait in waits)])
        print(table(rows), end="\n\n", flush=True)
        rig.kill(gateway)


PARTS = {"streams": measure_streams, "ttft": measure_ttft, "turns": measure_turns}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--router", default="vllm-router", help="the vllm-router command")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--earlier", type=Path, help="a checkout whose gateway is measured too")
    args = parser.parse_args(arguments)
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    if args.earlier and not (args.earlier / "gateway" / "__main__.py").is_file():
        parser.error(f"--earlier: {args.earlier} is not a checkout of this project")
    for part in args.parts or PARTS:
        with Rig() as rig:
            PARTS[part](rig, args)


if __name__ == "__main__":
    main()

"""Measures that start all of a run's requests at once, and watch the streams."""

import asyncio
import json
import multiprocessing
from itertools import pairwise
from statistics import median
from time import monotonic
from uuid import uuid4

import httpx

from gateway.doctor.reached import Stream
from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Calling, Target
from gateway.lab.outcomes import percentile
from gateway.lab.workloads.base import Request
from loadtests.rig import PLAIN_HTTP, metric

CHAT = "/v1/chat/completions"
LOOSE = {"x-slo-ttft-ms": "600000", "x-slo-tpot-ms": "10000"}
# Plain words only: a character of several tokens would itself look like a pause.
WORDS = {"allowed_token_ids": list(range(265, 300))}


def prompt(tokens):
    return Prompts(uuid4().hex, 0, chat=True).fields(0, Request(tokens, 1))


def body(request):
    fields = {"model": "emulated", "max_tokens": request.output, "ignore_eos": True}
    return prompt(request.prompt) | fields


async def prepared(url):
    target = Target(url, Calling(model="emulated"))
    await target.prepare()
    return target


async def pause_of_a_drain(run):
    """The streams move to a backend that is decoding 10 others."""
    client, step, output = await prepared(run.url), run.scenario.seconds, run.requests[0].output
    source, target = (url.removeprefix("http://") for url in run.backends)

    async def admin(backend, action):
        async with httpx.AsyncClient(headers={"x-api-key": "admin"}, **PLAIN_HTTP) as http:
            (await http.post(f"{run.url}/admin/backends/{backend}/{action}")).raise_for_status()

    await admin(target, "drain")
    prompts = [prompt(request.prompt) | WORDS for request in run.requests]
    # Cached first, so that no prefill stalls a stream and is taken for its move.
    await asyncio.gather(*(client.call(each, 1) for each in prompts))
    running = asyncio.gather(*(client.call(each, output) for each in prompts))
    await asyncio.sleep(step)
    await admin(target, "undrain")
    neighbours = asyncio.gather(*(client.call(prompt(20), output) for _ in range(10)))
    await asyncio.sleep(step)
    await admin(source, "drain")
    streams, _ = await running, await neighbours
    pauses, tpot = [1e3 * s.stall for s in streams], median(1e3 * s.tpot for s in streams)
    return {
        "whole answers": sum(not s.error and s.tokens == output for s in streams),
        "moves with KV": metric(run.url, "taichi_moves_total", way="kv"),
        "moves by recompute": metric(run.url, "taichi_moves_total", way="recompute"),
        "median pause, ms": median(pauses),
        "p90 pause, ms": percentile(pauses, 0.9),
        "decode step, ms": tpot,
        "median pause, in decode steps": median(pauses) / tpot,
    }


async def cost_of_streams(run):
    """Memory and CPU are read while all are running. Each must then end whole."""
    pool, seconds = (await prepared(run.url)).pool, run.scenario.seconds
    memory, output = run.memory(run.url), run.requests[0].output
    streams = [Stream(pool, CHAT, body(request), LOOSE) for request in run.requests]
    for stream in streams:
        await stream.events(3)
    cpu, events = run.cpu_seconds(run.url), sum(len(s.times) for s in streams)
    await asyncio.sleep(seconds)
    cpu, events = run.cpu_seconds(run.url) - cpu, sum(len(s.times) for s in streams) - events
    memory, live = run.memory(run.url) - memory, sum(not stream.done for stream in streams)
    for stream in streams:
        await stream.events(2 * output)
    whole = [len(s.times) >= output / 2 and s.last_event == b"[DONE]" for s in streams]
    return {
        "whole answers": sum(whole),
        "live at once": live,
        "KB each": memory / len(streams) / 1e3,
        "events a second": events / seconds,
        "CPU for an event, us": 1e6 * cpu / events if events else None,
    }


async def gaps_beside_prompts(run):
    """The run's prompts go one after another to the model `long`, beside 50 streams."""
    bodies = [json.dumps(body(r) | {"model": "long", "stream": True}) for r in run.requests]
    start = multiprocessing.Event()
    sender = multiprocessing.Process(target=_send, args=(run.url, bodies, start), daemon=True)
    sender.start()
    pool, others = (await prepared(run.url)).pool, [body(Request(20, 5000)) for _ in range(50)]
    slos, one_word = LOOSE | {"x-slo-ttft-ms": "10000"}, {"allowed_token_ids": [270]}
    streams = [Stream(pool, CHAT, each | one_word, slos) for each in others]

    async def moment():
        """One that every stream has passed."""
        now = monotonic()
        await asyncio.gather(*(stream.events(len(stream.times) + 1) for stream in streams))
        return now

    await moment()
    await asyncio.sleep(run.scenario.seconds / 2)
    marks = [await moment()]
    await asyncio.sleep(run.scenario.seconds)
    marks.append(await moment())
    start.set()
    await asyncio.to_thread(sender.join)
    marks.append(await moment())
    if sender.exitcode:
        raise RuntimeError("a long prompt failed")
    figures = {"whole answers": len(bodies)}
    for label, (began, ended) in zip(("alone", "beside them"), pairwise(marks), strict=True):
        pairs = [pair for stream in streams for pair in pairwise(stream.times)]
        gaps = [1e3 * (b - a) for a, b in pairs if began < b and a < ended]
        figures[f"p99 gap {label}, ms"] = percentile(gaps, 0.99)
        figures[f"longest gap {label}, ms"] = max(gaps)
    return figures


def _send(url, bodies, start):
    """From a process of its own, so that writing them does not delay the timing of the streams."""
    start.wait()
    for data in bodies:
        answer = httpx.post(url + CHAT, content=data, headers=LOOSE, **PLAIN_HTTP)
        if not answer.raise_for_status().text.endswith("[DONE]\n\n"):
            raise RuntimeError(answer.text[-300:])

"""Measures that send a run's traffic as `bench` does, and add figures of their own."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import httpx

from gateway.errors import UsageError
from gateway.lab.bench.target import Calling
from gateway.lab.hardware.store import dump_profile
from gateway.lab.traffic import OpenLoop
from gateway.lab.workloads.base import Recorded, Request
from loadtests.rig import PLAIN_HTTP, admin, metric

_RATIO = "taichi_prefill_prediction_ratio"
# Far enough apart that each has a CPU server to itself.
LONE = [Request(tokens, 8, at=4.0 * n) for n, tokens in enumerate((100, 250, 400) * 2)]


def latency(run, settling=0):
    """A gateway is first sent `settling` requests, from which it learns a real server's speed."""
    _settle(run, settling)
    run.bench()
    return {f"end to end {rank}, s": run.report["end_to_end_s"][rank] for rank in ("p50", "p99")}


def moves(run, **changes):
    def preempted():
        return sum(metric(url, "vllm:num_preemptions_total") for url in run.backends)

    before = preempted()
    run.bench(**changes)
    preemptions = preempted() - before
    moved = metric(run.url, "taichi_moves_total") if run.is_ours else 0
    return {"preemptions": preemptions, "moves": moved}


def predictions(run):
    """How the real times to a first token compare with those that the gateway predicted."""
    if not run.is_ours:
        return latency(run)
    _settle(run, 24)
    lone = OpenLoop(Recorded("lone", LONE, real_times=True), recorded=LONE)
    return _predicted(run, "lone", traffic=lone) | _predicted(run, "loaded")


def learned_chunk_size(run):
    """Every backend's, once a second. The first half of the run is for learning it."""
    seen = []
    with ThreadPoolExecutor() as threads:
        sending, is_over = threads.submit(run.bench), False
        while not is_over:
            is_over = bool(wait([sending], timeout=1).done)
            seen.append([backend["chunk_size"] for backend in admin(run.url, "status")["backends"]])
        sending.result()
    sizes = [size for each in seen[len(seen) // 2 :] for size in each]
    close = sum(abs(size / run.scenario.fleet.chunk_size - 1) <= 0.15 for size in sizes)
    return {
        "chunk size, least": min(sizes),
        "chunk size, most": max(sizes),
        "% of readings within 15%": round(100 * close / len(sizes)),
    }


def sessions(run):
    """Only a rival is given session headers. The gateway's own log, if any, is then simulated."""
    run.bench(calling=Calling(session_header=not run.is_ours))
    profiles = run.scenario.fleet.profiles()
    contexts = (run.report["mean_prompt"] or 0) * run.load
    run.report["contexts_over_kv"] = contexts / sum(profile.kv_tokens for profile in profiles)
    if not run.is_ours:
        return _programs(run.url)
    return _log_beside_its_replay(run, profiles) if "request_log" in run.gateways[run.url] else {}


def _settle(run, count):
    if count and run.is_ours:
        run.bench(traffic=replace(run.traffic, count=min(count, run.traffic.count)), seed=1)


def _predicted(run, label, **changes):
    def counts():
        low, high = (metric(run.url, f"{_RATIO}_bucket", le=le) for le in ("0.85", "1.15"))
        return metric(run.url, f"{_RATIO}_count"), metric(run.url, f"{_RATIO}_sum"), high - low

    before = counts()
    run.bench(**changes)
    count, total, within = (b - a for a, b in zip(before, counts(), strict=True))
    return {
        f"{label} prefills": count,
        f"{label} prefills within 15% of the prediction": within,
        f"{label} prefills, real over predicted": total / count if count else None,
    }


def _programs(url):
    """Without a header that it accepts, the router would silently route each request by itself."""
    diagnostics = httpx.get(f"{url}/scheduling/diagnostics", **PLAIN_HTTP).json()
    ranks = diagnostics["ranks"]
    programs = sum(len(rank["programs"]) for rank in ranks)
    if not (diagnostics["enabled"] and programs and all(r["observation_fresh"] for r in ranks)):
        raise UsageError("the router scheduled no programs, so its figures do not count")
    ready = sum(rank["rolling"]["continuity_window_complete"] for rank in ranks)
    return {"programs": programs, "backends on which it protects contexts": ready}


def _log_beside_its_replay(run, profiles):
    # Its log is whole once it has stopped.
    run.children[run.url].terminate()
    run.children[run.url].wait()
    log = run.gateways[run.url]["request_log"]
    lines = map(json.loads, Path(log).read_text().splitlines())
    # A replay has only the requests that got a token.
    outcomes = [line["outcome"] for line in lines if line.get("output_tokens")]
    live = outcomes.count("met") / (len(outcomes) - outcomes.count("left"))
    command = [sys.executable, "-m", "gateway", "simulate", "--trace", log, "--json"]
    command += ["--as-recorded", "--policy", "taichi", "--backends", str(len(profiles))]
    command += ["--profile", run.path(dump_profile(profiles[0])), "--chunk-size", "2048"]
    output = subprocess.check_output([*command, *run.scenario.fleet.flags])
    simulated = json.loads(output)["results"][0]["attainment"]
    return {"its whole log, % in SLO": 100 * live, "the same, simulated": 100 * simulated}

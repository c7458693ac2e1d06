"""Every live load test. docs/results.md has their results."""

from dataclasses import replace
from functools import partial

from gateway.lab.bench.target import Calling
from gateway.lab.hardware.profile import A100
from gateway.lab.hardware.store import load_profile
from gateway.lab.traffic import OpenLoop
from loadtests.live import measures, seams, streams, traffic
from loadtests.live.fleets import Emulators, Engines, Running
from loadtests.live.flood import Flooded, beside_a_flood
from loadtests.live.fronts import ROUTER_POLICIES
from loadtests.live.mocker import Mockers
from loadtests.live.runner import Scenario
from loadtests.live.soak import soak
from loadtests.rig import TOKENIZER
from loadtests.timed import replay
from loadtests.timed.fleet import Timed

RIVALS = ["simulated", "taichi", *ROUTER_POLICIES]
NO_CONNECTOR = ("--no-connector",)
AS_DEPLOYED = {"redis": True, "tokenizer": TOKENIZER}
LONG_CONTEXT = Emulators(1, 500, replace(A100, max_model_len=200_000), ("--model", "long"))
QWEN_32B = load_profile("rtxpro6000-qwen3-32b-tp2")


def real_run(profile, dilation=1):
    """With the settings that its vLLM 0.19 had."""
    fleet = Timed(1, load_profile(profile), dilation=dilation, connector=False, block_size=16)
    about, measure = f"The real run on {profile}", replay.beside_the_real_run
    return Scenario(about, replay.real_requests, fleet=fleet, fronts=["direct"], measure=measure)


def timed(about, sent, load, **calling):
    """On four timed servers of the 32B, with the gateway's default tokenizer."""
    fleet, settings = Timed(4, QWEN_32B), {"tokenizer": "auto"}
    about = f"{about}, on vLLM's own scheduler"
    return Scenario(
        about,
        sent,
        [load],
        fleet,
        measure=partial(seams.pauses, calling=Calling(**calling)),
        seeds=[7, 8],
        settings=settings,
    )


# Unless a row says otherwise, `taichi` runs on four emulated A100s.
SCENARIOS = {
    "trace": Scenario(
        "The start of --trace",
        partial(traffic.stretch_of_trace, count=800),
        loads=[4],
        fronts=["aggregated", "taichi"],
    ),
    "too-slow": Scenario(
        "Backends that cannot meet the default SLO",
        OpenLoop(traffic.DEFAULT_SLOS, 200),
        loads=[2],
        fleet=Emulators(4, speed=0.15),
        fronts=["aggregated", "taichi"],
    ),
    "mixed": Scenario("The mixed workload", OpenLoop(traffic.MIXED, 700), [7.5], fronts=RIVALS),
    "agents": Scenario("The agents workload", OpenLoop(traffic.AGENTS, 800), [14], fronts=RIVALS),
    "sessions": Scenario(
        "Coding agents' sessions at twice the KV",
        traffic.coding_sessions,
        loads=[traffic.SESSIONS.live],
        fleet=Emulators(4, flags=NO_CONNECTOR),
        fronts=["taichi", "program-scheduling"],
        measure=measures.sessions,
        seeds=[1],
        seconds=210,
        settings={"request_log": True},
    ),
    "real-vllm": Scenario(
        "Long and short prompts on the servers that --backend names",
        OpenLoop(traffic.long_and_short(6, 350), 80),
        loads=[0.55, 0.9],
        fleet=Running(),
        fronts=["taichi", "cache_aware"],
        measure=measures.predictions,
        settings={"tokenizer": "auto"},
    ),
    "one-server": Scenario(
        "Long and short prompts on one --engine",
        OpenLoop(traffic.long_and_short(5, 200), 100),
        loads=[0.3],
        fleet=Engines(1),
        fronts=["direct", "taichi"],
        measure=partial(measures.latency, settling=15),
    ),
    "mocker": Scenario(
        "Dynamo's mocker, with the best set-up of each kind",
        OpenLoop(traffic.MIXED, 500),
        loads=[4, 6, 8],
        fleet=Mockers(),
        fronts=["taichi", "dynamo-least-loaded", "dynamo-2p2d-queue"],
        seeds=[7, 8, 9],
    ),
    "replay-4090": real_run("rtx4090-llama-3.1-8b"),
    "replay-6000": real_run("rtxpro6000-llama-3.1-8b", dilation=2),
    "replay-32b": real_run(QWEN_32B.name),
    "timed-mixed": timed("The mixed workload", OpenLoop(traffic.MIXED, duration=120), 6),
    "timed-trace": timed(
        "A stretch of --trace at its own times", partial(traffic.stretch_of_trace, duration=120), 3
    ),
    "timed-sessions": replace(
        timed("Coding agents' sessions at twice the KV", traffic.coding_sessions, 144),
        fleet=Timed(4, replace(QWEN_32B, kv_tokens=A100.kv_tokens)),
        fronts=["taichi", "program-scheduling"],
        measure=measures.sessions,
        seconds=120,
    ),
    "timed-no-slo": timed(
        "The mixed workload, judged by SLOs that are not sent",
        OpenLoop(traffic.MIXED, duration=90),
        5,
        slo_headers=False,
    ),
    "timed-unstreamed": timed(
        "The mixed workload, unstreamed and with tools",
        OpenLoop(traffic.UNSTREAMED, duration=90),
        5,
        tools=True,
    ),
    "timed-flood": replace(
        timed(
            "The mixed workload beside a flood of batch work",
            Flooded(traffic.MIXED, duration=80, profile=QWEN_32B),
            3,
        ),
        measure=beside_a_flood,
    ),
    "timed-pause": replace(
        timed(
            "Pauses of moves, with a stall limit of 1 s", OpenLoop(traffic.MIXED, duration=50), 3
        ),
        measure=seams.pauses_of_drains,
        settings={"tokenizer": "auto", "classes": {"chat": {"stall": "1s"}}},
    ),
    "chunk-size": Scenario(
        "The chunk size that is learned of a true 1,024, when steps come 30 ms late at p99",
        OpenLoop(traffic.MIXED, duration=50),
        loads=[1],
        fleet=Timed(1, QWEN_32B, chunk_size=1024, jitter=0.03),
        measure=measures.learned_chunk_size,
        seeds=[7],
    ),
    "flowing": Scenario(
        "Long answers and too little KV",
        OpenLoop(traffic.LONG_ANSWERS, 350),
        loads=[2.3],
        fleet=Emulators(4, speed=2, profile=replace(A100, kv_tokens=16_000)),
        fronts=["aggregated", "not-flowing", "taichi"],
        measure=measures.moves,
    ),
    "replicas": Scenario(
        "Two replicas against one gateway",
        OpenLoop(traffic.MIXED, 700),
        loads=[7.5, 8, 8.5, 9, 9.5],
        fronts=["taichi", "two-workers"],
        settings={"redis": True},
    ),
    "pause": Scenario(
        "The pause of a drain that moves KV",
        traffic.of_sizes([2000], 250, times=40),
        fleet=Emulators(2),
        fronts=["aggregated"],
        measure=streams.pause_of_a_drain,
        seconds=1,
    ),
    "200-streams": Scenario(
        "What 200 streams cost one process",
        traffic.of_sizes([100], 600, times=200),
        fleet=Emulators(2, speed=0.8),
        measure=streams.cost_of_streams,
        seconds=10,
        settings=AS_DEPLOYED,
    ),
    "long-prompts": Scenario(
        "Other streams' gaps while prompts of 128,000 tokens are admitted",
        traffic.of_sizes([128_000], 4, times=10),
        fleet=Emulators(1, beside=LONG_CONTEXT),
        measure=streams.gaps_beside_prompts,
        seconds=8,
        settings=AS_DEPLOYED,
    ),
    "soak": Scenario(
        "Two replicas in overload, while backends and Redis are killed and frozen",
        OpenLoop(traffic.MIXED, 150),
        loads=[9.6],
        measure=soak,
        seconds=900,
        settings={"redis": True},
    ),
}
SCENARIOS |= {
    "mocker-simulated": replace(
        SCENARIOS["mocker"],
        about="Our simulator's forecast of the runs on Dynamo's mocker",
        fronts=["simulated-no-connector", "simulated-stock", "simulated-split", "simulated-8192"],
    ),
    "chunk-size-drafts": replace(
        SCENARIOS["chunk-size"],
        about="The chunk size that is learned of a true 512, under speculative decoding",
        fleet=Timed(1, replace(QWEN_32B, draft_tokens=3, draft_acceptance=0.7), chunk_size=512),
    ),
    "pause-recompute": replace(
        SCENARIOS["pause"],
        about="The pause of a drain with no connector",
        fleet=Emulators(2, flags=NO_CONNECTOR),
    ),
    # They are slower than the 200, so that both relay about as many events a second.
    "2000-streams": replace(
        SCENARIOS["200-streams"],
        about="What 2,000 streams cost one process",
        fleet=Emulators(10, speed=0.2),
        traffic=traffic.of_sizes([100], 300, times=2000),
    ),
    # So light a load would pin everything, so one replica always hands off.
    "real-soak": replace(
        SCENARIOS["soak"],
        about="The soak on two of --engine",
        fleet=Engines(2),
        traffic=traffic.of_sizes([20, 30, 50, 80, 120, 300], 24),
        loads=[0.5],
        measure=partial(soak, second_policy="disaggregated"),
        seconds=300,
    ),
}

"""What a scenario can put in front of its fleet. Each returns the URL that clients call."""

import json
import time
from functools import partial

from gateway.lab.simulation.deployments import Deployment
from loadtests.live.mocker import dynamo
from loadtests.rig import TOKENIZER

ROUTER_POLICIES = ["round_robin", "power_of_two", "cache_aware"]


def gateway(run, **own):
    """Its own settings are laid over the scenario's."""
    settings = run.scenario.settings | own
    if tokenizer := settings.get("tokenizer"):
        settings["tokenizer"] = run.flags.tokenizer or tokenizer
    if settings.get("redis") is True:
        settings["redis"] = run.redis()
    if settings.get("request_log"):
        settings["request_log"] = run.path("")
    url = run.gateway(run.scenario.fleet.listed(run), **settings)
    if tokenizer == TOKENIZER:
        run.wait_for_tokenizer(url)
    if "workers" in settings:
        time.sleep(2)  # It is ready as soon as one of them is.
    return url


def router(policy, run, *flags):
    return run.router(run.flags.router, run.backends, policy, *flags)


def program_scheduling(run):
    # Runs differ much, but its best was with its defaults. A global queue, a shorter window, the
    # KV's size, and all three with the engine's own costs did no better.
    config = json.dumps({"program_scheduling_enable_key": "auto"} | run.flags.router_config)
    flags = "--enable-program-scheduling", "--program-scheduling-config-json", config
    return router("cache_aware", run, *flags)


FRONTS = {
    "direct": lambda run: run.backends[0],
    "taichi": gateway,
    "aggregated": partial(gateway, policy="aggregated"),
    "not-flowing": partial(gateway, flow_decodes=False),
    "two-workers": partial(gateway, workers=2),
    **{policy: partial(router, policy) for policy in ROUTER_POLICIES},
    "program-scheduling": program_scheduling,
    "dynamo-least-loaded": partial(dynamo, mode="least-loaded"),
    "dynamo-kv": dynamo,
    "dynamo-queue": partial(dynamo, queue=True),
    "dynamo-2p2d": partial(dynamo, prefill=2),
    "dynamo-2p2d-queue": partial(dynamo, prefill=2, queue=True),
    "dynamo-3p1d": partial(dynamo, prefill=3),
    # A deployment starts nothing: it runs in the simulator, on the fleet's profiles.
    "simulated": Deployment("taichi"),
    "simulated-8192": Deployment("taichi", 8192),
    "simulated-no-connector": Deployment("taichi", 8192, connector=False),
    "simulated-stock": Deployment("stock", 8192),
    "simulated-split": Deployment("split-shortest-first", 8192, 2, 8192),
}

"""What a scenario can put in front of its fleet. Each returns the URL that clients call."""

import json
import time
from functools import partial

from gateway.errors import UsageError
from gateway.lab.simulation.deployments import Deployment
from loadtests.live import rivals
from loadtests.live.mocker import dynamo
from loadtests.live.twins import TWINS
from loadtests.rig import TOKENIZER, admin

ROUTER_POLICIES = ["round_robin", "power_of_two", "cache_aware"]


def gateway(run, backends=None, **own):
    """Its own settings are laid over the scenario's."""
    settings = run.scenario.settings | own
    if tokenizer := settings.get("tokenizer"):
        settings["tokenizer"] = run.flags.tokenizer or tokenizer
    if settings.get("redis") is True:
        settings["redis"] = run.redis()
    if settings.get("request_log"):
        settings["request_log"] = run.path("")
    url = run.gateway(backends or run.scenario.fleet.listed(run), **settings)
    if run.scenario.fleet.kind == "timed":
        _wait_for_probes(url)
    if tokenizer == TOKENIZER:
        run.wait_for_tokenizer(url)
    if "workers" in settings:
        time.sleep(2)  # It is ready as soon as one of them is.
    return url


def _wait_for_probes(url):
    """Until then it cuts no answer, and its first requests would all be pinned."""
    for _ in range(600):
        if all(backend["cuts_probed"] for backend in admin(url, "status")["backends"]):
            return
        time.sleep(0.1)
    raise UsageError("the gateway could not probe its backends")


def split_with_a_queue(prefillers, run):
    backends = [{"url": url, "role": role} for role, url in _roles(run, prefillers)]
    return gateway(run, backends, module=rivals.__name__, policy=rivals.SPLIT)


def router_split(prefillers, run):
    flags = [part for role, url in _roles(run, prefillers) for part in (f"--{role}", url)]
    return run.router(run.flags.router, [], "cache_aware", "--vllm-pd-disaggregation", *flags)


def _roles(run, prefillers):
    return [("prefill" if n < prefillers else "decode", url) for n, url in enumerate(run.backends)]


def router(policy, run, *flags):
    return run.router(run.flags.router, run.backends, policy, *flags)


def program_scheduling(run):
    # It protects no context until its window of statistics is full. With the default window, that
    # takes longer than a run.
    tuned = {"program_scheduling_enable_key": "auto", "stats_window_size": 16}
    tuned["token_capacity_per_dp_rank"] = run.scenario.fleet.profiles()[0].kv_tokens
    config = json.dumps(tuned | run.flags.router_config)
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
    **{f"router-{n}p{4 - n}d": partial(router_split, n) for n in (2, 3)},
    **{f"queue-{n}p{4 - n}d": partial(split_with_a_queue, n) for n in (2, 3)},
    "dynamo-least-loaded": partial(dynamo, mode="least-loaded"),
    "dynamo-kv": dynamo,
    "dynamo-queue": partial(dynamo, queue=True),
    "dynamo-2p2d": partial(dynamo, prefill=2),
    "dynamo-2p2d-queue": partial(dynamo, prefill=2, queue=True),
    "dynamo-3p1d": partial(dynamo, prefill=3),
    # A deployment starts nothing: it runs in the simulator, on the fleet's profiles.
    **{f"{name}-simulated": twin for name, twin in TWINS.items()},
    "simulated": Deployment("taichi"),
    "simulated-8192": Deployment("taichi", 8192),
    "simulated-no-connector": Deployment("taichi", 8192, connector=False),
    "simulated-stock": Deployment("stock", 8192),
    "simulated-split": Deployment("split-shortest-first", 8192, 2, 8192),
}

"""Fleets of NVIDIA's Dynamo mocker, an engine that shares no code or timing model with ours.

It needs a Python of its own. ai-dynamo's other dependencies are for parts that are not used here:

    pip install --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
    pip install 'pydantic<=2.13.5' uvloop aiohttp msgspec prometheus-client pyzmq pyyaml packaging
"""

import os

import psutil

from gateway.errors import UsageError
from gateway.lab.hardware.profile import Profile
from gateway.lab.processes import free_port
from loadtests.live.fleets import Fleet

MODEL = "mock"
# At its own speed, four of them send more tokens than a small machine can relay. At this one a lone
# stream gets a token every 29 ms, and a prefill runs at about 9,000 tokens a second.
SPEED = 0.2
MOCKERS = 4
# The times are what `bench --fit-profile` found on one idle mocker. The sizes are its default KV
# cache, and SmolLM2-135M's bytes for a token.
FITTED = Profile(
    MODEL,
    overhead_ms=5.733,
    weights_ms=22.98,
    token_ms=0.06376,
    sequence_ms=0.003445,
    prefill_attention_ms=1.819e-05,
    decode_attention_ms=0.0002545,
    kv_tokens=16_384 * 64,
    kv_bytes_per_token=23_040,
)
_LOCAL = {
    "DYN_DISCOVERY_BACKEND": "file",
    "DYN_REQUEST_PLANE": "tcp",
    "DYN_EVENT_PLANE": "zmq",
    "DYN_TCP_RPC_HOST": "127.0.0.1",
    "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
    "DYN_EVENT_PLANE_HOST": "127.0.0.1",
    "DYN_SYSTEM_PORT": "-1",
    "DYN_LOG": "error",
    # vllm-router adds fields of its own to each request.
    "DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS": "1",
    "OTEL_EXPORT_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Mockers(Fleet):
    kind = "emulated by Dynamo's mocker"

    def start(self, run):
        return _frontends(run, MOCKERS, {"agg": 1})

    def listed(self, run):
        """A frontend with one worker hides no fleet, so it is declared as a plain engine."""
        plain = {"engine": "openai", "chunk_size": _chunk_size(run)}
        return [{"url": url} | plain for url in run.backends]

    def profiles(self):
        return [FITTED] * MOCKERS


def dynamo(run, mode="kv", prefill=0, queue=False):
    """Its own router, as a front end. It starts its own mockers, of which some only prefill."""
    split, flags = {"prefill": prefill, "decode": MOCKERS - prefill}, ["--router-mode", mode]
    if queue:  # Prompts wait in the router until a worker has none, and the shortest goes first.
        flags += ["--router-queue-threshold", "0", "--router-queue-policy", "wspt"]
    return _frontends(run, 1, split if prefill else {"agg": MOCKERS}, flags)[0]


def has_only_loopback():
    """Dynamo's event sockets listen on every interface, and no setting changes that."""
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def _frontends(run, count, workers, flags=()):
    """That many Dynamo frontends, each with mockers of its own."""
    python, model, urls = run.needs("dynamo"), os.path.abspath(run.needs("tokenizer")), []
    if not has_only_loopback():
        raise UsageError(
            "Dynamo would listen on every interface. Give it a network of its own: "
            "unshare -rn sh -c 'ip link set lo up && python -m loadtests.live ...'"
        )
    mocker = [python, "-m", "dynamo.mocker", "--speedup-ratio", str(SPEED)]
    mocker += ["--model-path", model, "--model-name", MODEL, "--max-model-len", "32768"]
    mocker += ["--max-num-batched-tokens", str(_chunk_size(run))]
    frontend = [python, "-m", "dynamo.frontend", *flags, "--http-host", "127.0.0.1"]
    frontend += ["--router-min-initial-workers", str(min(workers.values()))]
    for _ in range(count):
        home, port = run.path(), free_port()
        environment = _LOCAL | {"DYN_FILE_KV": f"{home}/discovery", "HOME": home}
        for role, number in workers.items():
            own = ["--disaggregation-mode", role, "--num-workers", str(number)]
            run.start_other(mocker + own, free_port(), environment)
        urls.append(run.start_other([*frontend, "--http-port", str(port)], port, environment))
    run.wait_until_up(*urls, path=f"/v1/models/{MODEL}", within=120)
    return urls


def _chunk_size(run):
    return run.flags.chunk_size or 8192

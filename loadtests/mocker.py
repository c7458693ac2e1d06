"""Fleets of NVIDIA's Dynamo mocker, an engine that shares no code or timing model with ours.

It needs a Python of its own. ai-dynamo's other dependencies are for parts that are not used here:

    pip install --no-deps ai-dynamo==1.6.1 ai-dynamo-runtime==1.6.1
    pip install 'pydantic<=2.13.5' uvloop aiohttp msgspec prometheus-client pyzmq pyyaml packaging
"""

import json
import os
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import psutil

from gateway.lab.hardware.profile import Profile
from gateway.lab.processes import free_port
from loadtests.rig import Rig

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
_KV = ("--router-mode", "kv")
# Prompts wait in the router until a worker has none, and the shortest goes first.
_QUEUE = (*_KV, "--router-queue-threshold", "0", "--router-queue-policy", "wspt")
# Dynamo's own set-ups: how many of the mockers only prefill, and the frontend's flags.
DYNAMO = {
    "dynamo-least-loaded": (0, ("--router-mode", "least-loaded")),
    "dynamo-kv": (0, _KV),
    "dynamo-queue": (0, _QUEUE),
    "dynamo-2p2d": (2, _KV),
    "dynamo-2p2d-queue": (2, _QUEUE),
    "dynamo-3p1d": (3, _KV),
}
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


def has_only_loopback():
    """Dynamo's event sockets listen on every interface, and no setting changes that."""
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


class MockerRig(Rig):
    def __init__(self, python, tokenizer, chunk_size):
        super().__init__()
        self._python, self._tokenizer, self._chunk_size = python, tokenizer, chunk_size
        self._folder = TemporaryDirectory()

    def __exit__(self, *raised):
        super().__exit__(*raised)
        self._folder.cleanup()

    def proxy(self, name, router):
        """`name` is `taichi`, one of `DYNAMO`, or a policy of vllm-router's."""
        if name in DYNAMO:
            prefill, flags = DYNAMO[name]
            workers = {"prefill": prefill, "decode": MOCKERS - prefill}
            return self._frontends(1, workers if prefill else {"agg": MOCKERS}, flags)[0]
        backends = self._frontends(MOCKERS, {"agg": 1})
        return self._gateway(backends) if name == "taichi" else self.router(router, backends, name)

    def _frontends(self, count, workers, flags=()):
        """That many Dynamo frontends, each with mockers of its own."""
        urls = [self._frontend(workers, flags) for _ in range(count)]
        self.wait_until_up(*urls, path=f"/v1/models/{MODEL}", within=120)
        return urls

    def _frontend(self, workers, flags):
        home = mkdtemp(dir=self._folder.name)
        environment = _LOCAL | {"DYN_FILE_KV": f"{home}/discovery", "HOME": home}
        mocker = [self._python, "-m", "dynamo.mocker", "--speedup-ratio", str(SPEED)]
        mocker += ["--model-path", os.path.abspath(self._tokenizer), "--model-name", MODEL]
        mocker += ["--max-model-len", "32768", "--max-num-batched-tokens", str(self._chunk_size)]
        for role, count in workers.items():
            own = ["--disaggregation-mode", role, "--num-workers", str(count)]
            self.start_other(mocker + own, free_port(), environment)
        port = free_port()
        frontend = [self._python, "-m", "dynamo.frontend", *flags]
        frontend += ["--router-min-initial-workers", str(min(workers.values()))]
        frontend += ["--http-host", "127.0.0.1", "--http-port", str(port)]
        return self.start_other(frontend, port, environment)

    def _gateway(self, backends):
        """A frontend with one worker hides no fleet, so it is declared as a plain engine."""
        config = Path(self._folder.name, "gateway.yaml")
        listed = [
            {"url": url, "engine": "openai", "chunk_size": self._chunk_size} for url in backends
        ]
        config.write_text(json.dumps({"version": 1, "backends": listed}))
        return self.gateway([], "--config", str(config))

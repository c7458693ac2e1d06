"""Opt-in tests against real vLLM servers. See docs/architecture.md.

TAICHI_TEST_BACKENDS lists two or more idle servers of one model, with the connector,
`--enable-auto-tool-choice` and `--tool-call-parser hermes`. Use `--dtype float32` on a small model:
in 16 bits a greedy answer can differ by rounding alone. TAICHI_BACKEND_KEY is their key, if any.

Some tests need more:

- /v1/messages: the `clients` extra, and a template that renders tools, as chat_template.jinja does.
- Failovers: TAICHI_TEST_KILL, a command line that kills the backend whose URL it is given, and has
  it started again. One needs a cap of under 120 tokens (`--override-generation-config`), and one a
  reasoning parser. `--reasoning-parser olmo3` needs no special tokens, but changes every answer, so
  run that test by itself.
- Drafts: `--speculative-config`, and TAICHI_TEST_KILL. With no triton-cpu, Triton's interpreter
  will do: install triton, and set TRITON_INTERPRET=1 and an empty CUDA_VISIBLE_DEVICES.
- The table of calls: TAICHI_TEST_ABILITY=reasoning runs its rows for a reasoning parser, and
  TAICHI_TEST_ABILITY=images those for a model that sees.
- Responses: VLLM_SERVER_DEV_MODE=1 and VLLM_ENABLE_RESPONSES_API_STORE=1 on the servers.
- Weights: TAICHI_TEST_OTHER_WEIGHTS, the URL of a server with other weights under the same name.
  other_weights.py makes such weights.
- A rollout: TAICHI_TEST_NEW_MODEL, the same under another name. It and the first backend must store
  responses.
- Traces: TAICHI_TEST_JAEGER, the URLs of a Jaeger's OTLP/HTTP port and of its page. The servers
  send their spans there, with the flag and the OTEL_ variables of docker-compose.gpu.yml.
"""

import os
import shlex
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from gateway.backends.metrics_text import samples
from gateway.lab.processes import Processes
from tests.support.collector import wait_for

URLS = os.environ.get("TAICHI_TEST_BACKENDS", "").replace(",", " ").split()
KEY = os.environ.get("TAICHI_BACKEND_KEY")
ADMIN = {"authorization": "Bearer admin"}

collect_ignore_glob = [] if URLS else ["test_*.py"]


def is_healthy(http, url):
    try:
        return http.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


class RealFleet:
    urls, key, admin = URLS, KEY or "none", ADMIN

    def __init__(self):
        self.http = httpx.Client(headers={"authorization": f"Bearer {self.key}"}, timeout=600)
        self.model = self.http.get(f"{URLS[0]}/v1/models").json()["data"][0]["id"]

    def metric(self, url, name, **labels):
        found = samples(self.http.get(f"{url}/metrics").text, name)
        return sum(value for have, value in found if labels.items() <= have.items())

    def imported_tokens(self, url):
        name = "vllm:prompt_tokens_by_source_total"
        return self.metric(url, name, source="external_kv_transfer")

    def assert_no_block_is_pinned(self):
        """Well inside the 30 s after which a lost lease would expire by itself."""
        deadline = time.monotonic() + 10
        while any(self.metric(url, "vllm:kv_cache_usage_perc") for url in URLS):
            assert time.monotonic() < deadline, "KV blocks are still held"
            time.sleep(0.2)

    def status(self, gateway):
        return self.http.get(f"{gateway}/admin/status", headers=ADMIN).json()

    def backends(self, gateway):
        return self.status(gateway)["backends"]

    def serving(self, gateway):
        """The backend of the gateway's only request."""
        status = self.status(gateway)
        return next(b for b in status["backends"] if b["name"] == status["requests"][0]["backend"])

    def drain(self, gateway):
        """Empties the serving backend, puts it back to use, and returns it."""
        backend = self.serving(gateway)
        route = f"{gateway}/admin/backends/{backend['name']}"
        assert self.http.post(f"{route}/drain?wait=60s", headers=ADMIN).json()["empty"]
        self.http.post(f"{route}/undrain", headers=ADMIN)
        return backend

    def wait_until_healthy(self):
        for each in URLS:
            wait_for(lambda url=each: is_healthy(self.http, url), 600)

    def start_gateway(self, processes, policy, *more_flags):
        flags = ["--prefill", URLS[0], *(part for url in URLS[1:] for part in ("--decode", url))]
        flags += more_flags
        url = processes.start("serve", *flags, "--policy", policy, "--admin-key", "admin")
        processes.wait_until_up(url, path="/ready")
        self.wait_until_probed(url)
        return url

    def wait_until_probed(self, gateway):
        wait_for(lambda: all(b["up"] and b["cuts_probed"] for b in self.backends(gateway)), 300)

    @contextmanager
    def moves(self, gateway, count, **labels):
        """A gateway may be shared with an earlier test, which may have killed a backend."""
        self.wait_until_probed(gateway)
        before = self.metric(gateway, "taichi_moves_total", **labels)
        yield
        assert self.metric(gateway, "taichi_moves_total", **labels) == before + count


@pytest.fixture(scope="session")
def fleet():
    assert len(URLS) >= 2, "TAICHI_TEST_BACKENDS needs two URLs or more"
    return RealFleet()


@pytest.fixture
def kill(fleet):
    """Kills a gateway's serving backend. The command gets its URL, and has it started again."""
    if not (command := os.environ.get("TAICHI_TEST_KILL")):
        pytest.skip("TAICHI_TEST_KILL is not set")
    words = shlex.split(command)
    yield lambda gateway: subprocess.run([*words, fleet.serving(gateway)["url"]], check=True)
    fleet.wait_until_healthy()


@pytest.fixture(scope="module")
def processes():
    with Processes() as started:
        yield started

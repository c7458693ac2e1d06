"""The processes of a live load test, all on loopback, and what can be read from them."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx
import psutil

from gateway.backends.metrics_text import samples
from gateway.lab.processes import Processes, free_port

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For httpx. Loading certificates would take a tenth of a second.
PLAIN_HTTP = {"trust_env": False, "verify": False, "timeout": 120}


class Rig(Processes):
    def __init__(self):
        super().__init__(output=subprocess.DEVNULL)
        self._folder, self._started_with = TemporaryDirectory(), {}
        # The settings of each, by its URL.
        self.gateways = {}
        # Where each timed vLLM server keeps its KV and its logs, by its URL.
        self.folders = {}

    def __exit__(self, *raised):
        super().__exit__(*raised)
        self._folder.cleanup()

    def path(self, text=None):
        """A new one, which lasts as long as the rig. With `text` it is a file."""
        path = Path(self._folder.name, uuid4().hex)
        path.mkdir() if text is None else path.write_text(text)
        return str(path)

    def start_other(self, command, port, environment=None):
        url = super().start_other(command, port, environment)
        self._started_with[url] = command, port, environment
        return url

    def restart(self, url):
        self.kill(url)
        self.start_other(*self._started_with[url])

    def family(self, url):
        """The process and its children, such as vLLM has."""
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.children[url].pid)
            return [process, *process.children(recursive=True)]
        return []

    def signal(self, url, number):
        for process in self.family(url):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self, url):
        self.signal(url, SIGKILL)
        super().kill(url)

    def emulators(self, count, *flags):
        urls = [self.start("emulate", *flags) for _ in range(count)]
        self.wait_until_up(*urls)
        return urls

    def gateway(self, backends, checkout=None, module="gateway", **settings):
        """`settings` are keys of its config. `checkout` has the code to run in place of ours."""
        usual = {"version": 1, "backends": backends, "tokenizer": "none", "admin_key": "admin"}
        environment = checkout and {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
        config = self.path(json.dumps(usual | settings))
        port = free_port()
        command = [sys.executable, "-m", module, "serve", "--config", config, "--port", str(port)]
        url = self.start_other(command, port, environment)
        self.wait_until_up(url, path="/ready")
        self.gateways[url] = settings
        return url

    def wait_for_tokenizer(self, url):
        """It loads in the background, and a gateway that lacks it does less work."""
        body = {"model": "emulated", "prompt": "Hi", "max_tokens": 1}
        for _ in range(300):
            httpx.post(f"{url}/v1/completions", json=body, **PLAIN_HTTP).raise_for_status()
            if metric(url, "taichi_prompt_counts_total", method="tokenizer"):
                return
            time.sleep(0.2)
        raise RuntimeError("the gateway did not load its tokenizer")

    def router(self, command, backends, policy="round_robin", *more):
        port = free_port()
        flags = ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        flags += ["--policy", policy, "--worker-startup-check-interval", "1"]
        flags += [*more, "--worker-urls", *backends] if backends else more
        url = self.start_other([command, *flags], port)
        self.wait_until_up(url)
        return url

    def redis(self):
        port = free_port()
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        self.start_other(["redis-server", *flags], port)
        return f"redis://127.0.0.1:{port}"

    def memory(self, url):
        return self.family(url)[0].memory_info().rss

    def cpu_seconds(self, url):
        # Linux's clock for a process, as clock_getcpuclockid gives it. /proc counts in 10 ms.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self.family(url))


def admin(url, route, method="GET", **more):
    key = {"authorization": "Bearer admin"}
    reply = httpx.request(method, f"{url}/admin/{route}", headers=key, **PLAIN_HTTP, **more)
    return reply.raise_for_status().json()


def metric(url, name, **labels):
    """The sum of its series. A name that has gone must not read as 0."""
    text = httpx.get(f"{url}/metrics", **PLAIN_HTTP).text
    if re.sub("_(bucket|count|sum)$", "", name) not in text:
        raise LookupError(f"{url} has no metric {name}")
    return sum(value for have, value in samples(text, name) if labels.items() <= have.items())

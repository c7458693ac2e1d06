"""What the live benchmarks share: emulated fleets, the two proxies, and their metrics."""

import argparse
import subprocess
import time
from contextlib import suppress

import httpx
import psutil
import uvloop

from gateway.backends.metrics_text import samples
from gateway.lab.bench.runs import Bench
from gateway.lab.processes import Processes, free_port
from gateway.lab.progress import ProgressLine
from gateway.lab.traffic import OpenLoop

ADMIN = {"authorization": "Bearer admin"}


def parser_with_router(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--router", default="vllm-router", help="the vllm-router command")
    return parser


class Rig(Processes):
    def __init__(self):
        super().__init__(output=subprocess.DEVNULL)

    def kill(self, url):
        """With its children, as vLLM has."""
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.children[url].pid).children(recursive=True):
                child.kill()
        super().kill(url)

    def emulators(self, count, *flags):
        urls = [self.start("emulate", *flags) for _ in range(count)]
        self.wait_until_up(*urls)
        return urls

    def gateway(self, backends, *flags, tokenizer="none", checkout=None):
        listed = [part for url in backends for part in ("--backend", url)]
        flags = *listed, "--tokenizer", tokenizer, "--admin-key", "admin", *flags
        environment = checkout and {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"}
        url = self.start("serve", *flags, environment=environment)
        self.wait_until_up(url, path="/ready")
        return url

    def wait_for_tokenizer(self, url):
        """It loads in the background, and a gateway that lacks it does less work."""
        body = {"model": "emulated", "prompt": "Hi", "max_tokens": 1}
        for _ in range(120):
            httpx.post(f"{url}/v1/completions", json=body, trust_env=False).raise_for_status()
            if metric(url, "taichi_prompt_counts_total", method="tokenizer"):
                return
            time.sleep(0.5)
        raise RuntimeError("the gateway did not load its tokenizer")

    def router(self, command, backends, policy="round_robin", *more):
        port = free_port()
        flags = ["--host", "127.0.0.1", "--port", str(port), "--log-level", "error"]
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        flags += ["--policy", policy, "--worker-startup-check-interval", "1"]
        url = self.start_other([command, *flags, *more, "--worker-urls", *backends], port)
        self.wait_until_up(url)
        return url

    def redis(self, port=None):
        port = port or free_port()
        self.start_other(
            ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""], port
        )
        return f"redis://127.0.0.1:{port}"

    def memory(self, url):
        return psutil.Process(self.children[url].pid).memory_info().rss

    def cpu_seconds(self, url):
        process = psutil.Process(self.children[url].pid)
        # Linux's clock for a process, as clock_getcpuclockid gives it. /proc counts in 10 ms.
        clocks = [~each.pid << 3 | 2 for each in (process, *process.children(recursive=True))]
        return sum(map(time.clock_gettime, clocks))


def metric(url, name, **labels):
    found = samples(httpx.get(f"{url}/metrics", trust_env=False).text, name)
    return sum(value for have, value in found if labels.items() <= have.items())


def bench(name, url, workload, rate, count, **options):
    run = Bench(OpenLoop(workload, count), rate, **options)
    uvloop.run(run.run([url], ProgressLine()))
    return run.results[0] | {"name": name}

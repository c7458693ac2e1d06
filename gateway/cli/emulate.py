"""Run one stand-in for a vLLM server. No model runs, and its answers are nonsense.

examples:
  taichi-gateway emulate --port 8001
  taichi-gateway emulate --port 8002 --chunk-size 256 --profile rtx4090-llama-3.1-8b
"""

import argparse
import os
import threading
import time

from gateway.cli import values
from gateway.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--chunk-size", type=values.count, default=2048, help="tokens in a step; default 2048")
    add("--profile", default="a100-qwen2.5-14b", help="a built-in profile's name, or a file")
    add("--speed", type=values.positive, default=1.0, help="run this many times faster")
    add("--kv-tokens", type=values.count, help="the KV cache's size, instead of the profile's")
    add("--offload-tokens", type=values.count, metavar="N", help="a CPU offload tier of this size")
    add("--offload-gbps", type=values.positive, default=200, metavar="N", help="its speed, in Gb/s")
    add("--model", default="emulated", help="the model's name")
    add(
        "--connector",
        default="nixl",
        help="nixl (default), nixl-push, nixl-producer, mooncake-producer or -consumer",
    )
    add("--ranks", type=values.count, default=1, help="data-parallel engines; default 1")
    add("--adapter", metavar="NAME", action="append", default=[], help="a LoRA adapter to serve")
    add("--no-connector", action="store_true", help="as vLLM without --kv-transfer-config")
    add("--vllm-version", default="0.35.0", help="the version to act as")
    add("--lease", type=values.duration, default=30.0, metavar="TIME", help="default 30s")
    add("--reasoning", action="store_true", help="think before each chat answer")
    add("--parser-habit", metavar="NAME", help="go wrong at a seam as some vLLM parser does")
    add("--max-new-tokens", type=values.count, metavar="N", help="cap every answer's tokens")
    add("--store-responses", action="store_true", help="keep responses, which vLLM does if told to")
    add("--api-key", metavar="KEY", help="require this bearer key")
    add("--exit-with-parent", action="store_true", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    import asyncio
    from dataclasses import replace

    from gateway.http.server import listen
    from gateway.lab.emulator.connectors import CONNECTORS
    from gateway.lab.emulator.core import Options
    from gateway.lab.emulator.server import emulate
    from gateway.lab.emulator.setup import Habit, Setup
    from gateway.lab.hardware.store import load_profile
    from gateway.lab.kv_cache import Offload

    profile = load_profile(arguments.profile).slowed(1 / arguments.speed)
    if (arguments.kv_tokens or 64) < 64:
        raise UsageError("argument --kv-tokens: must be at least 64")
    if arguments.connector not in CONNECTORS:
        raise UsageError(f"argument --connector: must be one of {', '.join(CONNECTORS)}")
    if arguments.ranks > 64:
        raise UsageError("argument --ranks: must be at most 64")
    if arguments.parser_habit not in (None, *Habit):
        raise UsageError(f"argument --parser-habit: must be one of {', '.join(Habit)}")
    habit = arguments.parser_habit and Habit(arguments.parser_habit)
    options = Options(
        profile=replace(profile, kv_tokens=arguments.kv_tokens or profile.kv_tokens),
        chunk_size=arguments.chunk_size,
        model=arguments.model,
        version=arguments.vllm_version,
        connector=None if arguments.no_connector else arguments.connector,
        ranks=arguments.ranks,
        adapters=tuple(arguments.adapter),
        lease_seconds=arguments.lease,
        offload=arguments.offload_tokens
        and Offload(arguments.offload_tokens, arguments.offload_gbps / 8),
        setup=Setup(
            arguments.reasoning,
            habit,
            arguments.max_new_tokens,
            caps=True,
            stores_responses=arguments.store_responses,
        ),
        api_key=arguments.api_key,
    )
    listener = listen(arguments.host, arguments.port)
    if arguments.exit_with_parent:
        threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    else:
        port = listener.getsockname()[1]
        print(f"Emulating vLLM on {arguments.host}:{port}. No model is running.", flush=True)
    asyncio.run(emulate(options, listener))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)

"""Runs the demo, takes the user's commands, and prints the score."""

import asyncio
import json
import logging
import os
import re
import secrets
import signal
import socket
import threading
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from time import monotonic

from gateway.http.server import HttpServer, listen, run
from gateway.lab.demo.side import ROLES, Side
from gateway.lab.outcomes import attainment
from gateway.lab.processes import Processes

_COMMAND = re.compile(rf"(kill|drain|back)\s*(?:emulated-)?([1-{len(ROLES)}])")
_HELP = f"Type kill 1, drain 1 or back 1 (up to {len(ROLES)}), and Enter. Ctrl-C stops the demo."
_SCORE_EVERY = 5.0


@dataclass
class Demo:
    compare: bool
    # Requests a second of the demo's own, and for how long.
    rate: float
    seconds: float | None


def run_demo(listener: socket.socket, demo: Demo) -> None:
    logging.getLogger("gateway").setLevel(logging.ERROR)
    admin_key = secrets.token_hex(8)
    with Processes() as processes, TemporaryDirectory(prefix="taichi-demo-") as folder:
        sides = [Side("taichi", "taichi", listener, processes, admin_key, folder)]
        if demo.compare:
            sides.append(
                Side(
                    "plain routing",
                    "aggregated",
                    listen("127.0.0.1", 0),
                    processes,
                    admin_key,
                    folder,
                )
            )
        processes.wait_until_up(*processes.children)
        run(_show(sides, demo, admin_key))


async def _show(sides: list[Side], demo: Demo, admin_key: str) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        for side in sides:
            gateway = side.gateway
            await stack.enter_async_context(gateway.running())
            await asyncio.gather(*(server.check() for server in gateway.cluster.servers.values()))
            server = HttpServer(gateway.asgi, gateway.settings.timeouts.client_idle)
            await stack.enter_async_context(server.serving(side.listener))
            stack.push_async_callback(gateway.finish_streams)
        print(_instructions(sides, demo, admin_key), flush=True)
        threading.Thread(target=_read_commands, args=(loop, sides), daemon=True).start()
        load = asyncio.create_task(_bear(sides, demo)) if demo.rate else None
        if load:
            load.add_done_callback(lambda _: stop.set())
        await stop.wait()
        if load:
            load.cancel()
            with suppress(asyncio.CancelledError):
                await load


async def _bear(sides: list[Side], demo: Demo) -> None:
    began = monotonic()
    loads = asyncio.gather(*(side.bear(demo.rate, demo.seconds) for side in sides))
    try:
        while not loads.done():
            await asyncio.wait([loads], timeout=_SCORE_EVERY)
            scores = " | ".join(map(_score, sides))
            print(f"Emulated, {monotonic() - began:3.0f} s | {scores}", flush=True)
    finally:
        loads.cancel()
        await loads


def _score(side: Side) -> str:
    outcomes = side.outcomes
    lost = sum(bool(outcome.error) for outcome in outcomes)
    share = f"{attainment(outcomes):4.0%}" if outcomes else "   -"
    return f"{side.label}: {share} of {len(outcomes):4} in SLO, {side.moved} moved, {lost} lost"


def _read_commands(loop: asyncio.AbstractEventLoop, sides: list[Side]) -> None:
    # In a shell's background, reading the terminal must fail rather than stop the demo.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with suppress(OSError, RuntimeError):
        while typed := os.read(0, 4096):
            for line in typed.decode(errors="replace").lower().splitlines():
                loop.call_soon_threadsafe(_obey, line.strip(), sides)


def _obey(line: str, sides: list[Side]) -> None:
    if not (command := _COMMAND.fullmatch(line)):
        return print(_HELP, flush=True)
    for side in sides:
        {"kill": side.kill, "drain": side.drain, "back": side.back}[command[1]](int(command[2]) - 1)
    done = {"kill": "has been killed", "drain": "is being drained", "back": "is coming back"}
    print(f"emulated-{command[2]} {done[command[1]]}.", flush=True)


def _instructions(sides: list[Side], demo: Demo, admin_key: str) -> str:
    url = sides[0].url
    body = {"model": "emulated", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    pages = "\n".join(f"  {side.url}/dashboard#key={admin_key}  ({side.label})" for side in sides)
    load = f"Sending {demo.rate:g} requests a second of chat, code and long summaries."
    if demo.compare:
        load += "\nPlain routing gets the same, on four of its own, and picks the least loaded."
    return f"""
The gateway is at {url}/v1, in front of four emulated backends.
No model is running: the GPUs are emulated, and the answers are nonsense.
OpenAI's Batch API is on. Its files are removed when the demo stops.

  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{json.dumps(body)}'

{pages}

{load if demo.rate else "Start it with --compare to see taichi beside plain routing, under load."}
{_HELP}
"""

"""Four emulated backends and a gateway in front of them."""

import asyncio
import json
import secrets
import socket

from gateway.api.server import HttpServer, run
from gateway.app.gateway import Gateway
from gateway.config import Settings, validate
from gateway.lab.processes import Processes
from gateway.telemetry.spans import provider_from_environment

_ROLES = ("prefill", "prefill", "decode", "decode")


def run_demo(listener: socket.socket) -> None:
    with Processes() as processes:
        urls = [processes.start("emulate", "--exit-with-parent") for _ in _ROLES]
        admin_key = secrets.token_hex(8)
        backends = [
            {"url": url, "role": role, "name": f"emulated-{number}"}
            for number, (url, role) in enumerate(zip(urls, _ROLES, strict=True), 1)
        ]
        values = {"backends": backends, "tokenizer": "none", "admin_key": admin_key}
        settings = validate(Settings, values | {"timeouts": {"shutdown": "2s"}})
        processes.wait_until_up(*urls)
        run(_serve(settings, listener, admin_key))


async def _serve(settings: Settings, listener: socket.socket, admin_key: str) -> None:
    gateway = Gateway(settings, provider_from_environment())
    async with gateway.running():
        await asyncio.gather(*(server.check() for server in gateway.fleet.servers.values()))
        print(_instructions(f"http://127.0.0.1:{listener.getsockname()[1]}", admin_key), flush=True)
        server = HttpServer(gateway.asgi, settings.timeouts.client_idle)
        await server.serve_until_signal(listener, gateway.finish_streams)


def _instructions(url: str, admin_key: str) -> str:
    body = {"model": "emulated", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    return f"""
The gateway is at {url}/v1, in front of four emulated backends.
No model is running: the GPUs are emulated, and the answers are nonsense.

  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{json.dumps(body)}'

  curl {url}/admin/status -H 'Authorization: Bearer {admin_key}'

Ctrl-C stops it."""

"""Backends and a gateway, served from the test's own event loop."""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack
from dataclasses import replace
from types import SimpleNamespace

import httpx

from gateway.app.gateway import Gateway
from gateway.backends.metrics_text import samples
from gateway.config import Settings, validate
from gateway.http.server import HttpServer, listen
from gateway.http.wire import WIRE
from gateway.lab.emulator.core import Options
from gateway.lab.emulator.server import Emulator
from gateway.lab.hardware.profile import A100
from gateway.lab.processes import free_port
from gateway.live.gauges import note_own_load, read_gauges
from tests.support import answers

# A quarter of vLLM's own, so that short prompts have several blocks.
BLOCK_SIZE = 16
QUICK = A100.slowed(0.1)
# With a slow engine, many streams overlap though each has few tokens. These SLOs let them all in.
SLOW = A100.slowed(8)
PATIENT = {"chat": {"ttft": "60s", "tpot": "5s"}}
ADMIN = {"authorization": "Bearer admin"}
# For httpx clients of plain HTTP. Loading certificates would cost more than most tests do.
PLAIN_HTTP = {"trust_env": False, "verify": False}


def chat(text="Hello", **fields):
    return {"model": "emulated", "messages": [{"role": "user", "content": text}]} | fields


def streamed(body):
    return body | {"stream": True, "stream_options": {"include_usage": True}}


def path_of(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


async def eventually(condition, seconds=20):
    """It counts its own pauses, so a stall of the machine uses none of its time."""
    for _ in range(int(seconds / 0.005)):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise TimeoutError


class _InOrder(dict):
    """For a set of objects, whose order would be that of their addresses."""

    def add(self, item):
        self[item] = None

    def discard(self, item):
        self.pop(item, None)


class Served:
    def __init__(self, port=0):
        # Once it is killed, no other test's server may take its port and answer for it.
        self.listener = listen("127.0.0.1", port or free_port())
        self.port = self.listener.getsockname()[1]
        self.name, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.port}"

    async def serve(self, app, **options):
        self.server = server = HttpServer(app, idle_seconds=60, **options)
        server.server_state.connections, server.server_state.tasks = _InOrder(), _InOrder()
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([self.listener])

    async def kill(self):
        """As if the process had died: nothing is said to anyone."""
        self.server.stop_listening()
        for connection in list(self.server.server_state.connections):
            connection.transport.abort()
        if tasks := self.server.server_state.tasks:
            await asyncio.wait(tasks, timeout=0.2)
            for task in tasks:
                task.cancel()


class Backend(Served):
    """An emulator that records what it is sent. A `script` answers in its place while it is set.

    While `paused` is set, its streams stop after their first few pieces.
    """

    def __init__(self, port, options):
        super().__init__(port)
        self.emulator = Emulator(options, "127.0.0.1", self.port)
        self.core = self.emulator.core
        self.script = None
        self.frozen = self.paused = False
        self.legs, self.headers = [], []

    def set_adapters(self, *names):
        """As loading and unloading them while it runs would."""
        for core in self.emulator.cores:
            core.options = replace(core.options, adapters=names)

    async def __call__(self, scope, receive, send):
        while self.frozen:
            await asyncio.sleep(0.01)
        if scope["method"] != "POST" or not scope["path"].startswith("/v1"):
            return await self.emulator(scope, receive, send)
        data, more = b"", True
        while more:
            message = await receive()
            data, more = data + message.get("body", b""), message.get("more_body")
        replay = [{"type": "http.request", "body": data}]

        async def again():
            return replay.pop() if replay else await receive()

        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        # A probe, a lease's release and a cut's trial are not legs.
        is_probe = b"[11,12,13]" in data or b'"max_tokens":1073741824' in data
        is_trial = b'"prompt_token_ids"' in data and "x-request-id" not in headers
        if (
            data
            and ("x-request-id" in headers or b'"stream"' in data)
            and not (is_probe or is_trial)
        ):
            self.legs.append(json.loads(data))
            self.headers.append(headers)
            if self.script and await self.script(self.legs[-1], Reply(send, receive)) != "emulate":
                return
        wire = scope[WIRE]
        # The emulator writes straight to its wire, and uses `send` only when that declines.
        unless_paused = SimpleNamespace(
            write_chunk=lambda data: not self.paused and wire.write_chunk(data), flush=wire.flush
        )
        await self.emulator(scope | {WIRE: unless_paused}, again, self._pausing(send))

    def _pausing(self, send):
        sent = itertools.count()

        async def send_unless_paused(message):
            if next(sent) > 5:
                while self.paused:
                    await asyncio.sleep(0.01)
            await send(message)

        return send_unless_paused

    async def kill(self):
        for core in self.emulator.cores:
            core.close()
        self.frozen = False
        await super().kill()


class Reply:
    def __init__(self, send, receive):
        self._send, self.hang_up, self._begun = send, receive, False

    async def write(self, data, status=200, kind="text/event-stream", last=False):
        if not self._begun:
            self._begun, headers = True, [(b"content-type", kind.encode())]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def token(self, text, finish=None):
        choice = {"index": 0, "text": text, "finish_reason": finish}
        chunk = {"id": "x", "object": "text_completion", "created": 1, "choices": [choice]}
        await self.write(f"data: {json.dumps(chunk)}\n\n".encode())

    async def done(self):
        await self.write(b"data: [DONE]\n\n", last=True)


class Stack(AsyncExitStack):
    async def __aenter__(self):
        await super().__aenter__()
        self.backends, self.gateways = [], []
        # Its pool is slow with hundreds of idle connections.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=10)
        self.http = httpx.AsyncClient(timeout=60, limits=limits, **PLAIN_HTTP)
        await self.enter_async_context(self.http)
        return self

    async def backend(self, port=0, profile=QUICK, **options):
        backend = Backend(port, Options(profile=profile, **{"block_size": BLOCK_SIZE} | options))
        for core in backend.emulator.cores:
            # Its steps' jitter would be seeded by its port.
            core.engine._random.seed(len(self.backends))
            core.calls = _InOrder()
        await backend.serve(backend)
        self.push_async_callback(backend.kill)
        self.backends.append(backend)
        return backend

    async def fleet(self, count=2, policy="disaggregated", options=None, **settings):
        """Half prefill-heavy and half decode-heavy, behind a gateway."""
        backends = [await self.backend(**options or {}) for _ in range(count)]
        listed = [
            {"url": backend.url, "role": "prefill" if index < count / 2 else "decode"}
            for index, backend in enumerate(backends)
        ]
        await self.start_gateway(listed, policy=policy, **settings)
        return backends

    async def start_gateway(self, backends, tracing=None, wait=True, **settings):
        values = {"backends": backends, "tokenizer": "none", "admin_key": "admin"} | settings
        values["timeouts"] = {"probe_interval": "200ms"} | values.get("timeouts", {})
        self.values = values
        self.gateway = gateway = Gateway(validate(Settings, values), tracing)
        self.gateways.append(gateway)
        await self.enter_async_context(gateway.running())
        served = Served()
        await served.serve(gateway.asgi, head_seconds=gateway.settings.timeouts.request_head)
        self.push_async_callback(served.kill)
        self.url, self.port, self.served = served.url, served.port, served
        if wait:
            await eventually(lambda: gateway.cluster.ready)
        return served.url

    def reconfigure(self, **settings):
        self.gateway.reconfigure(validate(Settings, self.values | settings))

    async def replicas(self, backends, redis, count=2, **settings):
        """Returns their URLs once each has heard of the others."""
        listed = [backend.url for backend in backends]
        urls = [await self.start_gateway(listed, redis=redis, **settings) for _ in range(count)]
        await eventually(
            lambda: all(g.peers.count() == count and not g.store.degraded for g in self.gateways)
        )
        return urls

    async def stores_written(self):
        """A store carries out its commands in order."""
        await asyncio.gather(*(gateway.store.get("nothing") for gateway in self.gateways))

    async def post(self, body, url=None, **arguments):
        return await self.http.post((url or self.url) + path_of(body), json=body, **arguments)

    async def ask(self, body, url=None, **arguments):
        return answers.from_response(await self.post(body, url, **arguments))

    async def admin(self, method, path, **arguments):
        return await self.http.request(
            method, f"{self.url}/admin{path}", headers=ADMIN, **arguments
        )

    def metric(self, name, **labels):
        metrics, status = self.gateway.metrics, self.gateway.status
        note_own_load(status, metrics)
        found = samples(metrics.render(read_gauges(status)).decode(), f"taichi_{name}")
        return sum(value for have, value in found if labels.items() <= have.items())

    @property
    def only_fleet(self):
        (fleet,) = self.gateway.status.fleets
        return fleet

    @property
    def jobs(self):
        return [job for fleet in self.gateway.status.fleets for job in fleet.requests]

    async def assert_clean(self):
        living = [c for backend in self.backends for c in backend.emulator.cores if not c.dead]
        fleets = [fleet for gateway in self.gateways for fleet in gateway.status.fleets]
        await eventually(lambda: not any(d.scheduler.ledger.jobs for d in fleets), 10)
        await eventually(lambda: not any(g.api.calls for g in self.gateways), 5)
        await eventually(lambda: not any(c.calls or len(c.leases) for c in living), 5)
        assert [core.engine.cache.used for core in living] == [0] * len(living)
        assert not any(c.violations for backend in self.backends for c in backend.emulator.cores)
        for fleet in fleets:
            ledger = fleet.scheduler.ledger
            assert not (fleet.requests or ledger.kv_in_transfer or fleet.scheduler.waiting)
            for backend in ledger.backends.values():
                assert (backend.requests, backend.booked_kv, backend.incoming_kv) == (0, 0, 0)

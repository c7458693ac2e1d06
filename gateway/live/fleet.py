"""The servers behind the gateway: which there are, what they serve, and their drains."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from gateway.backends import nixl, vllm
from gateway.backends.server import Server
from gateway.config import BackendSettings, Settings
from gateway.errors import Refusal, no_backend
from gateway.live.driver import Driver
from gateway.prompts.counting import TokenCounter
from gateway.telemetry.metrics import Metrics

MAX_BACKENDS = 4096
_TOKENIZE_TIMEOUT = 1.0


@dataclass(slots=True)
class ServedModel:
    name: str
    card: dict[str, Any]
    # Kept up to date in place, so that a running request can move to a backend added later.
    backends: set[str]
    max_len: int | None
    resumes_chat: bool
    speculative: bool
    counter: TokenCounter


class Fleet:
    def __init__(self, settings: Settings, driver: Driver, metrics: Metrics) -> None:
        self.servers: dict[str, Server] = {}
        self.models: dict[str, ServedModel] = {}
        self._settings, self._driver, self._metrics = settings, driver, metrics
        self._scheduler = driver.scheduler
        self._counters: dict[str, TokenCounter] = {}
        self._serving: dict[str, set[str]] = {}
        self._leaving: set[str] = set()
        self._was_ready = False
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        """Only start-up waits for every probe: a backend added later must not fail readiness."""
        self._was_ready = self._was_ready or all(s.probed for s in self.servers.values())
        return self._was_ready and bool(self._scheduler.ledger.usable)

    def model(self, name: str | None) -> ServedModel:
        if not self.models:
            raise no_backend()
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            known = ", ".join(list(self.models)[:20])
            message = f"The model `{name:.200}` does not exist. This fleet serves: {known}."
            raise Refusal(404, message, "model_not_found", "model")
        return self.models[name]

    def add(self, backend: BackendSettings) -> Server:
        if any(
            backend.label == s.name or backend.url == s.settings.url for s in self.servers.values()
        ):
            raise Refusal(409, f"{backend.label} is already in the fleet.", "backend_exists")
        if len(self.servers) >= MAX_BACKENDS:
            raise Refusal(409, f"A fleet has at most {MAX_BACKENDS} backends.", "fleet_full")
        server = Server(
            backend,
            self._settings,
            self._changed,
            lambda n, u: self._scheduler.load_reported(n, u, None),
        )
        self.servers[server.name] = server
        self._changed(server)
        server.start()
        return server

    def set_draining(self, name: str, draining: bool) -> None:
        self._leaving.discard(name)
        self._scheduler.drain_changed(name, draining)
        self._driver.decide_soon()

    def remove_when_empty(self, name: str) -> None:
        self.set_draining(name, True)
        self._leaving.add(name)
        self.remove_the_empty()

    def remove_the_empty(self) -> None:
        for name in [n for n in self._leaving if self._scheduler.ledger.is_empty(n)]:
            self._leaving.remove(name)
            self.servers.pop(name).close()
            self._scheduler.backend_removed(name)
            self._list_models()

    def free_lease(self, lease: nixl.Lease) -> None:
        self.in_background(self._free(lease))

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)
        for server in self.servers.values():
            server.close()

    async def _free(self, lease: nixl.Lease) -> None:
        source = self.servers.get(lease.source)
        if source is None or not source.up:
            return
        for server in self._helpers(source)[:3]:
            model = next(name for name in server.facts.models if name in source.facts.models)
            if await nixl.free(lease, server.client, model):
                return self._metrics.leases_freed.labels("freed").inc()
        self._metrics.leases_freed.labels("left_to_expire").inc()

    def _helpers(self, source: Server) -> list[Server]:
        """The backends through which a lease on `source` can be freed."""
        others = (s for s in self.servers.values() if s is not source and s.up and s.spec.imports)
        return [s for s in others if s.facts.models.keys() & source.facts.models.keys()]

    def _changed(self, server: Server) -> None:
        self._scheduler.backend_changed(server.spec, server.up)
        self._list_models()
        for each in self.servers.values():
            if each.facts.probe_lease and self._helpers(each):
                self.free_lease(each.facts.probe_lease)
                each.facts.probe_lease = None
        self._driver.decide_soon()

    def _list_models(self) -> None:
        """A backend that is down keeps its models, so that a request for one is 503, not 404."""
        serving: dict[str, list[Server]] = {}
        for server in self.servers.values():
            for name in server.facts.models:
                serving.setdefault(name, []).append(server)
        for names in self._serving.values():
            names.clear()
        self.models = {name: self._describe(name, servers) for name, servers in serving.items()}
        for name, servers in serving.items():
            self._serving[name].update(server.name for server in servers)

    def _describe(self, name: str, servers: list[Server]) -> ServedModel:
        card = servers[0].facts.models[name]
        base = servers[0].facts.models.get(card.get("parent") or name, card)
        lengths = [length for s in servers if (length := s.facts.max_model_len(name))]
        # gpt-oss frames its answer in channels, which a parser cannot pick up in the middle.
        framed = "gpt-oss" in f"{name} {base.get('root')}".lower()
        return ServedModel(
            name,
            card,
            self._serving.setdefault(name, set()),
            max_len=max(lengths, default=None),
            resumes_chat=not framed and all(s.facts.resumes_chat for s in servers),
            speculative=any(s.facts.speculative for s in servers),
            counter=self._counter(base["id"], str(base.get("root") or base["id"])),
        )

    def _counter(self, model: str, root: str) -> TokenCounter:
        async def ask_backend(body: bytes) -> int | None:
            ledger = self._scheduler.ledger
            backends = [b for b in ledger.usable if model in self.servers[b.name].facts.models]
            if not backends:
                return None
            server = self.servers[min(backends, key=lambda b: b.requests).name]
            return await vllm.count_tokens(server.client, body, _TOKENIZE_TIMEOUT)

        if model not in self._counters:
            self._counters[model] = counter = TokenCounter(ask_backend)
            source = self._settings.tokenizer
            if source.lower() not in ("none", "off"):
                counter.load_in_background(root if source.lower() == "auto" else source)
        return self._counters[model]

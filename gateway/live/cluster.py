"""The servers behind the gateway, each under the scheduler of the model that it serves."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from time import monotonic

from gateway.backends.dialects.base import Facts
from gateway.backends.server import Server
from gateway.config import BackendSettings, Settings
from gateway.live.background import Background
from gateway.live.catalog import Catalog
from gateway.live.fleet import Fleet
from gateway.live.leases import Leases
from gateway.scheduling.policies import POLICIES
from gateway.scheduling.scheduler import RESCUE_WAIT
from gateway.scheduling.snapshot import BackendSnapshot
from gateway.scheduling.types import Load
from gateway.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Cluster:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.servers: dict[str, Server] = {}
        # By engine and model. The one with no name has the backends that have never answered.
        self.fleets: dict[str, Fleet] = {}
        self.catalog = Catalog(settings, self.servers)
        # The clocks of requests that pass through; and the open calls that no scheduler books.
        self.unscheduled: set[Callable[[float, float], None]] = set()
        self.unscheduled_legs = Counter[str]()
        # What /admin has drained, and of what. It takes effect with the next `follow`.
        self.drains: Mapping[str, str | None] = {}
        # When each drain that has a `wait` stops waiting for answers that cannot be cut.
        self.evictions: Mapping[str, float] = {}
        self.background = Background()
        self.leases = Leases(self.servers, self.background, metrics)
        # Called when our jobs have changed, and when a backend has come up.
        self.on_news: Callable[[], None] = lambda: None
        self.on_new_backend: Callable[[], None] = lambda: None
        self._settings, self._metrics = settings, metrics
        self._homes: dict[str, Fleet] = {}
        self._listed: Mapping[str, BackendSettings] = {}
        self._ranks: dict[str, int] = {}
        # Servers that wait to be empty: to be removed, or to go to another model's scheduler.
        self._leaving: set[str] = set()
        self._moving: set[str] = set()
        self._was_ready = False

    @property
    def probed(self) -> bool:
        return all(server.probed for server in self.servers.values())

    @property
    def ready(self) -> bool:
        """Only start-up waits for every probe: a backend added later must not fail readiness."""
        probed = self._was_ready or self.probed
        usable = any(fleet.scheduler.slots(fleet.backends) for fleet in self.fleets.values())
        self._was_ready = probed and bool(self.servers)
        return probed and usable

    def fleet_of(self, name: str) -> Fleet:
        return self._homes[name]

    def backend(self, name: str) -> BackendSnapshot:
        return self._homes[name].scheduler.backend(name)

    def facts_of(self, backend: str) -> Facts:
        return self.servers[backend].facts

    def may_come_back(self, model: str) -> bool:
        """One of its backends has gone down so lately that requests still wait for it."""
        serving = [s for s in self.servers.values() if model in s.facts.models]
        return any(monotonic() < server.went_down_at + RESCUE_WAIT for server in serving)

    def leg_opened(self, backend: str) -> None:
        """One that no scheduler books there. A drain waits for it."""
        self.unscheduled_legs[backend] += 1

    def leg_closed(self, backend: str) -> None:
        self.unscheduled_legs -= Counter([backend])

    def named(self, name: str) -> list[Server]:
        """A listed URL's name stands for all of its data-parallel ranks."""
        return [s for s in self.servers.values() if name in (s.name, s.label)]

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings
        for fleet in self.fleets.values():
            fleet.scheduler.retuned(POLICIES[settings.policy], settings.tuning(), monotonic())
            fleet.decide_soon()
        for server in self.servers.values():
            server.reconfigure(server.settings, settings)
        self.catalog.changed(settings, list(self.fleets.values()))

    def follow(self, listed: Mapping[str, BackendSettings]) -> None:
        """Adds what is newly listed, and drains and then removes what no longer is."""
        self._listed = listed
        for server in self.servers.values():
            backend = listed.get(server.label)
            if (
                backend
                and backend.url == server.settings.url
                and server.rank in self._ranks_of(server.label)
            ):
                self._leaving.discard(server.name)
                if backend != server.settings:
                    server.reconfigure(backend, self._settings)
            else:
                self._leaving.add(server.name)
            self._apply_drain(server)
        self._remove_the_empty()
        present = {(server.label, server.rank) for server in self.servers.values()}
        for label, backend in listed.items():
            for rank in self._ranks_of(label):
                if (label, rank) not in present:
                    self._add(backend, rank)

    def tidy(self) -> None:
        if self._remove_the_empty():
            self.follow(self._listed)
        for name in list(self._moving):
            self._place(self.servers[name])
        self.leases.free_those_of_probes()
        for name, fleet in list(self.fleets.items()):
            if not (fleet.backends or fleet.scheduler.live_jobs):
                del self.fleets[name]

    async def close(self) -> None:
        await self.background.finish(within=1)
        for server in self.servers.values():
            server.close()

    def _ranks_of(self, label: str) -> Collection[int | None]:
        return range(self._ranks[label]) if label in self._ranks else (None,)

    def _add(self, backend: BackendSettings, rank: int | None) -> None:
        server = Server(backend, self._settings, self._changed, self._load_reported, rank)
        if server.name not in self.servers:
            self.servers[server.name] = server
            self._place(server)
            server.start()

    def _is_empty(self, name: str) -> bool:
        return self._homes[name].scheduler.is_empty(name) and not self.unscheduled_legs[name]

    def _remove_the_empty(self) -> bool:
        empty = [name for name in self._leaving if self._is_empty(name)]
        for name in empty:
            self._leaving.remove(name)
            self._moving.discard(name)
            self._leave_home(name)
            server = self.servers.pop(name)
            server.close()
            self._metrics.forget_backend(name)
            if server.label not in self._listed:
                self._ranks.pop(server.label, None)
                log.info("%s has been removed", name)
        return bool(empty)

    def _load_reported(self, name: str, load: Load) -> None:
        self._homes[name].scheduler.load_reported(name, load)

    def _changed(self, server: Server) -> None:
        ranks = len(server.facts.engines)
        if server.up and max(ranks, 1) != self._ranks.get(server.label, 1):
            self._ranks.pop(server.label, None)
            self._ranks |= {server.label: ranks} if ranks > 1 else {}
            self.follow(self._listed)
        if self.servers.get(server.name) is server:
            self._place(server)
        if server.up:
            self.on_new_backend()

    def _place(self, server: Server) -> None:
        name, facts, home = server.name, server.facts, self._homes.get(server.name)
        self._moving.discard(name)
        if home and home.name != facts.fleet_name:
            if not home.scheduler.is_empty(name):
                self._moving.add(name)
                home.set_backend(server.spec, False, {})
                return self.catalog.changed(self._settings, list(self.fleets.values()))
            self._leave_home(name)
        if facts.fleet_name not in self.fleets:
            self.fleets[facts.fleet_name] = Fleet(
                facts.fleet_name, self._settings, lambda: self.on_news()
            )
        home = self._homes[name] = self.fleets[facts.fleet_name]
        home.set_backend(server.spec, server.up, server.weights)
        self._apply_drain(server)
        self.catalog.changed(self._settings, list(self.fleets.values()))

    def _leave_home(self, name: str) -> None:
        self._homes.pop(name).remove_backend(name)
        self.catalog.changed(self._settings, list(self.fleets.values()))

    def _apply_drain(self, server: Server) -> None:
        name, fleet = server.name, self._homes[server.name]
        drains = self.drains.get(name), self.drains.get(server.label)
        draining = name in self._leaving or "all" in drains
        if draining != self.backend(name).draining:
            fleet.scheduler.drain_changed(name, draining)
            fleet.decide_soon()
        takes_new = "new_sessions" not in drains
        if takes_new != server.takes_new_sessions:
            server.takes_new_sessions = takes_new
            self._place(server)

"""One replica, with all its parts wired together."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic, time

from opentelemetry.sdk.trace import TracerProvider

from gateway.api.admin import admin_routes
from gateway.api.admission import Admission
from gateway.api.batch_host import BatchHost
from gateway.api.dashboard import dashboard_routes, running_calls
from gateway.api.routes import Routes
from gateway.api.shared import ApiState
from gateway.api.splits import SplitChooser
from gateway.batches.service import Batches
from gateway.config import Settings
from gateway.dashboard.history import History
from gateway.errors import shutting_down
from gateway.live.background import repeat
from gateway.live.cluster import Cluster
from gateway.live.gauges import note_own_load
from gateway.live.membership import Membership
from gateway.live.peers import Peers
from gateway.live.status import Status
from gateway.live.upkeep import TICK, Upkeep
from gateway.relay.services import Services
from gateway.state.base import Store
from gateway.state.memory import MemoryStore
from gateway.state.responses import StoredResponses
from gateway.state.secret import agree_on_secret
from gateway.state.slack import slack_key
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.opaque import OpaqueIds
from gateway.telemetry.record import RequestRecord
from gateway.telemetry.request_log import RequestLog
from gateway.telemetry.spans import RequestTrace
from gateway.tenants.keys import Keys
from gateway.tenants.limits import VOUCH_SECONDS, Limiter

log = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self, settings: Settings, tracing: TracerProvider | None = None, store: Store | None = None
    ) -> None:
        # The eldest replica sorts first.
        self.replica = f"{int(time()):08x}{secrets.token_hex(4)}"
        self.metrics = Metrics()
        self.store = store = store or open_store(settings)
        self.cluster = cluster = Cluster(settings, self.metrics)
        self.membership = Membership(settings, cluster, store)
        self.peers = Peers(self.replica, cluster, self.membership, store, settings.workers)
        self.status = Status(cluster, self.peers, store)
        self.request_log = RequestLog(settings.request_log, self.metrics.dropped_log_lines.inc)
        ids = OpaqueIds()
        history = History(self.replica, self.status, lambda: running_calls(self.api), ids.session)
        self._history = history
        self._services = Services(settings, cluster, StoredResponses(store), history.minute.moved)
        self.api = ApiState(
            self._services,
            Keys(settings, self.metrics),
            Limiter(store, self.replica, self.peers.count),
            self.metrics,
            tracing.get_tracer("taichi-gateway") if tracing else None,
            self._record,
            SplitChooser(self._services, store),
            ids=ids,
        )
        admin = admin_routes(self.api, self.status, self.membership, self.request_log.add)
        admin.include_router(dashboard_routes(self.api, self.status, history, self.peers, store))
        self.admission = Admission(self.api)
        if settings.batches.store:
            host = BatchHost(self.api, self.admission, lambda: self.has_looked_around)
            self.api.batches = Batches(settings.batches, host, self.metrics)
        self.asgi = Routes(self.api, self.admission, self.status, self.membership, admin)
        self.asgi.allow_origins(settings.cors.origins)

    @property
    def settings(self) -> Settings:
        return self._services.settings

    @property
    def has_looked_around(self) -> bool:
        """It has read the drains and its sources of backends, and has probed each backend."""
        membership = self.membership
        return self.cluster.probed and membership.has_read_edits and membership.has_discovered

    def reconfigure(self, settings: Settings) -> None:
        """Running requests go on. If this raises, nothing has changed."""
        self.request_log.reopen(settings.request_log)
        self._services.settings = settings
        self.use_keys_of(settings)
        self.asgi.allow_origins(settings.cors.origins)
        self.cluster.reconfigure(settings)
        self.membership.reconfigure(settings)

    def use_keys_of(self, settings: Settings) -> None:
        self.api.keys = Keys(settings, self.metrics, self.api.keys)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.membership.apply()
        rounds = [
            # In a callback of its own, so that a message that raises cannot end the listening.
            self.store.run(
                lambda data: asyncio.get_running_loop().call_soon(self.peers.heard, data)
            ),
            repeat(self.api.limiter.vouch_for_streams, lambda: VOUCH_SECONDS),
            repeat(Upkeep(self.cluster).sweep, lambda: TICK),
            repeat(self._sample, lambda: 1.0),
            repeat(lambda: self.api.outages.look(self.cluster.catalog, monotonic()), lambda: 1.0),
            repeat(self.membership.exchange_edits, self.membership.pause_between_exchanges),
            repeat(self.membership.discover, lambda: self.settings.discovery.interval),
        ]
        if self.store.shared:
            rounds.append(repeat(lambda: agree_on_secret(self.store, self.api.ids), lambda: 1.0))
            rounds.append(repeat(self.peers.beat, self.peers.pause))
            rounds.append(repeat(self.status.publish_slack, lambda: TICK))
            rounds.append(repeat(self._services.responses.save_again, lambda: 0.1))
        tasks = [asyncio.create_task(each) for each in rounds]
        if batches := self.api.batches:
            batches.start()
        try:
            yield
        finally:
            if batches:
                await batches.stop()
                batches.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2)
            self.peers.leave()
            self.store.delete(slack_key(self.replica))
            await self.cluster.close()
            await self.store.close()
            self.request_log.close()
            self.metrics.flush()

    async def finish_streams(self) -> None:
        """Takes no new work and lets the rest end. What is left at the deadline gets an error."""
        self.api.accepting, calls = False, self.api.calls
        deadline = monotonic() + self.settings.timeouts.shutdown
        if calls:
            log.info("Shutting down once %d requests have ended", len(calls))
        try:
            if self.api.batches:
                await self.api.batches.stop()
            # A background response outlives its call, and has yet to be billed.
            while (calls or self.status.load()[1]) and monotonic() < deadline:
                await asyncio.sleep(0.05)
        finally:
            for call in list(calls):
                call.abort(shutting_down())

    def _sample(self) -> None:
        self._history.sample()
        note_own_load(self.status, self.metrics)

    def _record(self, record: RequestRecord, trace: RequestTrace, error_message: str) -> None:
        self.request_log.add(record)
        self._history.add(record, trace, error_message)


def open_store(settings: Settings) -> Store:
    if settings.redis is None:
        return MemoryStore()
    from gateway.state.redis_store import RedisStore

    return RedisStore(settings.redis.get_secret_value(), settings.fleet)

"""Which backends there should be: the config's, those discovered, and /admin's changes."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic, time
from typing import Any

import msgspec

from gateway.backends import discovery
from gateway.config import BackendSettings, Settings, validate
from gateway.config.settings import MAX_BACKENDS
from gateway.errors import Refusal, UsageError, bad_request
from gateway.live.cluster import Cluster
from gateway.live.deployment import Deployment
from gateway.state.base import Store
from gateway.state.edits import EDITS_KEY, KEPT_SECONDS, VERSION_1_KEY, Edits, read_edits

# Other replicas may go on finding a backend for as long as DNS is cached.
_ALL_HAVE_NOTICED = 60.0
# Answers leave this long before a drain's `wait` ends, so that the backend's metrics can show it.
_EVICTION_LEAD = 5.0

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, settings: Settings, cluster: Cluster, store: Store) -> None:
        self.edits, self.deployment = Edits(), Deployment(settings)
        self.on_edit: Callable[[], None] = lambda: None
        # Until then, a backend that was drained could be sent work.
        self.has_read_edits = False
        self.has_discovered = False
        self._settings, self._cluster, self._store = settings, cluster, store
        self._found: dict[str, list[BackendSettings]] = {}
        self._problems: dict[str, str] = {}
        self._from_sources: set[str] = set()
        self._gone: dict[str, float] = {}
        self._may_write_edits = False
        self._listed: dict[str, BackendSettings] = {}

    def reconfigure(self, settings: Settings) -> None:
        self._settings = settings
        self.apply()
        self.mark_deployment()

    def mark_deployment(self) -> None:
        listed = [s for s in self._cluster.servers.values() if s.label in self._from_sources]
        self.deployment.update(self._settings, listed)

    def apply(self) -> None:
        sources = [*self._settings.backends, *(b for each in self._found.values() for b in each)]
        labels = {backend.label for backend in sources}
        self._gone |= dict.fromkeys(self._from_sources - labels, monotonic())
        self._from_sources = labels
        self._forget_edits_of_the_gone()
        edits = self.edits.by_name
        for edit in edits.values():
            with suppress(UsageError):  # One bad record must not hide the other backends.
                sources += [_without_key(edit.backend)] if edit.backend else []
        self._listed, urls = {}, set[str]()
        for backend in sources:
            removed = backend.label in edits and edits[backend.label].removed
            if not removed and backend.url not in urls and len(urls) < MAX_BACKENDS:
                self._listed.setdefault(backend.label, backend)
                urls.add(backend.url)
        self._cluster.drains = {name: edit.drain for name, edit in edits.items()}
        self._cluster.evictions = {
            name: edit.evict_at - time() + monotonic()
            for name, edit in edits.items()
            if edit.evict_at and (edit.drain == "all" or edit.removed)
        }
        self._cluster.follow(self._listed)

    def _forget_edits_of_the_gone(self) -> None:
        """An address that comes back may be another pod's, so a drain must not stick to it."""
        for label, since in list(self._gone.items()):
            long_gone = monotonic() - since > _ALL_HAVE_NOTICED and not self._cluster.named(label)
            if long_gone or label in self._from_sources:
                del self._gone[label]
                if label in self.edits.by_name:
                    self.edits.change(label, drain=None, removed=False)

    # /admin

    def add(self, values: Any) -> str:
        try:
            backend = _without_key(values)
        except UsageError as error:
            raise bad_request(str(error)) from None
        urls = {server.settings.url for server in self._cluster.servers.values()}
        if backend.url in urls or self._cluster.named(backend.label):
            raise Refusal(409, f"{backend.label} is already in the fleet.", "backend_exists")
        if len(self._listed) >= MAX_BACKENDS:
            raise Refusal(409, f"A fleet has at most {MAX_BACKENDS} backends.", "fleet_full")
        given = backend.model_dump(mode="json", exclude_defaults=True)
        self._edit(backend.label, backend=given, drain=None, removed=False)
        return backend.label

    def drain(self, name: str, only_new_sessions: bool = False, wait: float = 0.0) -> None:
        kind = "new_sessions" if only_new_sessions else "all"
        self._edit(name, drain=kind, evict_at=_eviction_time(wait))

    def undrain(self, name: str) -> None:
        servers = self._cluster.named(name)
        for each in ({name} | {server.name for server in servers}) & self.edits.by_name.keys():
            self._edit(each, drain=None, removed=False)

    def remove(self, name: str, wait: float = 0.0) -> None:
        label = self._cluster.named(name)[0].label
        if label != name:
            raise bad_request(f"A rank can be drained, but only all of {label} can be removed.")
        self._edit(label, removed=True, evict_at=_eviction_time(wait))

    def _edit(self, name: str, **changes: Any) -> None:
        self.edits.change(name, **changes)
        self.apply()
        self.on_edit()

    # Other replicas

    def heard(self, edits: Edits) -> None:
        if self.edits.merge(edits):
            self.apply()

    async def exchange_edits(self) -> None:
        """Every replica writes all that it knows, so a Redis that was flushed fills up again."""
        # Until then it may not know its own deployment's record.
        knows_its_backends = self.has_discovered and self._cluster.probed
        self.mark_deployment()
        keys = self.deployment.own_keys(EDITS_KEY)
        has_record = await self._read(keys)
        if not self._may_write_edits and knows_its_backends and not self._store.degraded:
            # With no record of its deployment's, this may be the first replica after an upgrade.
            if not has_record:
                await self._read([VERSION_1_KEY])
            self._may_write_edits = not self._store.degraded
        self.has_read_edits |= knows_its_backends
        self._forget_edits_of_the_gone()
        if self._may_write_edits:
            record = msgspec.json.encode(self.edits)
            for key in keys:
                self._store.put(key, record, KEPT_SECONDS)

    async def _read(self, keys: Iterable[str]) -> bool:
        """Returns whether there was any record."""
        records = set(filter(None, await asyncio.gather(*map(self._store.get, keys))))
        for record in records:
            with suppress(msgspec.DecodeError):
                self.heard(read_edits(record))
        return bool(records)

    def pause_between_exchanges(self) -> float:
        return 1.0 if self.has_read_edits else 0.02

    # Discovery

    async def discover(self) -> None:
        """A source that cannot be read keeps the backends that it last gave."""
        given = self._settings.discovery
        lookups = {entry.url: discovery.from_dns(entry) for entry in given.dns}
        if given.file:
            lookups[str(given.file)] = asyncio.to_thread(discovery.from_file, given.file)
        results = await asyncio.gather(*lookups.values(), return_exceptions=True)
        found = {}
        for source, result in zip(lookups, results, strict=True):
            if isinstance(result, BaseException):
                if self._problems.get(source) != str(result):
                    log.warning("Discovery keeps its last list: %s", result)
                self._problems[source], found[source] = str(result), self._found.get(source, [])
            else:
                self._problems.pop(source, None)
                found[source] = result
        if found != self._found:
            self._found = found
            self.apply()
        self.has_discovered = True


def _eviction_time(wait: float) -> float | None:
    return time() + max(wait - _EVICTION_LEAD, wait / 2) if wait else None


def _without_key(values: Any) -> BackendSettings:
    """A key would be stored in Redis, and `{file: ...}` would read any file of this host's."""
    if isinstance(values, dict) and any(str(name).strip().lower() == "key" for name in values):
        raise UsageError("key: cannot be given here; backend_key applies")
    return validate(BackendSettings, values)

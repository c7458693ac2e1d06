"""The models that the backends serve, by every name that a client may use."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from gateway.backends.continuation import Continuation
from gateway.backends.dialects.base import Dialect
from gateway.backends.server import Server
from gateway.config import Settings
from gateway.errors import Refusal, no_backend
from gateway.http.patience import patience
from gateway.live.fleet import Fleet
from gateway.prompts.counting import TokenCounter
from gateway.scheduling.types import Slo

# However many requests name an unknown model, the backends' lists are read at most this often.
_LEAST_PAUSE, _LISTS_PER_SECOND = 0.1, 500
_LONGEST_READING = 1.0


@dataclass(slots=True)
class ServedModel:
    """A model on one fleet. One that two engines serve has two of these."""

    name: str
    aliases: list[str]
    card: dict[str, Any]
    fleet: Fleet
    dialect: Dialect
    classes: dict[str, Slo]
    max_len: int | None
    # The config lets its answers be cut; and what each of its backends can go on with.
    cuts: bool
    continuations: frozenset[Continuation]
    speculative: bool
    keeps_export_token: bool
    counter: TokenCounter
    # One of its backends is up; and the URL of one hides several engines.
    is_up: bool
    hides_engines: bool
    # Those that it is one of the models of.
    splits: list["Split"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Split:
    name: str
    aliases: list[str]
    weights: dict[str, float]


class Catalog:
    """A backend that is down keeps its models, so that a request for one is 503, not 404."""

    def __init__(self, settings: Settings, servers: dict[str, Server]) -> None:
        self._settings, self._servers = settings, servers
        self._fleets: list[Fleet] = []
        self._counters: dict[tuple[str, str | None], TokenCounter] = {}
        self._by_name: dict[str, list[ServedModel]] | None = None
        # The same, without the splits' names.
        self._served: dict[str, list[ServedModel]] = {}
        # By their names and their aliases.
        self.splits = _splits(settings)
        self._next_reading: asyncio.Task[None] | None = None
        self._may_read_at = 0.0
        self._not_adapters: deque[int] = deque(maxlen=256)
        # The names that any backend has had. Another model never answers for one of these.
        self._ever_served: set[str] = set()

    def changed(self, settings: Settings, fleets: list[Fleet]) -> None:
        if settings is not self._settings:
            self.splits = _splits(settings)
        self._settings, self._fleets, self._by_name = settings, fleets, None
        self._ever_served.update(*(fleet.serving for fleet in fleets))

    @property
    def by_name(self) -> dict[str, list[ServedModel]]:
        """A split stands here for its heaviest model, unless it has a model's own name."""
        if self._by_name is None:
            self._served = by_name = dict[str, list[ServedModel]]()
            for fleet in self._fleets:
                for name in [name for name, backends in fleet.serving.items() if backends]:
                    by_name.setdefault(name, []).append(self._describe(name, fleet))
            for models in list(by_name.values()):
                for alias in models[0].aliases:
                    if not alias.endswith("*"):
                        by_name.setdefault(alias, models)
            self._by_name = self._with_splits(by_name)
        return self._by_name

    def _with_splits(self, served: dict[str, list[ServedModel]]) -> dict[str, list[ServedModel]]:
        by_name = dict(served)
        for name, split in self.splits.items():
            for member in sorted(split.weights.keys() & served, key=lambda m: -split.weights[m]):
                by_name.setdefault(name, served[member])
                for model in served[member] if name == split.name else ():
                    model.splits.append(split)
        return by_name

    def model(self, name: str) -> ServedModel | None:
        """By its own name or an alias, and never as a split."""
        models = self._served.get(name) if self.by_name else None
        return min(models, key=_pressure) if models else None

    def split_for(self, name: str | None, allowed: list[str]) -> Split | None:
        """A request that names no model must not find its way around a split."""
        if name is None and allowed:
            names = [allowed[0], *(split.name for split in self.by_name[allowed[0]][0].splits)]
            name = next((each for each in names if each in self.splits and each in allowed), None)
        return self.splits.get(name) if name in allowed else None

    def card(self, name: str) -> dict[str, Any]:
        """A split's context is what all its models have."""
        model, split = self.by_name[name][0], self.splits.get(name)
        card = {"object": "model", "created": 0, "owned_by": model.dialect.name} | model.card
        members = filter(None, map(self.model, split.weights if split else ()))
        if lengths := [member.max_len for member in members if member.max_len]:
            card["max_model_len"] = min(lengths)
        return card | {"id": name}

    async def by_pattern(self, name: str | None) -> str | None:
        """The model whose alias ends in `*` and best fits a name that is no model's own."""
        if name is None or name in self.by_name:
            return None
        given = self._settings.models
        aliases = {alias: model for model in given for alias in given[model].aliases}
        fits = [a for a in aliases if a.endswith("*") and name.startswith(a[:-1])]
        if not fits or any(name in n for n in (given, aliases, self._ever_served, self.splits)):
            return None
        if (key := hash(name)) not in self._not_adapters:
            await self.refresh()  # It could be an adapter that has just been loaded.
            self._not_adapters.append(key)
        return None if name in self.by_name else aliases[max(fits, key=len)]

    async def look_for(self, name: str | None) -> None:
        """Call this before `find`, so that a model that has just been loaded is found."""
        for model in self.by_name.get(name or "", ()):
            if model.is_up or name in self.splits:
                return
        if name:
            await self.refresh()

    async def has_moved(self, model: str, backend: str) -> bool:
        """After a 404 from `backend`: it has unloaded the model, which its fleet still has."""
        await self.refresh()
        fleet = next((f for f in self._fleets if backend in f.backends), None)
        serving = fleet.serving.get(model, set()) if fleet else set()
        return bool(serving) and backend not in serving

    async def refresh(self) -> None:
        """Ends once each list that can change has been read again, or has taken too long."""
        if self._next_reading is None and self._changeable():
            self._next_reading = asyncio.create_task(self._read_lists())
        if self._next_reading:
            await asyncio.wait([self._next_reading])

    async def _read_lists(self) -> None:
        await asyncio.sleep(self._may_read_at - monotonic())
        # A caller from now on may know of a change that this reading misses.
        self._next_reading, servers = None, self._changeable()
        self._may_read_at = monotonic() + max(_LEAST_PAUSE, len(servers) / _LISTS_PER_SECOND)
        with suppress(TimeoutError):
            async with patience(_LONGEST_READING):
                await asyncio.gather(*(server.read_models() for server in servers))

    def _changeable(self) -> list[Server]:
        return [s for s in self._servers.values() if s.up and s.facts.loads_models]

    def find(self, name: str | None, allowed: list[str]) -> ServedModel:
        """`allowed` are the names that the caller may use."""
        if not self.by_name:
            raise no_backend()
        models = self.by_name[name] if name in allowed else None
        if models is None and allowed and name not in self.by_name:
            first = self.by_name[allowed[0]]
            if name is None or self._takes_any_name(name, first[0]):
                models = first
        if models is None:
            raise Refusal(404, self._why_not(name or "", allowed), "model_not_found", "model")
        return models[0] if len(models) == 1 else min(models, key=_pressure)

    def _takes_any_name(self, name: str, only: ServedModel) -> bool:
        """As its engine would, but only if no other model could be meant."""
        given = self._settings.models
        is_known = name in self._ever_served or name in given or name in self.splits
        is_known |= any(name in model.aliases for model in given.values())
        may_have_others = self._settings.discovery.file or self._settings.discovery.dns
        fleets = {server.facts.fleet_name for server in self._servers.values()}
        is_alone = fleets == {only.fleet.name} and not may_have_others
        return only.dialect.any_model_name and is_alone and not is_known

    def _why_not(self, name: str, allowed: list[str]) -> str:
        for server in self._servers.values():
            if why := server.facts.withheld.get(name):
                return f"The model `{name:.200}` is not served. {why}"
        known = ", ".join(allowed[:20]) or "none to this key"
        notes = {server.facts.dialect.naming_advice for server in self._servers.values()}
        if not all(server.facts.models for server in self._servers.values()):
            notes.add("A backend has not answered yet, so its models are not known.")
        said = f"The model `{name:.200}` does not exist. This gateway serves: {known}."
        return " ".join([said, *sorted(filter(None, notes))])

    def _describe(self, name: str, fleet: Fleet) -> ServedModel:
        servers = [self._servers[backend] for backend in sorted(fleet.serving[name])]
        all_facts = [server.facts for server in servers]
        # One that went down before it had answered must not keep the others' answers from moving.
        heard = [s.facts for s in servers if s.up or s.facts.continuation.settled] or all_facts
        first, configured = all_facts[0], self._settings.models
        listed_as = first.models[name]["id"]
        key = next((each for each in (name, listed_as) if each in configured), None)
        base = first.base_card(name)
        root = str(base.get("root") or base["id"])
        lengths = [length for facts in all_facts if (length := facts.max_model_len(name))]
        return ServedModel(
            name,
            [
                *(configured[key].aliases if key else ()),
                *({listed_as} - {name}),
                *first.dialect.other_names(name),
            ],
            first.models[name],
            fleet,
            first.dialect,
            self._settings.slo_classes(key or base["id"]),
            max_len=max(lengths, default=None),
            cuts=self._cuts(name, listed_as, base["id"]),
            continuations=frozenset(facts.continuation for facts in heard),
            speculative=any(facts.speculative for facts in all_facts),
            keeps_export_token=all(f.connector.keeps_token for f in all_facts if f.connector),
            counter=self._counter(base["id"], root),
            is_up=any(server.up for server in servers),
            hides_engines=any(facts.opaque for facts in all_facts),
        )

    def _cuts(self, *names: str) -> bool:
        """`names` are a model's and its base model's. The first that is configured decides."""
        given = [self._settings.models[name] for name in names if name in self._settings.models]
        return next((model.cuts for model in given if "cuts" in model.model_fields_set), True)

    def _counter(self, model: str, root: str) -> TokenCounter:
        source = self._settings.tokenizer_for(model, root)
        if (model, source) not in self._counters:
            counter = self._counters[model, source] = TokenCounter(
                partial(self._ask_backend, model)
            )
            if source is not None:
                counter.load_in_background(source)
        return self._counters[model, source]

    async def _ask_backend(self, model: str, body: bytes) -> int | None:
        for served in self.by_name.get(model, ()):
            if names := served.fleet.least_loaded(model):
                return await served.dialect.count_tokens(self._servers[names[0]].client, body)
        return None


def _pressure(model: ServedModel) -> tuple[bool, float]:
    scheduler = model.fleet.scheduler
    slots = scheduler.slots(model.fleet.serving[model.name])
    return not slots, scheduler.live_jobs / max(slots, 1)


def _splits(settings: Settings) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for name, weights in settings.splits.items():
        aliases = settings.models[name].aliases if name in settings.models else []
        names = [name, *(alias for alias in aliases if not alias.endswith("*"))]
        splits |= dict.fromkeys(names, Split(name, aliases, weights))
    return splits

"""One engine server: its connections, what it can do, and whether it is well."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic

import httpx

from gateway.backends.bugs import report_bug
from gateway.backends.connectors.base import Lease
from gateway.backends.connectors.nixl import NixlPush, pushes
from gateway.backends.description import Description
from gateway.backends.dialects.base import Facts, ProbeFailed
from gateway.backends.dialects.vllm import HIDES_ENGINES, RANK_HEADER, start_time
from gateway.config import BackendSettings, Settings
from gateway.http.client import NoResources, fetch, http_client
from gateway.http.transport import Pool
from gateway.scheduling.types import BackendSpec, Load

# A backend that refuses connections is down at once; one that is only slow, after this many.
FAILED_PROBES = 3
# After this many requests in a row that failed here and succeeded elsewhere, it sits out a while.
STRIKES = 3
SIT_OUT = 5.0
# A backend that is too busy to answer the probes that generate comes up after this long anyway.
FIRST_ANSWERS = 3.0
ASLEEP = "it is asleep"
_PROBES_PER_MODEL_LIST = 10
_USUAL = BackendSpec("")

log = logging.getLogger(__name__)


class Server:
    """With data parallelism there is one for each rank of a listed URL."""

    def __init__(
        self,
        backend: BackendSettings,
        settings: Settings,
        on_change: Callable[["Server"], None],
        on_load: Callable[[str, Load], None],
        rank: int | None = None,
    ) -> None:
        self.label, self.rank = backend.label, rank
        self.name = self.label if rank is None else f"{self.label}-rank{rank}"
        self.probed = self.up = self.on_trial = False
        self.takes_new_sessions = True
        self.problem: str | None = None
        self.load = Load()
        self.went_down_at = -inf
        self._on_change, self._on_load = on_change, on_load
        self._failed_probes = self._strikes = self._probes = 0
        self._start_times: deque[float | None] = deque(maxlen=8)
        self._checking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._probe_now = asyncio.Event()
        self._starved = False
        self._last_bug = ""
        self._connect(backend, settings)
        self._description = Description(
            self.pool, backend, settings, rank, lambda: self._on_change(self)
        )

    def _connect(self, backend: BackendSettings, settings: Settings) -> None:
        self.settings, self._timeouts = backend, settings.timeouts
        key = backend.key or settings.backend_key
        self.pool = Pool(
            backend.url,
            key.get_secret_value() if key else None,
            settings.timeouts.connect,
            {} if self.rank is None else {RANK_HEADER: str(self.rank)},
            settings.backend_tls,
            backend.tls_name,
        )
        self.client = http_client(self.pool, settings.timeouts.probe)

    def reconfigure(self, backend: BackendSettings, settings: Settings) -> None:
        """Running legs keep their connections."""
        self.pool.close()
        self._connect(backend, settings)
        self._description.configure(self.pool, backend, settings)

    @property
    def facts(self) -> Facts:
        return self._description.facts

    @property
    def kv_group(self) -> str:
        # NIXL's mode is not known until it has exported, so the two modes count as one.
        family = self.facts.connector.name.partition("-")[0] if self.facts.connector else "none"
        return f"{family}, {self.settings.kv_group or self.facts.kv_format}"

    @property
    def weights(self) -> dict[str, str]:
        """Of each of its models. An answer may go on only where they are the same."""
        return {model: self.weights_of(model) for model in self.facts.models}

    def weights_of(self, model: str) -> str:
        return self.facts.weights_of(model, self.settings.kv_group)

    async def still_has(self, model: str, weights: str) -> bool:
        """Another server can take over a URL between two probes."""
        try:
            listed = await self._description.listed_now()
        except (ProbeFailed, httpx.HTTPError):
            return False
        if model in listed.models and listed.weights_of(model, self.settings.kv_group) == weights:
            return True
        self._description.expire()
        self._probe_now.set()
        return False

    @property
    def spec(self) -> BackendSpec:
        settings, facts = self.settings, self.facts
        return BackendSpec(
            self.name,
            role=settings.role,
            kv_tokens=facts.kv_tokens,
            chunk_size=settings.chunk_size or facts.chunk_size,
            max_sequences=settings.max_sequences or facts.slots or facts.dialect.slots,
            exports=facts.exports and not facts.opaque,
            imports=facts.imports and not facts.opaque,
            caches_prefixes=facts.caches_prefixes,
            on_trial=self.on_trial,
            kv_group=self.kv_group,
            opaque=facts.opaque,
            knows_max_sequences=bool(settings.max_sequences or facts.slots),
            steps_with=self.label if facts.steps_with_others else "",
            block_size=facts.block_size or _USUAL.block_size,
            offload_tokens=facts.offload_tokens or settings.offload_tokens,
            takes_new_sessions=self.takes_new_sessions,
            decodes_in_prefill=facts.decodes_in_prefill,
        )

    def can_send_kv(self, target: "Server", model: str) -> bool:
        one, other = self.spec, target.spec
        fits = one.exports and other.imports and one.kv_group == other.kv_group
        # One name can be another adapter on each.
        is_same = self.weights.get(model) == target.weights.get(model)
        return fits and is_same and self.up and self is not target

    def exported(self, lease: Lease) -> None:
        """Only a lease shows that NIXL is in push mode."""
        if pushes(lease.params) and not isinstance(self.facts.connector, NixlPush):
            self.facts.connector = NixlPush()
            self._on_change(self)

    def start(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    def close(self) -> None:
        self._on_change, self.up = lambda server: None, False
        for task in (self._watching, self._checking):
            if task:
                task.cancel()
        self._description.expire()
        self.pool.close()

    def check(self) -> asyncio.Task[None]:
        """Probes now. Callers that come together share one probe."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._probe())
        return self._checking

    async def read_models(self) -> None:
        try:
            await self._description.read_models()
        except ProbeFailed:
            self._description.expire()  # The next probe judges it.
        except httpx.HTTPError:
            pass

    def refused_connection(self) -> None:
        """A request could not connect. Waiting for a probe to say so would cost others a try."""
        if self.up and not self.pool.lacks_resources:
            self._failed(f"cannot connect: {self.pool.last_error}", certain=True)

    def served(self) -> None:
        self._strikes = 0

    def failed_a_good_request(self) -> None:
        self._strikes += 1
        if self._strikes >= STRIKES and self.up and not self.on_trial:
            log.warning("%s passes its probes but fails requests; it gets only trials", self.name)
            self._set_on_trial(True)
            asyncio.get_running_loop().call_later(SIT_OUT, self._set_on_trial, False)

    def _set_on_trial(self, on_trial: bool) -> None:
        self.on_trial = on_trial
        self._on_change(self)

    async def _watch(self) -> None:
        while True:
            # Not awaited itself: another caller that is cancelled cancels the shared probe too.
            await asyncio.wait([self.check()])
            self._probe_now.clear()
            try:
                if self.up or self.problem == ASLEEP:
                    await self._refresh()
            except Exception as error:
                self._report(error)
            interval = self._timeouts.probe_interval
            pause = interval if self.up else min(interval, max(interval / 4, 0.25))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._probe_now.wait()

    async def _refresh(self) -> None:
        facts = self.facts
        self._probes += 1
        has_adapters = facts.dialect.one_model and any(
            c.get("parent") for c in facts.models.values()
        )
        if has_adapters or self._probes % _PROBES_PER_MODEL_LIST == 0:
            await self.read_models()
        await self.read_load()

    async def read_load(self) -> None:
        facts = self.facts
        if facts.has_metrics and not facts.opaque and (self.up or self.problem == ASLEEP):
            with suppress(httpx.HTTPError):
                status, text = await fetch(self.pool, "/metrics", self._timeouts.probe)
                if status == 200 and facts is self.facts:
                    self._read_metrics(text.decode(errors="replace"))

    def _read_metrics(self, text: str) -> None:
        facts, started, seen = self.facts, start_time(text), self._start_times
        if started and seen and started != seen[-1] and started in seen:
            log.warning("%s hides several engines; its requests will not be held back", self.name)
            facts.opaque, facts.why_no_transfer, facts.asleep = True, HIDES_ENGINES, False
            return self._on_change(self)
        if started:
            seen.append(started)
        self.load = facts.dialect.load(text, facts)
        self._on_load(self.name, self.load)
        # vLLM tells the size of its tier only after its first step.
        if not facts.offload_tokens and (tokens := facts.dialect.offload_tokens(text, facts)):
            facts.offload_tokens = tokens
            self._on_change(self)
        asleep = facts.dialect.is_asleep(text, facts)
        # It has woken, or was restarted between two probes, perhaps with other flags.
        if asleep != facts.asleep or (started and started != facts.started):
            self._description.expire()
        if asleep:
            self._go_down(ASLEEP)

    async def _probe(self) -> None:
        try:
            path = self.facts.dialect.health_path
            status, _ = await fetch(self.pool, path, self._timeouts.probe)
            if status >= 500:
                raise ProbeFailed(f"{path} answers {status}", certain=status == 503)
            if fresh := self._description.expired:
                # A server that nothing watches is asked only once, so it is waited for.
                await self._description.renew(FIRST_ANSWERS if self._watching else None)
            self._failed_probes, self._starved = 0, False
            if self.facts.asleep:
                self._go_down(ASLEEP)
            elif fresh or not self.up:
                self._come_up()
        except NoResources as error:
            self._could_not_probe(str(error))
        except ProbeFailed as error:
            self._failed(str(error), error.certain)
        except httpx.HTTPError as error:
            self._failed(str(error), certain=not isinstance(error, httpx.TimeoutException))
        except Exception as error:
            self._report(error)
            self._failed(f"its answers could not be read ({type(error).__name__})", certain=False)

    def _come_up(self) -> None:
        facts = self.facts
        if not self.up and (self.rank is not None or len(facts.engines) < 2):
            engine = "an emulator" if facts.emulated else facts.dialect.name
            limit = (
                f"; it is sent no KV because {facts.why_no_import}" if facts.why_no_import else ""
            )
            if facts.why_no_transfer:
                limit = f"; it pins its requests because {facts.why_no_transfer}"
            log.info("%s is up, running %s%s", self.name, engine, limit)
        self.probed = self.up = True
        self.problem, self._strikes = None, 0
        self._on_change(self)

    def _could_not_probe(self, problem: str) -> None:
        """Our own lack says nothing of a backend, so one that is up stays up."""
        if not self.up:
            self._failed(problem, certain=True)
        elif not self._starved:
            self._starved = True
            log.warning("%s cannot be probed, and is taken to be up: %s", self.name, problem)

    def _failed(self, problem: str, certain: bool) -> None:
        self._failed_probes += 1
        if certain or not self.up or self._failed_probes >= FAILED_PROBES:
            self._description.expire()
            self._go_down(problem)

    def _go_down(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s is down, and will be waited for: %s", self.name, problem)
            if self.up:
                self.went_down_at = monotonic()
                self._probe_now.set()
            self.probed, self.up, self.problem, self.load = True, False, problem, Load()
            self._on_change(self)

    def _report(self, error: Exception) -> None:
        """Once, rather than at each probe."""
        if repr(error) != self._last_bug:
            self._last_bug = repr(error)
            report_bug(f"A probe of {self.name} failed", error)

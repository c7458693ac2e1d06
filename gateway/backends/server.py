"""One engine server: its connections, what it can do, and whether it is well."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import httpx

from gateway.backends import vllm
from gateway.backends.client import http_client
from gateway.backends.metrics_text import kv_usage
from gateway.backends.transport import Pool
from gateway.config import BackendSettings, Settings
from gateway.scheduling.types import BackendSpec

# A backend that refuses connections is down at once; one that is only slow, after this many.
FAILED_PROBES = 3
# After this many requests in a row that failed here and succeeded elsewhere, it sits out a while.
STRIKES = 3
SIT_OUT = 5.0
_PROBES_PER_MODEL_LIST = 10

log = logging.getLogger(__name__)


class Server:
    def __init__(
        self,
        backend: BackendSettings,
        settings: Settings,
        on_change: Callable[["Server"], None],
        on_kv_usage: Callable[[str, float], None],
    ) -> None:
        self.name, self.settings = backend.label, backend
        key = settings.backend_key.get_secret_value() if settings.backend_key else None
        self.pool = Pool(backend.url, key, settings.timeouts.connect)
        self.client = http_client(self.pool, settings.timeouts.probe)
        self.facts = vllm.Facts()
        self.probed = self.up = self.on_trial = False
        self.problem: str | None = None
        self._interval = settings.timeouts.probe_interval
        self._on_change, self._on_kv_usage = on_change, on_kv_usage
        self._failed_probes = self._strikes = self._probes = 0
        self._checking: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None

    @property
    def spec(self) -> BackendSpec:
        settings, transfers = self.settings, self.probed and not self.facts.why_no_transfer
        return BackendSpec(
            self.name,
            role=settings.role,
            kv_tokens=self.facts.kv_tokens,
            chunk_size=settings.chunk_size,
            max_sequences=settings.max_sequences,
            exports=transfers and settings.transfer in ("both", "export"),
            imports=transfers and settings.transfer in ("both", "import"),
            caches_prefixes=self.facts.caches_prefixes,
            on_trial=self.on_trial,
        )

    def start(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    def close(self) -> None:
        self._on_change = lambda server: None
        for task in (self._watching, self._checking):
            if task:
                task.cancel()
        self.pool.close()

    def check(self) -> asyncio.Task[None]:
        """Probes now. Callers that come together share one probe."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._probe())
        return self._checking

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
            await self.check()
            if self.up:
                with suppress(httpx.HTTPError, vllm.ProbeFailed):
                    await self._refresh()
            await asyncio.sleep(self._interval if self.up else min(self._interval, 0.25))

    async def _refresh(self) -> None:
        usage = kv_usage((await self.client.get("/metrics")).text)
        if usage is not None:
            self._on_kv_usage(self.name, usage)
        self._probes += 1
        if self._probes % _PROBES_PER_MODEL_LIST == 0:
            # LoRA adapters come and go while the server runs.
            self.facts.models = await vllm.list_models(self.client)
            self._on_change(self)

    async def _probe(self) -> None:
        try:
            status = (await self.client.get("/health")).status_code
            if status >= 500:
                return self._failed(f"/health answers {status}", certain=status == 503)
            if not self.up:
                self.facts = await vllm.discover(self.name, self.client)
        except vllm.ProbeFailed as error:
            return self._failed(str(error), certain=True)
        except httpx.HTTPError as error:
            return self._failed(str(error), certain=not isinstance(error, httpx.TimeoutException))
        self._failed_probes = 0
        if not self.up:
            self.probed = self.up = True
            self.problem, self._strikes = None, 0
            why = self.facts.why_no_transfer
            log.info(
                "%s is up%s", self.name, f"; it pins its requests because {why}" if why else ""
            )
            self._on_change(self)

    def _failed(self, problem: str, certain: bool) -> None:
        self._failed_probes += 1
        if self.up and not certain and self._failed_probes < FAILED_PROBES:
            return
        if problem != self.problem:
            log.warning("%s is down, and will be waited for: %s", self.name, problem)
        self.probed, self.up, self.problem = True, False, problem
        self._on_change(self)

"""What is known of one server. A question that got no clear answer is asked again."""

import asyncio
from collections.abc import Callable
from copy import copy
from math import inf
from time import monotonic

import httpx

from gateway.backends.bugs import report_bug
from gateway.backends.dialects import discover, take_models
from gateway.backends.dialects.base import Facts, Question, list_models
from gateway.config import BackendSettings, Settings
from gateway.http.client import http_client, is_unclear
from gateway.http.transport import Pool

# The pause before asking again starts at the probes' interval, and doubles up to this.
LONGEST_PAUSE = 60.0


class Description:
    def __init__(
        self,
        pool: Pool,
        backend: BackendSettings,
        settings: Settings,
        rank: int | None,
        on_change: Callable[[], None],
    ) -> None:
        self.facts = Facts()
        self._rank, self._on_change = rank, on_change
        self._backend, self._named = backend, set(settings.models)
        self._good_until, self._expiries, self._pause = -inf, 0, 0.0
        self._asking: list[asyncio.Task[None]] = []
        self._listing = asyncio.Lock()
        self.configure(pool, backend, settings)

    def configure(self, pool: Pool, backend: BackendSettings, settings: Settings) -> None:
        if (backend, set(settings.models)) != (self._backend, self._named):
            self.expire()
        self._pool, self._backend, self._timeouts = pool, backend, settings.timeouts
        self._client, self._named = http_client(pool, settings.timeouts.probe), set(settings.models)

    @property
    def expired(self) -> bool:
        return monotonic() > self._good_until

    def expire(self) -> None:
        """The facts stand until the next probe renews them."""
        self._good_until, self._expiries = -inf, self._expiries + 1
        while self._asking:
            self._asking.pop().cancel()

    async def renew(self, patience: float | None) -> None:
        """Waits that long for the answers to `Facts.questions`. Raises as `discover` does."""
        self.expire()
        expiries, statuses = self._expiries, list[int]()

        async def note(response: httpx.Response) -> None:
            statuses.append(response.status_code)

        client = http_client(self._pool, self._timeouts.probe)
        client.event_hooks = {"response": [note]}
        facts = await discover(client, self._backend, self._rank, self._named)
        facts.address = self._pool.address
        same_process = facts.started and facts.started == self.facts.started
        if same_process and facts.questions and self.facts.questions:
            facts.continuation = self.facts.continuation
        if facts.questions and not facts.asleep:
            await asyncio.wait([self._ask(q, facts) for q in facts.questions], timeout=patience)
        self.facts = facts
        self._pause = self._longer(self._pause) if any(map(is_unclear, statuses)) else 0.0
        if expiries == self._expiries:
            self._good_until = monotonic() + (self._pause or inf)

    async def read_models(self) -> None:
        """Adapters come and go while a server runs. Raises as `list_models` does."""
        async with self._listing:  # An older list must not replace a newer one.
            listed, facts = await self.listed_now(), self.facts
            if listed.identity != facts.identity:
                return self.expire()
            changed = _roots(listed) != _roots(facts)
            facts.models, facts.withheld = listed.models, listed.withheld
            if changed:
                self._on_change()

    async def listed_now(self) -> Facts:
        """A copy of the facts, with its models and weights read again."""
        cards, listed = await list_models(self._client), copy(self.facts)
        await take_models(self._client, listed, cards, self._named)
        return listed

    def _ask(self, question: Question, facts: Facts) -> asyncio.Future[None]:
        """Goes on until the answer is clear. What it returns ends with the first try."""
        tried = asyncio.get_running_loop().create_future()

        async def keep_asking() -> None:
            pause = 0.0
            while not await self._try(question, facts):
                tried.cancel()
                await asyncio.sleep(pause := self._longer(pause))

        self._asking.append(asyncio.create_task(keep_asking()))
        self._asking[-1].add_done_callback(lambda _: tried.cancel())
        return tried

    async def _try(self, question: Question, facts: Facts) -> bool:
        before = copy(facts)
        try:
            answered = await question(self._client, facts)
            if facts is self.facts and facts != before:
                self._on_change()
            return answered
        except httpx.HTTPError:
            return False
        except Exception as error:
            report_bug(f"A probe of {self._backend.label} failed", error)
            return False

    def _longer(self, pause: float) -> float:
        return min(max(2 * pause, self._timeouts.probe_interval), LONGEST_PAUSE)


def _roots(facts: Facts) -> dict[str, object]:
    """An adapter can be loaded again from another path."""
    return {name: card.get("root") for name, card in facts.models.items()}

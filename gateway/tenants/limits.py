"""Holds tenants and keys to their limits on requests, tokens and streams, across replicas."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from math import floor
from time import monotonic

from gateway.errors import Refusal
from gateway.state.base import PATIENCE, Store
from gateway.state.quota import STREAM_SECONDS, Balance, Quotas, Spend
from gateway.tenants.keys import Key, Limits

VOUCH_SECONDS = STREAM_SECONDS / 4


@dataclass(slots=True)
class Pass:
    """One request, admitted to one account. It has to be given back."""

    # TENANT, or TENANT/KEY.
    account: str
    limits: Limits
    stream: str
    tokens: int
    balance: Balance


class Limiter:
    def __init__(self, store: Store, replica: str, replicas: Callable[[], int]) -> None:
        self._store, self._replica, self._replicas = store, replica, replicas
        # This replica's own share, which it goes by when the store cannot be asked.
        self._own = Quotas()
        self._out: dict[str, Pass] = {}
        self._numbers = count()

    async def admit(self, key: Key, tokens: int, is_stream: bool = True) -> list[Pass]:
        """Raises a 429. The key is asked first, so what it refuses costs its tenant nothing."""
        for _, (_, most, _) in key.accounts:
            if tokens > most > 0:
                message = f"This prompt's {tokens} tokens are over the limit of {most} a minute."
                never = {"x-should-retry": "false"}
                raise Refusal(429, message, "rate_limit_exceeded", headers=never)
        passes: list[Pass] = []
        try:
            for account, (requests, most, streams) in key.accounts:
                limits = requests, most, streams * is_stream
                passes.append(await self._admit(account, limits, tokens))
        except Refusal:
            self.release(passes, 0)
            raise
        return passes

    def release(self, passes: Sequence[Pass], tokens_used: int) -> None:
        """Settles the difference between what was used and what was charged at first."""
        for ticket in passes:
            if self._out.pop(ticket.stream, None):
                owed = tokens_used - ticket.tokens
                spend = Spend("end", ticket.account, ticket.limits, [ticket.stream], owed)
                self._store.spend(spend)
                self._spend_own(spend)

    async def balance(self, account: str, limits: Limits) -> Balance:
        """It spends nothing."""
        spend = Spend("vouch", account, limits, [])
        if shared := await self._ask(spend):
            return shared
        own, replicas = self._spend_own(spend), self._replicas()
        return Balance("", own.requests * replicas, own.tokens * replicas)

    async def _ask(self, spend: Spend) -> Balance | None:
        asked = self._store.spend(spend)
        if not asked.done():
            await asyncio.wait([asked], timeout=PATIENCE)
        return asked.result() if asked.done() else None

    async def _admit(self, account: str, limits: Limits, tokens: int) -> Pass:
        stream = f"{self._replica}:{next(self._numbers)}"
        spend = Spend("admit", account, limits, [stream], tokens)
        shared = await self._ask(spend)
        balance = shared if shared and shared.exceeded else self._spend_own(spend)
        ticket = Pass(account, limits, stream, tokens, shared or balance)
        if ticket.balance.exceeded:
            if shared is None:  # The store may yet admit it.
                self._store.spend(Spend("end", account, limits, [stream]))
            raise _refusal(ticket)
        self._out[stream] = ticket
        return ticket

    def vouch_for_streams(self) -> None:
        """To be called every `VOUCH_SECONDS`."""
        spends: dict[str, Spend] = {}
        for stream, ticket in self._out.items():
            if ticket.limits[2]:
                empty = Spend("vouch", ticket.account, ticket.limits, [])
                spends.setdefault(ticket.account, empty).streams.append(stream)
        for spend in spends.values():
            self._store.spend(spend)
            self._spend_own(spend)

    def _spend_own(self, spend: Spend) -> Balance:
        return self._own.spend(spend, monotonic(), 1 / self._replicas())


def limit_headers(passes: Sequence[Pass]) -> dict[str, str]:
    """Where a key and its tenant both have a limit, they tell of the one with less left."""
    headers = {}
    for index, kind in enumerate(("requests", "tokens")):
        found = [(getattr(p.balance, kind), p.limits[index]) for p in passes if p.limits[index]]
        if found:
            left, limit = min(found)
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(floor(left), 0))
            headers[f"x-ratelimit-reset-{kind}"] = f"{round(60 * (limit - left) / limit, 3):g}s"
    return headers


def _refusal(ticket: Pass) -> Refusal:
    (requests, tokens, streams), balance = ticket.limits, ticket.balance
    if balance.exceeded == "streams":
        limit, wait = f"{streams} requests at a time", 1.0
    elif balance.exceeded == "tokens":
        limit, wait = f"{tokens} tokens a minute", 60 * (ticket.tokens - balance.tokens) / tokens
    else:
        limit, wait = f"{requests} requests a minute", 60 * (1 - balance.requests) / requests
    message = f"Rate limit reached for {ticket.account}: {limit}."
    return Refusal(429, message, "rate_limit_exceeded", None, wait, limit_headers([ticket]))

"""A tenant's or a key's allowance: two buckets that refill over a minute, and a count of streams.

`quota.lua` does the same inside Redis.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

# A stream whose replica has not vouched for it for this long has died with that replica.
STREAM_SECONDS = 6.0


class Spend(msgspec.Struct, array_like=True):
    # Admit a request if it fits; charge for its answer and end it; or vouch for live streams.
    action: Literal["admit", "end", "vouch"]
    account: str
    # Requests a minute, tokens a minute, and streams. 0 means no limit.
    limits: tuple[float, float, int]
    streams: list[str]
    tokens: int = 0


class Balance(msgspec.Struct, array_like=True):
    # The limit that refused the request, if any.
    exceeded: Literal["", "requests", "tokens", "streams"]
    requests: float
    tokens: float


@dataclass(slots=True)
class _Account:
    requests: float
    tokens: float
    updated: float
    streams: dict[str, float] = field(default_factory=dict)


class Quotas:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}

    def spend(self, spend: Spend, now: float, share: float = 1.0) -> Balance:
        """With a `share`, it keeps to that part of each limit."""
        most_requests, most_tokens, most_streams = (limit * share for limit in spend.limits)
        account = self._refilled(spend.account, most_requests, most_tokens, now)
        exceeded: Literal["", "requests", "tokens", "streams"] = ""
        if spend.action == "admit":
            if most_streams and len(account.streams) + 1 > max(most_streams, 1):
                account.streams = {s: end for s, end in account.streams.items() if end > now}
                exceeded = "streams" if len(account.streams) + 1 > max(most_streams, 1) else ""
            # What is larger than a whole share passes when the bucket is full, and leaves a debt.
            if most_tokens and account.tokens < min(spend.tokens, most_tokens):
                exceeded = "tokens"
            if most_requests and account.requests < min(1, most_requests):
                exceeded = "requests"
        if not exceeded:
            account.requests -= spend.action == "admit" and most_requests > 0
            account.tokens -= spend.tokens if most_tokens else 0
            for stream in spend.streams if most_streams else ():
                if spend.action == "end":
                    account.streams.pop(stream, None)
                else:
                    account.streams[stream] = now + STREAM_SECONDS
        return Balance(exceeded, account.requests, account.tokens)

    def _refilled(self, name: str, requests: float, tokens: float, now: float) -> _Account:
        account = self._accounts.setdefault(name, _Account(requests, tokens, now))
        minutes, account.updated = (now - account.updated) / 60, now
        account.requests = min(account.requests + minutes * requests, requests)
        account.tokens = min(account.tokens + minutes * tokens, tokens)
        return account

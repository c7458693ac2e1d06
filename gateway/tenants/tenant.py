"""What one tenant may ask for."""

from dataclasses import dataclass, replace
from hashlib import sha256
from math import floor
from typing import Any

from gateway.config.tenants import TenantSettings
from gateway.scheduling.types import Slo


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    settings: TenantSettings
    # The prefix cache that it uses. Empty when everyone shares one.
    cache: str

    def may_use(self, *names: str) -> bool:
        """`names` are a model's own and its aliases."""
        allowed = self.settings.models
        return allowed is None or any(name in allowed for name in names)

    def within_bounds(self, slo: Slo) -> Slo:
        """An SLO that is tighter than it may ask for is loosened, not refused."""
        tightest = self.settings.tightest
        if slo.ttft >= tightest.ttft and slo.tpot >= tightest.tpot:
            return slo
        return replace(slo, ttft=max(slo.ttft, tightest.ttft), tpot=max(slo.tpot, tightest.tpot))

    def weighed(self, tokens: int, cached: int) -> int:
        """What those tokens count for against a limit, if that many of them were cached."""
        return tokens - floor(min(cached, tokens) * (1 - self.settings.cached_token_weight))

    def salt(self, own: Any) -> str:
        """A client's own salt divides its tenant's cache further, and can never leave it."""
        return sha256(ascii((self.cache, own)).encode()).hexdigest()

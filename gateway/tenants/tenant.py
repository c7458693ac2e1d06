"""What one tenant may ask for."""

from dataclasses import dataclass, replace
from hashlib import sha256
from math import floor
from typing import Any

from gateway.config.tenants import TenantSettings
from gateway.errors import Refusal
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

    def within_bounds(self, slo: Slo, of_its_class: Slo, asked_by: str) -> Slo:
        """An SLO that is tighter than it may ask for is loosened, not refused."""
        ttft, tpot = self.settings.tightest.ttft, self.settings.tightest.tpot
        if allowed := self.settings.classes:
            if slo.name not in allowed:
                message = f"This key may use only these classes: {', '.join(allowed)}."
                raise Refusal(403, message, "class_not_allowed", asked_by)
            # Or a header could make any class of an allowed one.
            ttft, tpot = max(ttft, of_its_class.ttft), max(tpot, of_its_class.tpot)
            if slo is not of_its_class:
                auto_ttft, auto_tpot = of_its_class.auto_ttft, of_its_class.auto_tpot
                slo = replace(slo, auto_ttft=auto_ttft, auto_tpot=auto_tpot)
        if slo.ttft >= ttft and slo.tpot >= tpot:
            return slo
        return replace(slo, ttft=max(slo.ttft, ttft), tpot=max(slo.tpot, tpot))

    def weighed(self, tokens: int, cached: int) -> int:
        """What those tokens count for against a limit, if that many of them were cached."""
        return tokens - floor(min(cached, tokens) * (1 - self.settings.cached_token_weight))

    def salt(self, own: Any) -> str:
        """A client's own salt divides its tenant's cache further, and can never leave it."""
        return sha256(ascii((self.cache, own)).encode()).hexdigest()

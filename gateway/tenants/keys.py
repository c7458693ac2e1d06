"""Finds a request's key, and so its tenant."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hmac import compare_digest

from gateway.config import Settings
from gateway.config.settings import DEFAULT_TENANT
from gateway.config.tenants import Allowance, KeySettings, TenantSettings, in_full
from gateway.config.values import hash_key
from gateway.errors import Refusal
from gateway.telemetry.metrics import Metrics
from gateway.tenants.tenant import Tenant

# Keys that a reload took away, and whose calls are still counted.
MOST_REMOVED = 4096
_FINGERPRINT = len("sha256:") + 8

# Requests a minute, tokens a minute, and streams. 0 means no limit.
Limits = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class Key:
    tenant: Tenant
    # Empty if it has none. Only this goes into metrics.
    name: str = ""
    # Its name, or else the start of its hash. `None` when no key is required.
    shown: str | None = None
    revoked: bool = False
    # The accounts that its calls are charged to, with their limits: its own, then its tenant's.
    accounts: tuple[tuple[str, Limits], ...] = ()


class Keys:
    """Only hashes are compared, so the time that it takes says nothing of any key."""

    def __init__(self, settings: Settings, metrics: Metrics, before: "Keys | None" = None) -> None:
        caches = settings.caches()
        listed = {DEFAULT_TENANT: TenantSettings.model_construct(keys=settings.api_keys)}
        listed |= settings.tenants
        # A tenant that a reload removes leaves its prefixes and its responses on the backends.
        self._caches: set[str] = {*caches.values(), *(before._caches if before else ())}
        self._names: set[str] = {*caches, *(before._names if before else ())}
        apart = len(self._caches) > 1
        self.tenants = tenants = [Tenant(n, listed[n], caches[n] if apart else "") for n in caches]
        keys = {k.hash: _key(t, k) for t in tenants for k in map(in_full, t.settings.keys)}
        self._anyone = None if keys else Key(tenants[0])
        removed = [(h, k) for h, k in before._by_hash.items() if h not in keys] if before else []
        self._by_hash: dict[str, Key] = {
            hashed: replace(key, revoked=True) for hashed, key in removed[-MOST_REMOVED:]
        } | keys
        valid = [self._anyone] if self._anyone else [k for k in keys.values() if not k.revoked]
        self._as_shown = {(key.tenant.name, key.shown): key for key in valid}
        self._admin, self._metrics = settings.admin_key, metrics
        readers = settings.admin_key, settings.metrics_key
        self._readers_of_names = {key.get_secret_value() for key in readers if key}
        # A series that first appears at 1 shows no increase.
        for key in self._by_hash.values():
            self._count(key, 0)

    @property
    def has_several_tenants(self) -> bool:
        """Those that it has had since it started count too."""
        return len(self._names) > 1

    def find(self, headers: Mapping[str, str]) -> Key:
        """Counts the call. A revoked key's holder is told no more than a stranger is."""
        if self._anyone:
            return self._anyone
        revoked = None
        for offered in _offered(headers):
            if (key := self._by_hash.get(offered)) and not key.revoked:
                self._count(key, 1)
                return key
            revoked = revoked or key
        if revoked:
            self._count(revoked, 1)
        raise _wrong_key()

    def shown_as(self, tenant: str, shown: str | None) -> Key | None:
        """For work that outlives its call, and must not keep the key itself."""
        return self._as_shown.get((tenant, shown))

    def is_one(self, text: str) -> bool:
        hashed = hash_key(text.strip().encode())
        return hashed in self._by_hash or hashed in self._readers_of_names

    def may_see_names(self, headers: Mapping[str, str]) -> bool:
        """With no client keys there are no names to keep."""
        return bool(self._anyone) or not self._readers_of_names.isdisjoint(_offered(headers))

    def require_admin(self, headers: Mapping[str, str]) -> None:
        if self._admin is None:
            raise Refusal(404, "The admin routes are off; --admin-key turns them on.", "not_found")
        wanted = self._admin.get_secret_value()
        if not any(compare_digest(offered, wanted) for offered in _offered(headers)):
            raise _wrong_key()

    def _count(self, key: Key, calls: int) -> None:
        status = "revoked" if key.revoked else "valid"
        self._metrics.tally[self._metrics.key_calls, key.tenant.name, key.name, status] += calls


def _key(tenant: Tenant, given: KeySettings) -> Key:
    shown = given.name or given.hash[:_FINGERPRINT]
    accounts = (
        (f"{tenant.name}/{shown}", _limits(given, tenant.settings.per_key)),
        (tenant.name, _limits(tenant.settings, Allowance())),
    )
    limited = tuple(account for account in accounts if any(account[1]))
    return Key(tenant, given.name or "", shown, given.revoked, limited)


def _limits(own: Allowance, otherwise: Allowance) -> Limits:
    return (
        own.requests_per_minute or otherwise.requests_per_minute or 0,
        own.tokens_per_minute or otherwise.tokens_per_minute or 0,
        own.streams or otherwise.streams or 0,
    )


def _offered(headers: Mapping[str, str]) -> list[str]:
    """As OpenAI's clients send it, or as Anthropic's do."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [hash_key(key.strip().encode("latin-1")) for key in keys if key]


def _wrong_key() -> Refusal:
    return Refusal(401, "The API key is missing or wrong.", "invalid_api_key")

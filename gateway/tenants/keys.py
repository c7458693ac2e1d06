"""Finds a request's tenant by its key."""

from collections.abc import Mapping
from hmac import compare_digest

from gateway.config import Settings
from gateway.config.settings import DEFAULT_TENANT, TenantSettings
from gateway.config.values import hash_key
from gateway.errors import Refusal
from gateway.tenants.tenant import Tenant


class Keys:
    """Only hashes are compared, so the time that it takes says nothing of any key."""

    def __init__(self, settings: Settings) -> None:
        listed = dict(settings.tenants)
        if settings.api_keys or not listed:
            listed[DEFAULT_TENANT] = TenantSettings.model_construct(keys=settings.api_keys)
        caches = {name: given.cache or name for name, given in listed.items()}
        apart = len(set(caches.values())) > 1
        tenants = [Tenant(name, listed[name], caches[name] if apart else "") for name in listed]
        self._by_hash = {k.get_secret_value(): t for t in tenants for k in t.settings.keys}
        self._anyone = None if self._by_hash else tenants[0]
        self._admin, self._tenants = settings.admin_key, len(tenants)

    def __len__(self) -> int:
        return self._tenants

    def tenant(self, headers: Mapping[str, str]) -> Tenant:
        if self._anyone:
            return self._anyone
        for offered in _offered(headers):
            if tenant := self._by_hash.get(offered):
                return tenant
        raise _wrong_key()

    def require_admin(self, headers: Mapping[str, str]) -> None:
        if self._admin is None:
            raise Refusal(404, "The admin routes are off; --admin-key turns them on.", "not_found")
        wanted = self._admin.get_secret_value()
        if not any(compare_digest(offered, wanted) for offered in _offered(headers)):
            raise _wrong_key()


def _offered(headers: Mapping[str, str]) -> list[str]:
    """As OpenAI's clients send it, or as Anthropic's do."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [hash_key(key.strip().encode("latin-1")) for key in keys if key]


def _wrong_key() -> Refusal:
    return Refusal(401, "The API key is missing or wrong.", "invalid_api_key")

"""Nothing is open by accident, and no tenant is refused for the sake of another's cache."""

from urllib.parse import urlsplit

from gateway.apis import CHAT
from gateway.backends.salts import own_cache
from gateway.config import Settings
from gateway.config.values import is_loopback
from gateway.doctor.findings import Finding
from gateway.doctor.reached import Reached
from gateway.errors import Refusal

_GIVE_A_KEY = "Give --api-key, or list tenants."


async def check(settings: Settings, fleets: list[list[Reached]]) -> list[Finding]:
    findings = _doors(settings)
    for reached, *_ in fleets:
        findings += await _caches(settings, reached)
    return findings


def _doors(settings: Settings) -> list[Finding]:
    findings = []
    if settings.is_open_to_anyone and settings.no_auth:
        detail = "it listens beyond loopback, and --no-auth lets anyone in"
        findings.append(Finding("warning", "exposure", settings.host, detail, _GIVE_A_KEY))
    elif settings.is_open_to_anyone:
        detail = "it listens beyond loopback with no key, so it will not start"
        fix = f"{_GIVE_A_KEY} To serve anyone who can connect, give --no-auth."
        findings.append(Finding("failed", "exposure", settings.host, detail, fix))
    has_names = settings.tenants or any(key.name for key in settings.client_keys())
    if has_names and not settings.metrics_key:
        detail = "it shows the names of tenants and keys only to the admin key"
        fix = "For figures by tenant or key, set --metrics-key, and have Prometheus send it."
        findings.append(Finding("warning", "exposure", "/metrics", detail, fix))
    if settings.redis and _is_unguarded(settings.redis.get_secret_value()):
        detail = "it has no password, and whoever can write to it can do what the admin can"
        fix = "Start it with --requirepass, and put that in the URL: redis://:PASSWORD@HOST."
        findings.append(Finding("warning", "exposure", "--redis", detail, fix))
    return findings


def _is_unguarded(redis: str) -> bool:
    url = urlsplit(redis)
    is_local = url.scheme == "unix" or is_loopback(url.hostname or "")
    return not (is_local or url.password or "password=" in url.query or "certfile=" in url.query)


async def _caches(settings: Settings, reached: Reached) -> list[Finding]:
    model = reached.model
    names = _with_aliases(settings, model)
    for split in [name for name, weights in settings.splits.items() if names & weights.keys()]:
        names |= _with_aliases(settings, split)
    allowed = {name: tenant.models for name, tenant in settings.tenants.items()}
    caches = {
        cache
        for tenant, cache in settings.caches().items()
        if (models := allowed.get(tenant)) is None or names.intersection(models)
    }
    if len(caches) < 2:
        return []
    try:
        if await own_cache(reached.server, model, CHAT.path, "salt") is not None:
            return []
    except Refusal:
        return [Finding("skipped", "exposure", model, "the probe for a cache salt got no answer")]
    detail = "its engine cannot keep tenants' prefix caches apart, so their requests will get 403"
    fix = "Give tenants that trust each other one `cache`, and keep others off it with `models`."
    return [Finding("failed", "exposure", model, detail, fix)]


def _with_aliases(settings: Settings, name: str) -> set[str]:
    return {name, *(settings.models[name].aliases if name in settings.models else ())}

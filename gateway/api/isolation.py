"""Keeps one tenant's requests from what another's have left on a backend, or refuses them."""

import asyncio

from gateway.api.multipart import MultipartBody
from gateway.api.shared import ApiState
from gateway.apis.body import Body
from gateway.backends.legs import Json
from gateway.backends.salts import own_cache
from gateway.errors import Refusal, no_backend
from gateway.live.catalog import ServedModel
from gateway.prompts.scoping import scope_ids
from gateway.prompts.threads import off_the_loop
from gateway.tenants.tenant import Tenant


async def keep_ids_apart(api: ApiState, body: Body | MultipartBody, tenant: Tenant) -> None:
    """Even tenants that share a prefix cache must not be answered about each other's media."""
    if api.keys.has_several_tenants and isinstance(body, Body):
        await off_the_loop(lambda: scope_ids(body, tenant.name), body.size)


async def keep_cache_apart(
    api: ApiState, route: str, body: Body | MultipartBody, tenant: Tenant, model: ServedModel
) -> None:
    fields = await cache_fields(api, route, tenant, model, body.get("cache_salt"))
    if fields is None:
        message = (
            f"On {route}, this model's engine cannot keep one tenant's prefix cache from "
            "another's. Its tenants need the same `cache` in the gateway's config."
        )
        raise Refusal(403, message, "route_not_allowed")
    for name, value in fields.items():
        body.set(name, value)


async def cache_fields(
    api: ApiState, route: str, tenant: Tenant, model: ServedModel, own_salt: object = None
) -> Json | None:
    """`None` if no field would keep the tenant's cache apart, and another may use the model."""
    if not tenant.cache:
        return {}
    salt, servers = tenant.salt(own_salt), api.services.cluster.servers
    if not model.hides_engines and (fields := model.dialect.own_cache(model.card, route, salt)):
        return fields
    if not (serving := [servers[name] for name in model.fleet.serving[model.name]]):
        raise no_backend()
    asked = [server for server in serving if server.up] or serving
    found = await asyncio.gather(*(own_cache(each, model.name, route, salt) for each in asked))
    if None not in found:
        return {name: value for each in found for name, value in (each or {}).items()}
    names = [model.name, *model.aliases]
    names += [name for split in model.splits for name in (split.name, *split.aliases)]
    users = [each for each in api.keys.tenants if each.may_use(*names)]
    return {} if all(each.cache == tenant.cache for each in users) else None

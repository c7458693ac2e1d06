"""Finds a stored response for a request that reads it or continues it."""

from gateway.api.shared import ApiState
from gateway.apis.body import Body
from gateway.errors import Refusal
from gateway.live.catalog import ServedModel
from gateway.state.responses import Stored
from gateway.tenants.tenant import Tenant

_NOT_STORED = "No response with that id is stored."


async def find_stored(api: ApiState, response_id: str, tenant: Tenant) -> Stored:
    stored = await api.services.responses.find(response_id)
    if stored is None:
        _require_store(api)
    if not (stored and stored.tenant == tenant.name) or (
        stored.backend not in api.services.cluster.servers
    ):
        raise Refusal(404, _NOT_STORED, "not_found")
    return stored


async def follow_chain(
    api: ApiState, tenant: Tenant, body: Body, asked_for: str | None, model: ServedModel
) -> tuple[Stored | None, ServedModel]:
    """The response that the request continues, and the model on the backend that has it."""
    cluster = api.services.cluster
    stored = await api.services.responses.find(str(body.get(body.api.previous_field)))
    # With several tenants, an id that we cannot place could be another's.
    may_try = stored is None and not api.keys.has_several_tenants
    if stored is None and not (may_try and len(cluster.servers) == 1):
        _require_store(api)
    if may_try:
        return None, model
    if not (stored and stored.tenant == tenant.name):
        raise _not_stored(_NOT_STORED)
    if stored.aborted:
        raise _not_stored("That response failed, so it cannot be continued.")
    # An alias may have been pointed elsewhere since.
    name = model.name if asked_for == model.name else stored.model
    for served in cluster.catalog.by_name.get(name, ()):
        if served.name == name and stored.backend in served.fleet.serving[name]:
            if name != model.name:
                body.model = name
                body.set("model", name)
            return stored, served
    raise _not_stored(
        "The backend that stored that response has left, or does not serve this model."
    )


def _require_store(api: ApiState) -> None:
    """A 404 would make a client give up a conversation that is still there."""
    if api.services.responses.may_miss_some:
        message = "Where that response is stored cannot be looked up now."
        raise Refusal(503, message, "state_degraded", retry_after=2)


def _not_stored(message: str) -> Refusal:
    return Refusal(404, message, "previous_response_not_found", "previous_response_id")

"""Gives every replica the same secret for the request log's ids: the eldest one's."""

from gateway.state.base import Store
from gateway.telemetry.opaque import OpaqueIds

_KEY, _KEPT_SECONDS = "log_secret", 24 * 3600.0


async def agree_on_secret(store: Store, ids: OpaqueIds) -> None:
    """To be called each second. One that was overwritten in a race is put back by its holders."""
    stored = await store.get(_KEY)
    if stored and len(stored) == len(ids.secret) and stored <= ids.secret:
        ids.secret = stored
    else:
        store.put(_KEY, ids.secret, _KEPT_SECONDS)

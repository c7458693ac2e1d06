"""Which backend keeps each stored response, and whose it is. Version 1."""

from hashlib import sha256

import msgspec

from gateway.scheduling.job import Job
from gateway.state.base import Store
from gateway.state.memory import MemoryStore

KEPT_SECONDS = 24 * 3600.0


class Stored(msgspec.Struct, kw_only=True):
    version: int = 1
    backend: str
    tenant: str
    model: str
    # Its prompt and its answer, which a request that continues it carries unseen.
    tokens: int


class StoredResponses:
    def __init__(self, store: Store) -> None:
        # Our own are also kept here, so that they outlive a failure of Redis.
        self._stores: list[Store] = [MemoryStore(), store] if store.shared else [store]

    def remember(self, response_id: str, job: Job) -> None:
        stored = Stored(backend=job.backend, tenant=job.tenant, model=job.model, tokens=job.context)
        for store in self._stores:
            store.put(_key(response_id), msgspec.json.encode(stored), KEPT_SECONDS)

    async def find(self, response_id: str, tenant: str) -> Stored | None:
        for store in self._stores:
            if value := await store.get(_key(response_id)):
                try:
                    stored = msgspec.json.decode(value, type=Stored)
                except msgspec.DecodeError:
                    return None
                return stored if stored.tenant == tenant else None
        return None


def _key(response_id: str) -> str:
    # The id is all that it takes to read the response from its backend.
    return f"response:{sha256(response_id.encode(errors='replace')).hexdigest()[:32]}"

"""Which backend keeps each stored response, and whose it is. Version 1."""

import asyncio
from hashlib import sha256

import msgspec

from gateway.state.base import Store
from gateway.state.memory import MemoryStore

KEPT_SECONDS = 24 * 3600.0
_SAVED_AT_ONCE = 2000


class Stored(msgspec.Struct, kw_only=True):
    version: int = 1
    backend: str
    tenant: str
    model: str
    # Its prompt and its answer, which a request that continues it carries unseen.
    tokens: int
    # We asked for its token ids, which its client did not.
    hides_ids: bool = False
    background: bool = False
    # Its backend calls it completed, but had cut it short.
    aborted: bool = False


class StoredResponses:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Our own are also kept here, so that they outlive a failure of Redis.
        self._own = MemoryStore()
        self._unsaved: list[str] = []
        self._was_degraded = False

    @property
    def is_shared(self) -> bool:
        return self._store.shared

    @property
    def may_miss_some(self) -> bool:
        return self._store.degraded

    def remember(self, response_id: str, stored: Stored) -> None:
        key, value = _key(response_id), msgspec.json.encode(stored)
        self._own.put(key, value, KEPT_SECONDS)
        if self.is_shared:
            self._store.put(key, value, KEPT_SECONDS)

    def written(self, response_id: str) -> asyncio.Future[bytes | None]:
        """Done once other replicas can find it, or once the store has failed."""
        return self._store.get(_key(response_id))

    async def find(self, response_id: str) -> Stored | None:
        key = _key(response_id)
        value = await self._own.get(key) or await self._store.get(key)
        try:
            return msgspec.json.decode(value, type=Stored) if value else None
        except msgspec.DecodeError:
            return None

    def save_again(self) -> None:
        """To be called often. A Redis that was away has missed some, or has lost them all."""
        if self._was_degraded and not self._store.degraded:
            self._unsaved = self._own.keys()
        self._was_degraded = self._store.degraded
        for _ in range(min(len(self._unsaved), _SAVED_AT_ONCE)):
            self._own.copy_to(self._store, self._unsaved.pop())


def _key(response_id: str) -> str:
    # The id is all that it takes to read the response from its backend.
    return f"response:{sha256(response_id.encode(errors='replace')).hexdigest()[:32]}"

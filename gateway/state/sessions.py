"""Which of a split's models each session is on. Version 1: the value is that model's name."""

from gateway.state.base import Store
from gateway.state.memory import MemoryStore

# After its last turn.
KEPT_SECONDS = 3600.0


class SessionModels:
    def __init__(self, store: Store) -> None:
        # Our own are also kept here, so that they outlive a failure of Redis.
        self._store, self._own = store, MemoryStore()

    def remember(self, session: bytes, model: str) -> None:
        self._own.put(_key(session), model.encode(), KEPT_SECONDS)
        if self._store.shared:
            self._store.put(_key(session), model.encode(), KEPT_SECONDS)

    async def find(self, session: bytes) -> str | None:
        """The shared record comes first, since another replica may have had to move it."""
        value = await self._store.get(_key(session)) or await self._own.get(_key(session))
        return value.decode(errors="replace") if value else None


def _key(session: bytes) -> str:
    return f"split:{session[:16].hex()}"

"""The narrow seam between the gateway and wherever its shared state is kept."""

from asyncio import Future
from collections.abc import Callable
from typing import Protocol

from gateway.state.quota import Balance, Spend

# No request waits longer than this for its allowance, nor at all while the store is so far behind.
PATIENCE = 0.1


class Store(Protocol):
    """No method raises. Commands take effect in the order in which they are given."""

    degraded: bool
    # Whether other replicas can reach it.
    shared: bool

    async def run(self, on_message: Callable[[bytes], object]) -> None:
        """Keeps its connections up until it is cancelled. A sender hears its own messages."""

    def broadcast(self, message: bytes) -> None: ...

    def put(self, key: str, value: bytes, seconds: float) -> None: ...

    def delete(self, key: str) -> None: ...

    def get(self, key: str) -> Future[bytes | None]: ...

    def spend(self, spend: Spend) -> Future[Balance | None]:
        """`None` if the store cannot say."""

    async def close(self) -> None: ...

"""The store of a gateway that has no Redis."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from gateway.state.base import Store
from gateway.state.quota import Balance, Quotas, Spend

# Of each kind, so that a flood of one does not push out another.
MAX_KEYS = 200_000

Value = TypeVar("Value")


def ready(value: Value) -> asyncio.Future[Value]:
    future: asyncio.Future[Value] = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future


class MemoryStore:
    degraded = shared = False

    def __init__(self) -> None:
        self._kinds = defaultdict[str, OrderedDict[str, tuple[bytes, float]]](OrderedDict)
        self._quotas = Quotas()

    async def run(self, on_message: Callable[[bytes], object]) -> None:
        """There is nobody to hear from."""

    def broadcast(self, message: bytes) -> None:
        """There is nobody to tell."""

    def put(self, key: str, value: bytes, seconds: float) -> None:
        values = self._beside(key)
        values[key] = value, monotonic() + seconds
        values.move_to_end(key)
        if len(values) > MAX_KEYS:
            values.popitem(last=False)

    def delete(self, key: str) -> None:
        self._beside(key).pop(key, None)

    def get(self, key: str) -> asyncio.Future[bytes | None]:
        value, expires = self._beside(key).get(key, (None, 0.0))
        return ready(value if expires > monotonic() else None)

    def keys(self) -> list[str]:
        """The oldest of each kind first."""
        return [key for values in self._kinds.values() for key in values]

    def copy_to(self, other: Store, key: str) -> None:
        value, expires = self._beside(key).get(key, (b"", 0.0))
        if (seconds := expires - monotonic()) > 1:
            other.put(key, value, seconds)

    def spend(self, spend: Spend) -> asyncio.Future[Balance | None]:
        return ready(self._quotas.spend(spend, monotonic()))

    async def close(self) -> None:
        self._kinds.clear()

    def _beside(self, key: str) -> OrderedDict[str, tuple[bytes, float]]:
        return self._kinds[key.partition(":")[0]]

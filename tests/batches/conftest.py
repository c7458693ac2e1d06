import asyncio
import time

import pytest

from gateway.batches import records


@pytest.fixture
async def calendar(monkeypatch):
    """The date goes on with the loop's clock. Adding to `ahead` puts it forward."""
    loop = asyncio.get_running_loop()

    class Calendar:
        ahead, _offset = 0, time.time() - loop.time()

        def __call__(self):
            return loop.time() + self._offset + self.ahead

    monkeypatch.setattr(records, "time", made := Calendar())
    return made


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def start(stack, store, calendar):
    """Starts a replica, and the first time its backend."""

    async def replica(batches=None, options=None, **settings):
        backends = stack.backends or [await stack.backend(**options or {})]
        values = {"batches": {"store": str(store)} | (batches or {}), "warm_up": "off"}
        values["timeouts"] = {"probe_interval": "5s"} | settings.pop("timeouts", {})
        await stack.start_gateway([backend.url for backend in backends], **values | settings)
        return stack.gateway

    return replica

import asyncio
import os
import time

import pytest

from gateway.batches import records

collect_ignore = [] if os.environ.get("TAICHI_TEST_SEAWEEDFS") else ["test_seaweedfs.py"]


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


@pytest.fixture
def use_s3(monkeypatch):
    def at(url):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        given = {"ENDPOINT_URL": url, "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}
        for name, value in (given | {"ALLOW_HTTP": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        return "s3://bucket/gateway"

    return at

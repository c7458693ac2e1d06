"""Tests on timed vLLM, which `make test-timed` runs. They install it, and so never skip."""

import os
from dataclasses import replace

import pytest

from gateway.lab.hardware.profile import A100
from loadtests.rig import Rig
from loadtests.timed.fleet import Timed
from loadtests.timed.lag import read_lag
from tests.timed.servers import Servers

collect_ignore_glob = [] if os.environ.get("TAICHI_TEST_TIMED") else ["test_*.py"]

# Its prefills are so slow that slicing them, and moving their KV, pays on any machine.
SLOW_PREFILL = replace(A100, token_ms=1.0, kv_tokens=65_536)


@pytest.fixture(scope="module")
def pair():
    with Rig() as rig:
        yield Servers(rig, Timed(2, SLOW_PREFILL).start_on(rig))


@pytest.fixture
def servers(pair):
    pair.revive()
    return pair


@pytest.fixture
def no_wrong_kv(servers):
    before = read_lag(servers.rig.folders.values()).wrong_kv
    yield
    assert read_lag(servers.rig.folders.values()).wrong_kv == before

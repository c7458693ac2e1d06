"""Opt-in tests against other real engines. servers.py says how to install and name each."""

import pytest

from gateway.lab.processes import Processes
from tests.engines.servers import NAMED, Servers

collect_ignore_glob = [] if NAMED else ["test_*.py"]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with Processes() as processes, Servers(processes, tmp_path_factory.mktemp("engines")) as each:
        yield each

"""Opt-in tests of client libraries, against emulated backends. See docs/architecture.md."""

import os

import pytest

from gateway.lab.processes import Processes

collect_ignore_glob = [] if os.environ.get("TAICHI_TEST_CLIENTS") else ["test_*.py"]


@pytest.fixture(scope="module")
def gateway():
    with Processes() as processes:
        one, other = (processes.start("emulate", "--speed", "10") for _ in range(2))
        flags = ["--prefill", one, "--decode", other, "--policy", "disaggregated"]
        url = processes.start("serve", *flags, "--api-key", "key", "--tokenizer", "none")
        processes.wait_until_up(url, path="/ready")
        yield url

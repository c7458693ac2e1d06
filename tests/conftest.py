import asyncio
import os
import shutil

import pytest
import uvloop

from gateway.lab.processes import Processes, free_port
from tests.support.stack import Stack


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def stack():
    """Emulators and a gateway on real sockets, in this process. Nothing may be left behind."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    async with Stack() as running:
        yield running
        await running.assert_clean()
    assert not errors


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


@pytest.fixture
def program():
    def find(name):
        path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find


@pytest.fixture
def start_redis(program, processes, tmp_path):
    def start(port=None):
        port = port or free_port()
        flags = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", str(tmp_path)]
        url = processes.start_other(
            [program("redis-server"), *flags, "--loglevel", "warning"], port
        )
        return f"redis://127.0.0.1:{port}/0", processes.children[url]

    return start

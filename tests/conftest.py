import asyncio
import os
import shutil
import subprocess

import pytest
import uvloop

from gateway.lab.processes import Processes, free_port
from tests.support.collector import is_listening, wait_for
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
def certificate(program, tmp_path):
    """A certificate for 127.0.0.1 that is its own authority, and its key."""
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


@pytest.fixture
def start_nginx(program, processes, tmp_path):
    def start(http):
        """`http` is its http block, with PORT for the port to listen on."""
        port, config = free_port(), tmp_path / "nginx.conf"
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
        head = f"daemon off; master_process off; pid {tmp_path}/pid; events {{}}"
        http = http.replace("PORT", f"127.0.0.1:{port}")
        config.write_text(f"{head} http {{ access_log off; {paths}\n{http}\n}}")
        url = processes.start_other([program("nginx"), "-e", "stderr", "-c", str(config)], port)
        wait_for(lambda: is_listening(port))
        return url

    return start


@pytest.fixture
def start_redis(program, processes, tmp_path):
    def start(port=None, *more):
        port = port or free_port()
        flags = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", str(tmp_path)]
        url = processes.start_other(
            [program("redis-server"), *flags, "--loglevel", "warning", *more], port
        )
        return f"redis://127.0.0.1:{port}/0", processes.children[url]

    return start

import asyncio
import gc
import os
import random
import shutil
import subprocess
from unittest.mock import patch

import httpx
import pytest
import uvloop
from anyio.from_thread import start_blocking_portal

from gateway.lab.processes import Processes, free_port
from tests.support.collector import is_listening, wait_for
from tests.support.stack import PLAIN_HTTP, Stack
from tests.support.virtual_time import VirtualLoop, gateway_on


def pytest_configure(config):
    # As the gateway does when it serves. Full collections would take a tenth of the run.
    gc.set_threshold(20_000, 20, 100)
    # Or each process that a test starts would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Real servers take one test at a time. Otherwise two a core, since many tests wait."""
    real = ("BACKENDS", "GGUF", "SGLANG", "MLX", "VLLM_PYTHON")
    if any(os.environ.get(f"TAICHI_TEST_{name}") for name in real):
        return 0
    return min(2 * (os.cpu_count() or 1), 8)


def pytest_make_parametrize_id(val, argname):
    """All workers must give a test the same name, and gzip's bytes hold the time."""
    return argname if isinstance(val, bytes) else None


def pytest_collection_finish():
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("virtual_time"):
        return {"virtual": VirtualLoop}
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def stack():
    """Emulators and a gateway on real sockets, in this process. Nothing may be left behind."""
    errors, loop = [], asyncio.get_running_loop()
    loop.set_exception_handler(lambda _, context: errors.append(context))
    if is_virtual := isinstance(loop, VirtualLoop):
        random.seed(0)
    # On the real clock, a stall must not bring a backend up before it has answered its probes.
    with gateway_on(loop) if is_virtual else patch("gateway.backends.server.FIRST_ANSWERS", 15):
        async with Stack() as running:
            yield running
            await running.assert_clean()
    assert not errors


@pytest.fixture
def emulators():
    """Two of them, in a thread, for a test that is not async. A process costs a second to start."""
    with start_blocking_portal() as thread, thread.wrap_async_context_manager(Stack()) as running:
        yield [thread.call(running.backend) for _ in range(2)]


@pytest.fixture
def http():
    """Each call has a connection of its own, so that it may reach any worker."""
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(timeout=60, limits=limits, **PLAIN_HTTP) as client:
        yield client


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
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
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
    """For a test that makes it fail. Its gateways take a stall of a second for a failure too."""

    def start(port=None, *more):
        port = port or free_port()
        flags = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--dir", str(tmp_path)]
        url = processes.start_other(
            [program("redis-server"), *flags, "--loglevel", "warning", *more], port
        )
        wait_for(lambda: is_listening(port))
        return f"redis://127.0.0.1:{port}/0", processes.children[url]

    return start


@pytest.fixture
def steady_redis(start_redis, monkeypatch):
    """Starts one, and gives its URL. No gateway of this process gives up on it, or on a replica."""
    for limit in (
        "state.redis_store.TIMEOUT",
        "state.redis_store.PATIENCE",
        "tenants.limits.PATIENCE",
        "dashboard.gathering.PATIENCE",
        "live.peers.SILENCE",
    ):
        monkeypatch.setattr(f"gateway.{limit}", 30)
    return lambda: start_redis()[0]

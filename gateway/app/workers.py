"""`--workers`: a parent that keeps that many replicas running on one port."""

import asyncio
import logging
import os
import signal
import sys
import threading
from asyncio.subprocess import Process
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from prometheus_client import multiprocess

from gateway.config import Settings
from gateway.state.base import Store
from gateway.state.hub import Hub, HubStore

# Set for a worker: the address that all listen on, and its parent's private folder.
_ADDRESS, _FOLDER = "_TAICHI_ADDRESS", "PROMETHEUS_MULTIPROC_DIR"
_RESTART_AFTER = 1.0

log = logging.getLogger(__name__)


class Worker(NamedTuple):
    """Each opens a listener of its own, so the kernel sends nothing to one that has died."""

    host: str
    port: int
    store: Store | None


def as_worker(settings: Settings) -> Worker | None:
    """`None` in any other process."""
    if _ADDRESS not in os.environ:
        return None
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    store = None if settings.redis else HubStore(Path(os.environ[_FOLDER], "hub"))
    host, _, port = os.environ[_ADDRESS].rpartition(":")
    return Worker(host, int(port), store)


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


class Supervisor:
    def __init__(self, count: int, host: str, port: int, arguments: list[str]) -> None:
        self._count, self._address, self._arguments = count, f"{host}:{port}", arguments
        self._workers: set[Process] = set()
        self._stopping = False

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)
        with TemporaryDirectory(prefix="taichi-") as folder:
            hub = await asyncio.start_unix_server(Hub().serve, Path(folder, "hub"))
            await asyncio.gather(*(self._keep_one(folder) for _ in range(self._count)))
            hub.close()

    def _pass_on(self, number: int) -> None:
        self._stopping |= number != signal.SIGHUP
        for worker in self._workers:
            with suppress(ProcessLookupError):
                worker.send_signal(number)

    async def _keep_one(self, folder: str) -> None:
        while not self._stopping:
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "gateway", *self._arguments),
                env=os.environ | {_ADDRESS: self._address, _FOLDER: folder},
                stdin=asyncio.subprocess.PIPE,
                # Ctrl-C must reach it once, through us: a second signal cuts its streams.
                start_new_session=True,
            )
            self._workers.add(worker)
            if self._stopping:
                worker.terminate()
            status = await worker.wait()
            self._workers.remove(worker)
            multiprocess.mark_process_dead(worker.pid, folder)  # type: ignore[no-untyped-call]
            if not self._stopping:
                log.error("Worker %d ended with status %d; starting another", worker.pid, status)
                await asyncio.sleep(_RESTART_AFTER)

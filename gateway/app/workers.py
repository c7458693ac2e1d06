"""`--workers`: a parent that keeps that many replicas running on one port."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from asyncio.subprocess import Process
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client import multiprocess

from gateway.config import Settings
from gateway.state.base import Store
from gateway.state.hub import Hub, HubStore

# Set for a worker: its listener's descriptor, and its parent's private folder.
_LISTENER, _FOLDER = "_TAICHI_LISTENER", "PROMETHEUS_MULTIPROC_DIR"
_RESTART_AFTER = 1.0

log = logging.getLogger(__name__)


def inherited(settings: Settings) -> tuple[socket.socket, Store | None] | None:
    """A worker's listener and store; `None` in any other process."""
    if _LISTENER not in os.environ:
        return None
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    store = None if settings.redis else HubStore(Path(os.environ[_FOLDER], "hub"))
    return socket.socket(fileno=int(os.environ[_LISTENER])), store


def _stop_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


class Supervisor:
    def __init__(self, listeners: list[socket.socket], arguments: list[str]) -> None:
        """The kernel spreads connections over `listeners`, one for each worker."""
        self._listeners, self._arguments = listeners, arguments
        self._workers: set[Process] = set()
        self._stopping = False

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)
        with TemporaryDirectory(prefix="taichi-") as folder:
            hub = await asyncio.start_unix_server(Hub().serve, Path(folder, "hub"))
            await asyncio.gather(*(self._keep_one(each, folder) for each in self._listeners))
            hub.close()

    def _pass_on(self, number: int) -> None:
        self._stopping |= number != signal.SIGHUP
        for worker in self._workers:
            with suppress(ProcessLookupError):
                worker.send_signal(number)

    async def _keep_one(self, listener: socket.socket, folder: str) -> None:
        with listener:
            while not self._stopping:
                worker = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-m", "gateway", *self._arguments),
                    env=os.environ | {_LISTENER: str(listener.fileno()), _FOLDER: folder},
                    stdin=asyncio.subprocess.PIPE,
                    pass_fds=[listener.fileno()],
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
                    log.error(
                        "Worker %d ended with status %d; starting another", worker.pid, status
                    )
                    await asyncio.sleep(_RESTART_AFTER)

"""`--workers`: a parent that keeps that many replicas running on one port.

Only the parent reads the config, so all workers have the same one, and a new worker has the last
good one. It reaches them through a pipe, which keeps secrets off the disk and the process list.
"""

import asyncio
import logging
import os
import pickle
import signal
import sys
import threading
from asyncio.subprocess import Process
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client import multiprocess

from gateway.app.reloading import Reloader
from gateway.app.watching import RETRY, Watcher
from gateway.config import Settings
from gateway.errors import UsageError
from gateway.live.background import repeat
from gateway.state.hub import Hub, HubStore

# Set for a worker: the port that all listen on, and its parent's private folder.
_PORT, _FOLDER = "_TAICHI_PORT", "PROMETHEUS_MULTIPROC_DIR"
_RESTART_AFTER = 1.0

# New settings and the changes that were held back, or why there are none.
_Good = tuple[Settings, list[str]]
_Reload = _Good | str

log = logging.getLogger(__name__)


def is_worker() -> bool:
    return _PORT in os.environ


def shared_port() -> int:
    """Each opens a listener of its own, so the kernel sends nothing to one that has died."""
    return int(os.environ[_PORT])


class Worker:
    def __init__(self) -> None:
        # Not sys.stdin, whose lock a blocked read would hold past the process's end.
        self._pipe = os.fdopen(0, "rb", closefd=False)
        self.settings: Settings = pickle.load(self._pipe)
        self.store = None if self.settings.redis else HubStore(Path(os.environ[_FOLDER], "hub"))

    async def run(self, reloader: Reloader) -> None:
        reloads: asyncio.Queue[_Reload] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def read_all() -> None:
            """The pipe ends with the parent, and then so does the worker."""
            try:
                with suppress(EOFError):
                    while True:
                        loop.call_soon_threadsafe(reloads.put_nowait, pickle.load(self._pipe))
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

        # Good settings that this worker has not yet managed to put in force.
        pending: _Good | None = None

        async def follow() -> None:
            nonlocal pending
            news = None
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY if pending else None):
                    news = await reloads.get()
            if isinstance(news, str):
                return reloader.refused(UsageError(news))
            if pending := news or pending:
                try:
                    await reloader.apply(*pending)
                    pending = None
                except Exception as error:
                    if news:
                        reloader.use_keys_of(news[0])
                        reloader.refused(error)

        threading.Thread(target=read_all, daemon=True).start()
        await repeat(follow, lambda: 0)


class Supervisor:
    def __init__(self, watcher: Watcher, port: int, arguments: list[str]) -> None:
        self._watcher, self._port, self._arguments = watcher, port, arguments
        self._workers: set[Process] = set()
        self._stopping = False

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)
        with TemporaryDirectory(prefix="taichi-") as folder:
            hub = await asyncio.start_unix_server(Hub().serve, Path(folder, "hub"))
            watching = asyncio.create_task(self._watcher.run(self))
            count = self._watcher.settings.workers
            await asyncio.gather(*(self._keep_one(folder) for _ in range(count)))
            watching.cancel()
            hub.close()

    async def apply(self, new: Settings, need_a_restart: list[str]) -> None:
        for worker in self._workers:
            _tell(worker, (new, need_a_restart))

    def refused(self, error: Exception) -> None:
        if not isinstance(error, UsageError):
            log.error("The reload failed", exc_info=error)
        for worker in self._workers:
            _tell(worker, str(error))

    def _pass_on(self, number: int) -> None:
        self._stopping = True
        for worker in self._workers:
            with suppress(ProcessLookupError):
                worker.send_signal(number)

    async def _keep_one(self, folder: str) -> None:
        while not self._stopping:
            try:
                await self._run_one(folder)
            except OSError as error:  # No memory or descriptors, say. The others must go on.
                log.error("Cannot start a worker, and will try again: %s", error)
            if not self._stopping:
                await asyncio.sleep(_RESTART_AFTER)

    async def _run_one(self, folder: str) -> None:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "gateway", *self._arguments),
            env=os.environ | {_PORT: str(self._port), _FOLDER: folder},
            stdin=asyncio.subprocess.PIPE,
            # Ctrl-C must reach it once, through us: a second signal cuts its streams.
            start_new_session=True,
        )
        self._workers.add(worker)
        _tell(worker, self._watcher.settings)
        if self._stopping:
            with suppress(ProcessLookupError):
                worker.terminate()
        status = await worker.wait()
        self._workers.remove(worker)
        multiprocess.mark_process_dead(worker.pid, folder)  # type: ignore[no-untyped-call]
        if not self._stopping:
            log.error("Worker %d ended with status %d; starting another", worker.pid, status)


def _tell(worker: Process, message: Settings | _Reload) -> None:
    if worker.stdin and not worker.stdin.is_closing():
        worker.stdin.write(pickle.dumps(message))

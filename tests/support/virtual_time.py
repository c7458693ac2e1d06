"""An event loop that skips its waits, so that minutes of timeouts pass in milliseconds."""

import asyncio
import selectors
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


class _Selector(selectors.DefaultSelector):
    now, threads = 1000.0, 0

    def select(self, timeout=None):
        if self.threads and timeout != 0:
            return super().select(None)
        # On loopback, what was written is readable by the time that the write returns.
        ready = super().select(0)
        if not ready:
            self.now += timeout or 0
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _Selector()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now

    def run_in_executor(self, executor, function, *arguments):
        """The clock stands still until the thread is done."""

        def done(_):
            self._skipping.threads -= 1

        future = super().run_in_executor(executor, function, *arguments)
        future.add_done_callback(done)
        self._skipping.threads += 1
        return future


@contextmanager
def gateway_on(loop):
    """Puts the gateway's modules on that loop's clock."""
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("gateway.") and hasattr(module, "monotonic"):
                patches.enter_context(patch.object(module, "monotonic", loop.time))
            # A drain's deadline is a date, since replicas share it.
            if name.startswith("gateway.live.") and hasattr(module, "time"):
                patches.enter_context(patch.object(module, "time", loop.time))
        yield


@contextmanager
def virtual_time():
    """Yields a runner on whose clock the gateway's modules run too."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner, gateway_on(runner.get_loop()):
        yield runner

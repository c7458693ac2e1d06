"""Runs a gateway, and lists its event loop's long turns: when each ended, and its CPU time in ms.

python -m loadtests.watched FILE serve ...

A stream's gap, as its client sees it, also has the time in which that client or its backend had no
core. This has only what the gateway itself makes every stream wait.
"""

import asyncio
import sys
import time

from gateway.cli.main import main
from gateway.http import server


async def watch(work, file):
    def tick(before):
        if (spent := 1e3 * ((cpu := time.thread_time()) - before)) > 3:
            print(time.monotonic(), spent, file=file, flush=True)
        asyncio.get_running_loop().call_later(0.001, tick, cpu)

    tick(time.thread_time())
    await work


def long_turns(path, since):
    with open(path) as file:
        return sorted(ms for at, ms in (map(float, line.split()) for line in file) if at > since)


if __name__ == "__main__":
    with open(sys.argv.pop(1), "w") as turns:
        run, server.run = server.run, lambda work: run(watch(work, turns))
        main()

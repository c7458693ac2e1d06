"""Takes the place of vllm-router, of Dynamo's Python or of a missing redis-server.

As a front end, it passes each connection on to its first worker, or else to $STAND_IN_BACKEND.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress

RANK = {"programs": [1], "observation_fresh": True, "rolling": {"continuity_window_complete": 1}}
OWN_ROUTES = {
    b"/scheduling/diagnostics": {"enabled": True, "ranks": [RANK]},
    b"/v1/models/mock": {},
}


def after(flag):
    return sys.argv[sys.argv.index(flag) + 1] if flag in sys.argv else None


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()


async def serve(reader, writer):
    line = await reader.readline()
    if line and (path := line.split()[1]) in OWN_ROUTES:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(OWN_ROUTES[path]).encode())
        return writer.close()
    backend = after("--worker-urls") or os.environ["STAND_IN_BACKEND"]
    answers, requests = await asyncio.open_connection(*backend.removeprefix("http://").split(":"))
    requests.write(line)
    await asyncio.gather(copy(reader, requests), copy(answers, writer))


async def main():
    if port := after("--http-port") or (after("--worker-urls") and after("--port")):
        await asyncio.start_server(serve, "127.0.0.1", port)
    await asyncio.Event().wait()


asyncio.run(main())

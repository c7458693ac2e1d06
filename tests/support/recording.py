"""A backend that records any request as it came, and clients that speak HTTP by hand."""

import asyncio
import json
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.support.stack import Backend, Reply


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes


class Recorder(Backend):
    """An emulator, but for `paths`. Those it records, and gives `answer`: a dict, a response, or
    a function of a `Reply`.
    """

    paths = ()

    async def answer(self, reply):
        await reply.write(b'{"ok": true}', kind="application/json", last=True)

    async def __call__(self, scope, receive, send):
        is_sample = "responses" in scope["path"] and b"x-request-id" not in dict(scope["headers"])
        if scope["path"] not in self.paths or is_sample:
            return await super().__call__(scope, receive, send)
        request = Request(scope, receive)
        self.seen.append(Seen(scope["path"], dict(request.headers), await request.body()))
        answer = JSONResponse(self.answer) if isinstance(self.answer, dict) else self.answer
        if isinstance(answer, Response):
            return await answer(scope, receive, send)
        await answer(Reply(send, receive))


async def recorders(stack, paths, count=1, options=None, **settings):
    backends = [await stack.backend(**options or {}) for _ in range(count)]
    for backend in backends:
        backend.__class__, backend.seen = Recorder, []
    await stack.start_gateway([backend.url for backend in backends], **settings)
    await asyncio.gather(*(server.check() for server in stack.gateway.cluster.servers.values()))
    for backend in backends:
        backend.paths = paths
    return backends


def head(path, size, *lines):
    lines = [f"POST {path} HTTP/1.1", "host: x", f"content-length: {size}", *lines, "", ""]
    return "\r\n".join(lines).encode()


def request(path, body, *lines):
    data = json.dumps(body).encode()
    return head(path, len(data), *lines) + data


async def connect(stack, sent=b"", port=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", port or stack.port)
    stack.callback(lambda: writer.transport.abort())  # A writer that is dropped closes itself.
    writer.write(sent)
    return reader, writer


async def read_answer(reader):
    """The status and JSON of an answer that comes in one piece."""
    async with asyncio.timeout(20):
        lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
        size = next(int(line[15:]) for line in lines if line.startswith("content-length:"))
        return int(lines[0].split()[1]), json.loads(await reader.readexactly(size))

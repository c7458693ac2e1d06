"""A request that came from no client is admitted, scheduled, limited and billed like any other."""

import asyncio
import json

import pytest

from gateway.apis import CHAT
from tests.support import answers
from tests.support.stack import chat, eventually, streamed

pytestmark = pytest.mark.virtual_time


class Memory:
    was_written, data = False, b""

    def __init__(self):
        self._ended = asyncio.Event()

    def is_gone(self):
        return False

    def begin(self, status, headers, streamed):
        self.status = status

    def write(self, data):
        self.data += data

    write_token = write

    def end(self, data):
        self.write(data)
        self._ended.set()

    async def deliver(self, reader):
        await self._ended.wait()


async def submit(stack, body, key=None):
    sink, data = Memory(), json.dumps(body).encode()
    await stack.gateway.admission.submit(CHAT.path, data, sink, {}, key)
    return sink


async def test_it_is_handed_off_and_gets_what_a_client_would(stack):
    await stack.fleet()
    body = chat(max_tokens=20, ignore_eos=True)
    whole, stream = await submit(stack, body), await submit(stack, streamed(body))
    assert stack.metric("handoffs_total", outcome="transferred") == 2
    assert answers.from_whole(json.loads(whole.data)) == await stack.ask(body)
    assert answers.from_stream(stream.data) == await stack.ask(streamed(body))


async def test_it_runs_under_the_key_that_it_is_given(stack):
    await stack.fleet(1, tenants={"night": {"keys": ["k"], "requests_per_minute": 1}})
    key = stack.gateway.api.keys.find({"authorization": "Bearer k"})
    sinks = [await submit(stack, chat(max_tokens=3), each) for each in (None, key, key)]
    assert [sink.status for sink in sinks] == [401, 200, 429]


async def test_cancelling_it_frees_its_backend(stack):
    await stack.fleet(1)
    asking = asyncio.create_task(submit(stack, chat(max_tokens=900, ignore_eos=True)))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated)
    asking.cancel()
    await eventually(lambda: stack.metric("requests_total", route=CHAT.path, code="499"))

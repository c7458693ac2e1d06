"""An S3 server that the batch store cannot use."""

import openai
import pytest
from starlette.responses import Response

from gateway.batches.objects import StoreError, open_objects
from tests.support.batches import Client, lines
from tests.support.stack import Served, chat


async def test_a_server_that_would_let_two_replicas_win_is_refused(stack, use_s3, caplog):
    server = Served()
    await server.serve(Response(headers={"etag": '"1"'}))
    stack.push_async_callback(server.kill)
    with pytest.raises(StoreError):
        await open_objects(use_s3(server.url)).create("end", 1)
    assert "ignores If-None-Match" in caplog.text


async def test_a_store_that_turns_us_away_stops_only_batches(stack, use_s3, caplog):
    server = Served()
    await server.serve(Response(status_code=403))
    stack.push_async_callback(server.kill)
    await stack.fleet(1, batches={"store": use_s3(server.url)})
    with pytest.raises(openai.InternalServerError, match="batch store cannot be used") as raised:
        await Client(stack).upload(lines(1))
    assert "403" in caplog.text
    assert "bucket" not in str(raised.value) and (await stack.post(chat(max_tokens=2))).is_success

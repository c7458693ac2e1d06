"""The mocks in tests/support/engines.py, against the engines that they stand for."""

from itertools import groupby

import pytest

from tests.engines.servers import MODEL, on
from tests.support.answers import events
from tests.support.engines import start_engine
from tests.support.stack import chat, path_of, streamed

pytestmark = pytest.mark.timeout(900)

# What the gateway adds, to have each event counted.
COUNTING = {
    "llama.cpp": {"timings_per_token": True},
    "sglang": {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
}


def shape(chunk):
    choice = (chunk["choices"] or [{}])[0]
    fields = chunk | choice | choice.get("delta", {})
    names = ("choices", "role", "content", "text", "finish_reason", "usage", "timings")
    return chunk["object"], [name for name in names if fields.get(name)]


@on("llama.cpp", "sglang", "mlx")
@pytest.mark.parametrize("counted", [False, True], ids=["plain", "counted"])
@pytest.mark.parametrize("body", [chat("Write a story."), {"prompt": "Once upon a"}], ids=path_of)
async def test_a_stream_has_the_same_kinds_of_event(stack, servers, engine, body, counted):
    body = body | {"model": MODEL, "max_tokens": 6, "temperature": 0, "stream": True}
    body = streamed(body) | COUNTING.get(engine, {}) if counted else body
    kinds = []
    for url in (servers.backend(engine), (await start_engine(stack, engine)).url):
        *chunks, done = events((await stack.http.post(url + path_of(body), json=body)).content)
        kinds.append([*(kind for kind, _ in groupby(map(shape, chunks))), done])
    assert kinds[0] == kinds[1]


@on("llama.cpp", "sglang", "mlx")
async def test_what_a_mock_says_of_itself_the_engine_says_too(stack, servers, engine):
    url, mock = servers.backend(engine), await start_engine(stack, engine)
    card = (await stack.http.get(f"{url}/v1/models")).json()["data"][0]
    assert card.get("owned_by") == mock.cards[0].get("owned_by")
    assert card.keys() >= mock.cards[0].keys()
    for path, said in mock.routes.items():
        assert (await stack.http.get(url + path)).json().keys() >= said.keys()

"""What Python's own parser takes, and so vLLM, is not refused on the way there."""

import json

import pytest

from tests.support.engines import start_engine
from tests.support.recording import recorders
from tests.support.stack import chat, eventually

CHAT = "/v1/chat/completions"
CUT = "an emoji, \N{GRINNING FACE}, and half of one: \ud83d"
WHOLE = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}


@pytest.mark.parametrize(
    "path",
    [CHAT, "/v1/completions", "/v1/messages", "/v1/responses", "/v1/embeddings", "/tokenize"],
)
async def test_half_an_emoji_reaches_the_backend_as_it_came(stack, path, tmp_path):
    tenants = {name: {"keys": [name]} for name in ("red", "blue")}
    log = tmp_path / "log"
    (backend,) = await recorders(stack, [path], tenants=tenants, request_log=log)
    backend.answer = WHOLE | {"type": "message", "stop_reason": "end_turn"}
    tools = [{"type": "function", "function": {"name": "f", "description": "\\ud83d \ude00"}}]
    body = chat(CUT, prompt=CUT, input=CUT, tools=tools, user=CUT, max_tokens=1, n=2)
    data = json.dumps(body | {"cache_salt": CUT, CUT: 1})
    reply = await stack.http.post(stack.url + path, content=data, headers={"x-api-key": "red"})
    assert reply.status_code == 200, reply.text
    assert body.items() <= json.loads(backend.seen[-1].body).items()
    await eventually(log.read_text)


async def test_half_an_emoji_in_a_models_name_is_a_plain_404(stack):
    await stack.fleet(1)
    reply = await stack.http.post(stack.url + CHAT, content=json.dumps(chat(model="m\ud83d")))
    assert reply.status_code == 404 and "`m\ufffd`" in reply.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_infinity_utf16_and_a_switch_in_quotes_are_taken(stack, encoding):
    (backend,) = await recorders(stack, [CHAT])
    backend.answer = WHOLE
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = chat(CUT, n=2, tools=tools, logit_bias={"5": float("-inf")}, stream="false")
    data = json.dumps(body, ensure_ascii=False, indent=1).encode(encoding, "surrogatepass")
    assert (await stack.http.post(stack.url + CHAT, content=data)).status_code == 200
    assert json.loads(backend.seen[-1].body) == body | {"stream": False}


async def test_an_engine_that_takes_stream_options_without_a_stream_is_sent_them(stack):
    await stack.start_gateway([(await start_engine(stack, "llama.cpp")).url])
    assert (await stack.post(chat(model="m", stream_options={"include_usage": True}))).is_success

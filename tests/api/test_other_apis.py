"""Forwarded responses and messages, /v1/embeddings, and the routes that pass through."""

import asyncio
import json

import pytest

from gateway.lab.emulator.setup import Setup
from tests.support.answers import events
from tests.support.stack import chat, eventually

TEXT = "Tell me a story " * 30
BODIES = {
    "/v1/responses": {
        "model": "emulated",
        "input": TEXT,
        "max_output_tokens": 20,
        "ignore_eos": True,
        "made_up": 1,
    },
    "/v1/messages": chat(TEXT, max_tokens=20, system="Be brief.", ignore_eos=True),
}
LIMIT = {"/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}
TENANTS = {name: {"keys": [name]} for name in ("red", "blue")}


def without_ids(value):
    if isinstance(value, list):
        return [without_ids(each) for each in value]
    if isinstance(value, dict):
        return {
            k: without_ids(v) for k, v in value.items() if k not in ("id", "item_id", "created_at")
        }
    return value


def content(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return without_ids(response.json())
    names = [line[7:] for line in response.text.split("\n") if line.startswith("event: ")]
    assert names == [event["type"] for event in events(response.text)]
    return without_ids(events(response.text))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_through_a_hand_off_it_is_what_a_direct_call_gives(stack, path, stream):
    _, decoder = await stack.fleet()
    body = BODIES[path] | {"stream": stream}
    direct = await stack.http.post((await stack.backend()).url + path, json=body)
    assert content(await stack.http.post(stack.url + path, json=body)) == content(direct)
    assert decoder.core.prompt_tokens["external_kv_transfer"] > 100
    assert stack.metric("tokens_total", direction="output") == 20
    assert (await stack.http.get(f"{stack.url}/health")).is_success, "the connection is still good"


@pytest.mark.parametrize("path", BODIES)
async def test_a_backend_that_dies_in_mid_answer_is_an_error_in_the_apis_own_shape(stack, path):
    backends = await stack.fleet(policy="aggregated")
    body = BODIES[path] | {"stream": True, LIMIT[path]: 5000}
    async with stack.http.stream("POST", stack.url + path, json=body) as response:
        lines = response.aiter_lines()
        async for line in lines:
            if "delta" in line:
                break
        assert stack.jobs[0].generated < 5000, "it was streamed, not buffered"
        await next(backend for backend in backends if backend.legs).kill()
        *_, name, data, _ = [line async for line in lines]
    (error,) = events(data)
    assert (
        name == "event: error"
        and error["type"] == "error"
        and "failed" in error["error"]["message"]
    )


@pytest.mark.virtual_time
async def test_an_abort_is_never_a_whole_message_even_inside_a_tool_call(stack):
    (backend,) = await stack.fleet(1)
    tools = [{"name": "look", "input_schema": {}}]
    body = chat("Look.", max_tokens=500, stream=True, tools=tools, made_up=1)
    for sign in ("text_delta", "input_json_delta"):
        async with stack.http.stream("POST", f"{stack.url}/v1/messages", json=body) as reply:
            lines = []
            async for line in reply.aiter_lines():
                lines.append(line)
                if sign in line:
                    backend.core.abort_all()
        assert any(sign in line for line in lines)
        assert events("\n".join(lines))[-1]["type"] == "error"


async def test_a_cancelled_response_is_never_a_whole_answer(stack):
    (backend,) = await stack.fleet(1)

    async def is_aborted(body, reply):
        for event in (
            {"type": "response.output_text.delta", "delta": "Once"},
            {"type": "response.completed", "response": {"status": "cancelled"}},
        ):
            await reply.write(f"data: {json.dumps(event)}\n\n".encode())
        await reply.write(b"", last=True)

    backend.script = is_aborted
    body = BODIES["/v1/responses"] | {"stream": True}
    seen = events((await stack.http.post(f"{stack.url}/v1/responses", json=body)).text)
    assert [event["type"] for event in seen][1:] == ["response.failed", "error"]
    assert "aborted" in seen[-1]["message"]


@pytest.mark.parametrize("path", BODIES)
async def test_a_failure_before_the_first_token_is_retried_unseen(stack, path):
    backends = await stack.fleet(policy="aggregated")

    async def opens_and_dies(body, reply):
        for backend in backends:
            backend.script = None
        await reply.write(b'event: ping\ndata: {"type": "ping"}\n\n', last=True)

    for backend in backends:
        backend.script = opens_and_dies
    seen = content(await stack.http.post(stack.url + path, json=BODIES[path] | {"stream": True}))
    assert seen[0]["type"] in ("response.created", "message_start")
    assert [len(backend.legs) for backend in backends] == [1, 1]


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.virtual_time
async def test_a_later_turn_follows_its_prefix(stack, path):
    backends = await stack.fleet(4, policy="taichi")
    field, kind = ("input", "input_text") if "responses" in path else ("messages", "text")
    for turn in range(1, 4):
        # The cache marker moves to the last turn, as coding agents move it.
        parts = [[{"type": kind, "text": f"{n} " + TEXT * 20}] for n in range(turn)]
        parts[-1][0]["cache_control"] = {"type": "ephemeral"}
        body = BODIES[path] | {field: [{"role": "user", "content": part} for part in parts]}
        content(await stack.http.post(stack.url + path, json=body))
    assert sum(b.core.prompt_tokens["local_compute"] for b in backends) < 1.1 * 3 * 20 * 120 * 2
    assert sum(b.core.prompt_tokens["local_cache_hit"] for b in backends) > 5000


async def test_messages_has_anthropics_key_header_and_errors(stack):
    await stack.fleet(api_keys=["k"])
    url, body = f"{stack.url}/v1/messages", BODIES["/v1/messages"]
    refused = await stack.http.post(url, json=body)
    assert (refused.status_code, refused.json()["type"]) == (401, "error")
    assert refused.json()["error"]["type"] == "authentication_error"
    too_long = await stack.http.post(
        url, json=body | {"max_tokens": 10**7}, headers={"x-api-key": "k"}
    )
    assert (too_long.status_code, too_long.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )
    counted = await stack.http.post(
        f"{url}/count_tokens?beta=true", json=body, headers={"x-api-key": "k"}
    )
    assert counted.json()["input_tokens"] > 100


async def test_a_stored_response_is_read_and_continued_where_it_is_and_by_its_tenant(
    stack, steady_redis
):
    backends = [await stack.backend(setup=Setup(stores_responses=True)) for _ in range(4)]
    one, other = await stack.replicas(
        backends, steady_redis(), policy="disaggregated", tenants=TENANTS
    )
    red, blue = ({"authorization": f"Bearer {key}"} for key in TENANTS)
    body = BODIES["/v1/responses"]
    first = (await stack.http.post(f"{one}/v1/responses", json=body, headers=red)).json()
    keeper = next(b for b in backends if b.legs and b.legs[-1].get("store") is not False)
    await stack.admin("POST", f"/backends/{keeper.name}/drain")
    read = await stack.http.get(f"{other}/v1/responses/{first['id']}", headers=red)
    assert read.json()["output"] == first["output"]
    body = body | {"previous_response_id": first["id"]}
    second = await stack.http.post(f"{other}/v1/responses", json=body, headers=red)
    assert second.json()["usage"]["input_tokens"] > 2 * first["usage"]["input_tokens"]
    assert (
        await stack.http.get(f"{one}/v1/responses/{first['id']}", headers=blue)
    ).status_code == 404
    assert (
        await stack.http.post(f"{one}/v1/responses", json=body, headers=blue)
    ).status_code == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": ["one", "two"]}),
        ("/v1/embeddings", {"input": [5, 6, 7]}),
        ("/v1/rerank", {"query": "q", "documents": ["one", "two"]}),
        ("/tokenize", {"prompt": "one two"}),
        ("/detokenize", {"tokens": [300, 301]}),
    ],
)
async def test_the_rest_need_a_key_and_survive_a_dead_backend(stack, path, body):
    dead, alive = await stack.fleet(api_keys=["k"], timeouts={"probe_interval": "1h"})
    await dead.kill()
    assert (await stack.http.post(stack.url + path, json=body)).status_code == 401
    through = await stack.http.post(stack.url + path, json=body, headers={"x-api-key": "k"})
    assert through.json() == (await stack.http.post(alive.url + path, json=body)).json()


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("/v1/chat/completions", lambda url: {"type": "image_url", "image_url": {"url": url}}),
        ("/v1/messages", lambda url: {"type": "image", "source": {"type": "url", "url": url}}),
        ("/v1/responses", lambda url: {"type": "input_image", "image_url": url}),
    ],
)
async def test_an_image_counts_toward_the_size_and_is_never_fetched(stack, path, part):
    (backend,) = await stack.fleet(1)
    fetched = []
    host = await asyncio.start_server(lambda *_: fetched.append(1), "127.0.0.1", 0)
    url = f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}/cat.png"
    turns = [{"role": "user", "content": [part(url), part(url)]}]
    body = {"input" if "responses" in path else "messages": turns, "max_tokens": 3}
    await stack.http.post(stack.url + path, json=body)  # A first message waits for samples.
    backend.frozen = True
    asking = asyncio.create_task(stack.http.post(stack.url + path, json=body))
    await eventually(lambda: stack.jobs)
    assert 1152 <= stack.jobs[0].prompt_tokens < 1200
    backend.frozen = False
    assert (await asking).status_code == 200 and not fetched
    host.close()

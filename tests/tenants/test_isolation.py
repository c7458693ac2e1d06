"""One tenant gets nothing of what another has left on a backend."""

import json

import pytest
from starlette.responses import Response

from gateway.lab.emulator.setup import Setup
from tests.support.engines import start_engine, start_front
from tests.support.recording import recorders
from tests.support.stack import Served, chat

pytestmark = pytest.mark.virtual_time

TENANTS = {name: {"keys": [name]} for name in ("red", "blue")}
TRUSTING = {name: tenant | {"cache": "ours"} for name, tenant in TENANTS.items()}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}, "uuid": "photo-1"}
TURNS = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGE]}]
LONG = chat("A secret plan. " * 100, max_tokens=1)


def using(name):
    return {"headers": {"x-api-key": name}}


async def cached(stack, name):
    answer = (await stack.post(LONG, **using(name))).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("tenants", [TENANTS, TRUSTING])
@pytest.mark.parametrize("spelling", ["uuid", "\\u0075uid", "uui\\u0064"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": TURNS}),
        ("/tokenize", {"messages": TURNS}),
        ("/v1/embeddings", {"messages": TURNS}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [IMAGE]}]}),
        ("/rerank", {"query": "a", "documents": {"content": [IMAGE]}}),
    ],
)
async def test_no_two_tenants_can_give_media_the_same_id(stack, tenants, spelling, path, body):
    (backend,) = await recorders(stack, [path], tenants=tenants)
    backend.answer = Response(status_code=400)
    data = json.dumps(body).replace("uuid", spelling)
    for name in ("red", "blue", "red"):
        await stack.http.post(stack.url + path, content=data, **using(name))
    sent = [json.dumps(json.loads(seen.body)) for seen in backend.seen]
    red, blue, red_again = [text.split('"uuid": ')[1].split("}")[0] for text in sent]
    assert red == red_again != blue and "photo-1" not in "".join(sent)


async def test_sessions_are_kept_apart_too_and_a_uuid_that_is_only_data_is_left(stack):
    (backend,) = await stack.fleet(1, tenants=TENANTS)
    data = {"documents": [{"uuid": "d", "text": "é \ud83d"}], "metadata": {"uuid": "m"}}
    body = json.dumps(chat(max_tokens=1, session_id="s", session_params={"id": "p"}, **data))
    for name in TENANTS:
        await stack.http.post(f"{stack.url}/v1/chat/completions", content=body, **using(name))
    red, blue = backend.legs
    assert (
        red["session_id"] != blue["session_id"] and red["session_params"] != blue["session_params"]
    )
    assert data.items() <= red.items()


async def test_a_balancer_is_sent_the_salt(stack):
    backend = await stack.backend()
    await stack.start_gateway([{"url": backend.url, "engine": "balancer"}], tenants=TENANTS)
    assert [bool(await cached(stack, name)) for name in ("red", "blue", "red")] == [
        False,
        False,
        True,
    ]


class Router(Served):
    """Like SGLang's and vLLM's routers, it loses the salt on one route."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    async def __call__(self, scope, receive, send):
        async def without_salt():
            message = await receive()
            return message | {
                "body": message.get("body", b"").replace(b"cache_salt", b"some_other")
            }

        drops = scope["path"] == "/v1/chat/completions"
        await self.backend(scope, without_salt if drops else receive, send)


async def test_a_route_on_which_a_router_loses_the_salt_is_refused(stack):
    router = Router(await stack.backend())
    await router.serve(router)
    stack.push_async_callback(router.kill)
    await stack.start_gateway([{"url": router.url, "engine": "balancer"}], tenants=TENANTS)
    assert (await stack.post(LONG, **using("red"))).status_code == 403
    assert (await stack.post({"prompt": "Hi"}, **using("red"))).status_code == 200


@pytest.mark.parametrize("name", ["ollama", "tgi", "mlx", "dynamo", "openai"])
async def test_an_engine_with_no_salt_serves_only_tenants_that_share_a_cache(stack, name):
    await stack.start_gateway([(await start_engine(stack, name)).url], tenants=TENANTS)

    async def status():
        return (await stack.post(chat(model="m", max_tokens=1), **using("red"))).status_code

    assert await status() == 403
    stack.reconfigure(tenants=TRUSTING)
    assert await status() == 200
    stack.reconfigure(tenants=TENANTS | {"blue": {"keys": ["blue"], "models": []}})
    assert await status() == 200


async def test_audio_takes_no_salt_so_it_is_served_only_where_nothing_is_cached(stack):
    front, path = await start_front(stack), "/v1/audio/transcriptions"
    front.instead[path] = Response("{}")
    await stack.start_gateway([front.url], tenants=TENANTS)

    async def status():
        sound = {"file": ("a.wav", b"1234")}
        return (await stack.http.post(stack.url + path, files=sound, **using("red"))).status_code

    assert await status() == 403
    stack.gateway.cluster.servers[front.name].facts.caches_prefixes = False
    assert await status() == 200


async def test_llama_cpps_own_messages_route_would_cache_so_it_is_sent_a_chat(stack):
    engine = await start_engine(stack, "llama.cpp")
    engine.generates_on.add("/v1/messages")
    await stack.start_gateway([engine.url], tenants=TENANTS)
    body = chat(model="m", max_tokens=2, system="Be kind.")
    reply = await stack.http.post(f"{stack.url}/v1/messages", json=body, **using("red"))
    assert reply.json()["content"] and "system" not in engine.legs[-1]
    assert engine.legs[-1]["cache_prompt"] is False


async def test_what_a_removed_tenant_has_left_stays_out_of_reach(stack):
    storing = {"setup": Setup(stores_responses=True)}
    (backend,) = await stack.fleet(1, options=storing, tenants=TENANTS)
    url = f"{stack.url}/v1/responses"
    await cached(stack, "blue")
    blues_salt = backend.legs[-1]["cache_salt"]
    stored = (await stack.http.post(url, json={"input": "Hi"}, **using("blue"))).json()["id"]
    stack.reconfigure(tenants={"red": TENANTS["red"]})
    await stack.post(LONG | {"cache_salt": blues_salt}, **using("red"))
    assert backend.legs[-1]["cache_salt"] != blues_salt
    turn = {"input": "Go on", "previous_response_id": stored}
    assert (await stack.http.post(url, json=turn, **using("red"))).status_code == 404

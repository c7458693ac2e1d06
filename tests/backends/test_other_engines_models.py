"""What MLX, SGLang and llama.cpp mean by the models and slots that they list."""

import asyncio
from urllib.parse import quote

import openai
import pytest
from starlette.responses import JSONResponse

from tests.support.engines import shown, start_engine
from tests.support.stack import chat, eventually, streamed


async def sent_for(stack, engine, name):
    """The name that the engine is given, or the status of the refusal."""
    response = await stack.post(chat(model=name, max_tokens=1))
    return engine.legs[-1]["model"] if response.is_success else response.status_code


async def test_mlx_is_never_made_to_load_a_model_that_nobody_configured(stack):
    engine = await start_engine(stack, "mlx")
    engine.cards = [{"id": name} for name in ("org/cached", "org/named", "/models/own")]
    await stack.start_gateway([engine.url], models={"org/named": {"aliases": ["large"]}})
    for name in ("org/cached", "gpt-4o"):
        assert await sent_for(stack, engine, name) == 404
    assert "`default_model`" in (await stack.post(chat(model="org/cached"))).text
    for name in ("default_model", "/models/own", "org/named"):
        assert await sent_for(stack, engine, name) == name
    assert await sent_for(stack, engine, "large") == "org/named"
    stack.reconfigure(models={"org/cached": {"aliases": ["small"]}})
    await eventually(lambda: "org/cached" in shown(stack)[0]["models"])
    assert await sent_for(stack, engine, "org/named") == 404


@pytest.mark.parametrize("field", [{"prompt": ""}, {"adapters": "a"}, {"draft_model": "org/d"}])
async def test_mlx_is_not_sent_what_would_stop_it_or_unload_its_model(stack, field):
    engine = await start_engine(stack, "mlx")
    await stack.start_gateway([engine.url])
    refused = await stack.post({"model": "m", "prompt": "Once"} | field)
    assert (refused.status_code, [refused.json()["error"]["param"]]) == (400, list(field))
    assert not engine.legs


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("said", "status"),
    [("Only 'text' content type is supported.", 400), ("generation thread died", 502)],
)
async def test_a_404_from_mlx_is_put_down_to_whoever_caused_it(stack, said, status):
    engine = await start_engine(stack, "mlx")
    await stack.start_gateway([engine.url])
    usual = engine._answer

    async def refuse(request):
        is_chat = request.scope["path"] == "/v1/chat/completions"
        return JSONResponse({"error": said}, 404) if is_chat else await usual(request)

    engine._answer = refuse
    assert (await stack.post(chat(model="m"))).status_code == status


@pytest.mark.parametrize("flag", [None, 4096])
async def test_sglangs_slots_are_those_that_its_scheduler_allows(stack, flag):
    engine = await start_engine(stack, "sglang")
    states = [{"effective_max_running_requests_per_dp": 2049}]
    engine.routes = {"/server_info": {"max_running_requests": flag, "internal_states": states}}
    await stack.start_gateway([engine.url])
    assert shown(stack)[0]["max_sequences"] == 2049


async def test_an_sglang_adapter_is_asked_for_with_its_base_and_only_where_it_is(stack):
    plain, adapted = [await start_engine(stack, "sglang") for _ in range(2)]
    adapted.cards.append({"id": "sql", "parent": "m", "owned_by": "sglang"})
    await stack.start_gateway([plain.url, adapted.url], models={"sql": {"aliases": ["queries"]}})
    names = ("sql", "m:sql", "queries") * 3
    await asyncio.gather(*(stack.ask(chat(model=name, max_tokens=5)) for name in names))
    assert [leg["model"] for leg in adapted.legs] == ["m:sql"] * 9 and not plain.legs


@pytest.mark.parametrize("mode", ["prefill", "decode"])
async def test_half_an_sglang_engine_is_refused_with_the_reason(stack, mode):
    half, whole = [await start_engine(stack, "sglang") for _ in range(2)]
    half.routes = {"/server_info": {"disaggregation_mode": mode}}
    whole.routes = {"/server_info": {"disaggregation_mode": "null"}}
    await stack.start_gateway([half.url, whole.url])
    assert [backend["up"] for backend in shown(stack)] == [False, True]
    assert f"{mode}-only" in shown(stack)[0]["problem"]


async def test_llama_cpps_router_is_not_held_to_one_slot(stack):
    engine = await start_engine(stack, "llama.cpp")
    engine.cards.append(engine.cards[0] | {"id": "other"})
    engine.routes = {"/props": {"role": "router", "default_generation_settings": {"n_ctx": 0}}}
    await stack.start_gateway([engine.url])
    engine.open.clear()
    bodies = [streamed(chat(model=name, max_tokens=2)) for name in ("m", "other") * 2]
    asking = asyncio.gather(*map(stack.ask, bodies))
    await eventually(lambda: len(engine.legs) == 4, 5)
    engine.open.set()
    await asking
    assert shown(stack)[0]["hides_engines"]


@pytest.mark.parametrize("name", ["sglang", "llama.cpp", "tgi"])
@pytest.mark.parametrize("when", ["is down at the start", "has been removed"])
async def test_one_model_never_answers_for_another(stack, name, when):
    one, other = [await start_engine(stack, name) for _ in range(2)]
    other.cards[0]["id"] = "second"
    if when == "is down at the start":
        await other.kill()
    await stack.start_gateway([one.url, other.url])
    if when == "has been removed":
        await stack.admin("DELETE", f"/backends/{other.name}?wait=10s")
    assert await sent_for(stack, one, "second") == 404


async def test_nor_does_it_through_an_alias_that_takes_any_name(stack):
    one, other = await stack.backend(), await stack.backend(model="second")
    await stack.start_gateway([one.url, other.url], models={"emulated": {"aliases": ["*"]}})
    await stack.admin("DELETE", f"/backends/{other.name}?wait=10s")
    assert await sent_for(stack, one, "second") == 404
    assert await sent_for(stack, one, "gpt-4o") == "emulated"


@pytest.mark.parametrize("declared", ["auto", "mlx"])
async def test_an_mlx_that_lists_no_model_is_served(stack, declared):
    engine = await start_engine(stack, "mlx")
    engine.cards = []
    models = {"default_model": {"aliases": ["org/small"]}}
    await stack.start_gateway([{"url": engine.url, "engine": declared}], models=models)
    for name in ("default_model", "org/small"):
        assert await sent_for(stack, engine, name) == "default_model"
    assert "ask for `default_model`" in (await stack.post(chat(model="org/other"))).text


@pytest.mark.parametrize("name", ["/models/llama", "./models/qwen/", "a//b", "a b?c#d"])
async def test_whatever_is_listed_can_be_retrieved(stack, name):
    await stack.fleet(1, options={"model": name})
    async with openai.AsyncOpenAI(base_url=f"{stack.url}/v1", api_key="none") as client:
        assert (await client.models.retrieve(name)).id == name
    as_a_path = await stack.http.get(f"{stack.url}/v1/models/{quote(name)}")
    assert as_a_path.json()["id"] == name

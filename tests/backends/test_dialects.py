"""Engines other than vLLM."""

import asyncio

import pytest

from gateway.lab.emulator import vocabulary
from tests.engines.reading import seen_in
from tests.support.engines import ENGINES, start_engine
from tests.support.stack import Served, chat, eventually, streamed

pytestmark = pytest.mark.virtual_time

SLOTS = {"sglang": 48, "llama.cpp": 2, "ollama": 1, "tgi": 64, "mlx": 32}


@pytest.mark.parametrize("name", ENGINES)
async def test_each_is_recognised_and_answers_as_it_does_directly(stack, name):
    engine = await start_engine(stack, name)
    await stack.start_gateway([engine.url])
    (shown,) = (await stack.admin("GET", "/status")).json()["backends"]
    assert (shown["engine"], shown["max_sequences"]) == (name, SLOTS.get(name, 256))
    assert shown["hides_engines"] == (name == "dynamo")
    body = chat(model="m", max_tokens=5)
    for each in (body, streamed(body), body | {"stream": True}):
        through, direct = [await stack.post(each, url) for url in (stack.url, engine.url)]
        assert seen_in(through) == seen_in(direct)
    assert not any("return_token_ids" in leg for leg in engine.legs)
    assert stack.metric("tokens_total", direction="output") == 15


@pytest.mark.parametrize(("name", "status"), [("llama.cpp", 200), ("ollama", 404)])
async def test_any_name_is_passed_to_an_engine_that_takes_any(stack, name, status):
    await stack.start_gateway([(await start_engine(stack, name)).url])
    assert (await stack.post(chat(model="gpt-4o"))).status_code == status


@pytest.mark.parametrize("name", ["llama.cpp", "sglang"])
@pytest.mark.parametrize("how", ["kill", "drain"])
@pytest.mark.parametrize("body", [chat(model="m"), {"model": "m", "prompt": "Once"}])
async def test_an_answer_goes_on_by_recompute(stack, name, how, body):
    engines = [await start_engine(stack, name) for _ in range(2)]
    await stack.start_gateway([engine.url for engine in engines])
    body = streamed(body | {"max_tokens": 60})
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    first, second = sorted(engines, key=lambda engine: not engine.legs)
    await (first.kill() if how == "kill" else stack.admin("POST", f"/backends/{first.name}/drain"))
    seen = await asking
    # A completion on SGLang would be sampled with other defaults than the chat was.
    field = "input_ids" if name == "sglang" and "messages" in body else "prompt"
    assert isinstance(second.legs[0][field], list) and second.legs[0]["max_tokens"] < 55
    assert seen == await stack.ask(body, second.url)


async def interrupted(stack, engines, how, **fields):
    await stack.start_gateway([engine.url for engine in engines])
    body = chat(model="m", **(fields or {"max_tokens": 60}))
    asking = asyncio.create_task(stack.ask(streamed(body)))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
    first, second = sorted(engines, key=lambda engine: not engine.legs)
    drain = f"/backends/{first.name}/drain?wait=10ms"
    await (first.kill() if how == "kill" else stack.admin("POST", drain))
    return await asking, second


async def test_a_chat_with_no_limit_goes_on_where_the_kv_is_smaller_than_the_context(stack):
    engines = [await start_engine(stack, "sglang") for _ in range(2)]
    for engine in engines:
        engine.most_tokens = 1000
    seen, second = await interrupted(stack, engines, "kill", temperature=0)
    assert seen.finish_reason and second.legs[0]["input_ids"]


@pytest.mark.parametrize("name", ["llama.cpp", "sglang"])
async def test_an_answer_goes_on_from_the_tokens_that_were_drawn(stack, name):
    engines = [await start_engine(stack, name) for _ in range(2)]
    for engine in engines:
        engine.write = lambda ids, count: (
            ["ab"] * count
        )  # As one text they would be split otherwise.
    _, second = await interrupted(stack, engines, "kill")
    ids = second.legs[0].get("input_ids") or second.legs[0]["prompt"]
    assert ids[-5:] == vocabulary.encode("ab") * 5


@pytest.mark.parametrize("name", ["llama.cpp", "sglang"])
@pytest.mark.parametrize("how", ["kill", "drain"])
async def test_an_answer_with_tokens_that_its_text_does_not_show_is_not_moved(stack, name, how):
    engines = [await start_engine(stack, name) for _ in range(2)]
    for engine in engines:
        engine.hidden_tokens = 1
    seen, second = await interrupted(stack, engines, how)
    assert not second.legs
    assert "cannot be told for sure" in seen.error["message"] if how == "kill" else not seen.error


@pytest.mark.parametrize(
    ("name", "extra", "cause"),
    [("tgi", {}, "cannot go on from token ids"), ("sglang", {"regex": "a+"}, "regex")],
)
async def test_an_answer_that_cannot_be_replayed_ends_in_an_error(stack, name, extra, cause):
    engines = [await start_engine(stack, name) for _ in range(2)]
    await stack.start_gateway([engine.url for engine in engines])
    asking = asyncio.create_task(stack.ask(streamed(chat(model="m", max_tokens=300, **extra))))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 2)
    await next(engine for engine in engines if engine.legs).kill()
    seen = await asking
    assert cause in seen.error["message"] and not seen.finish_reason


async def test_an_error_while_a_replay_is_prepared_ends_the_answer(stack, monkeypatch):
    def broken(_):
        raise RuntimeError

    monkeypatch.setattr("gateway.relay.resume.from_text.FromText.check_backend", broken)
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    engines = [await start_engine(stack, "llama.cpp") for _ in range(2)]
    await stack.start_gateway([engine.url for engine in engines])
    asking = asyncio.create_task(stack.ask(streamed(chat(model="m", max_tokens=300))))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 2)
    await next(engine for engine in engines if engine.legs).kill()
    assert (await asking).error["code"] == "internal"


async def test_a_finished_answer_is_whole_even_with_no_done(stack):
    engine = await start_engine(stack, "tgi")
    engine.closing = ""
    await stack.start_gateway([engine.url])
    assert (await stack.ask(streamed(chat(model="m", max_tokens=3)))).finish_reason == "length"


async def test_on_one_slot_a_short_prompt_passes_long_ones(stack):
    engine = await start_engine(stack, "ollama")
    await stack.start_gateway([engine.url], classes={"chat": {"ttft": "1ms"}})
    engine.open.clear()
    asking = []
    for text in ("first " * 900, "long " * 900, "longer " * 900, "short"):
        asking.append(asyncio.create_task(stack.ask(streamed(chat(text, model="m", max_tokens=2)))))
        await eventually(lambda: len(stack.jobs) == len(asking))
    engine.open.set()
    await asyncio.gather(*asking)
    assert [leg["messages"][0]["content"][:5] for leg in engine.legs[:2]] == ["first", "short"]
    assert engine.most_running == 1


async def test_requests_to_a_url_that_hides_engines_are_not_held_back(stack):
    engine = await start_engine(stack, "dynamo")
    await stack.start_gateway([engine.url])
    engine.open.clear()
    body = streamed(chat("long " * 3000, model="m", max_tokens=2))
    asking = asyncio.gather(*(stack.ask(body) for _ in range(12)))
    await eventually(lambda: len(engine.legs) == 12)
    assert not stack.metric("queued_requests")
    engine.open.set()
    await asking


async def test_a_balancer_in_front_of_two_vllms_is_found_out(stack):
    backends, balancer = [await stack.backend(), await stack.backend()], Served()

    async def in_turn(scope, receive, send):
        backends.reverse()
        await backends[0](scope, receive, send)

    await balancer.serve(in_turn)
    stack.push_async_callback(balancer.kill)
    await stack.start_gateway([balancer.url])
    (shown,) = (await stack.admin("GET", "/status")).json()["backends"]
    assert shown["hides_engines"] and not shown["exports_kv"]
    assert (await stack.ask(streamed(chat(max_tokens=4)))).finish_reason

"""No seam changes an answer, whatever parser or defaults its server has."""

import asyncio
from random import Random

import pytest

from gateway.lab.emulator.setup import Habit, Setup
from tests.support.answers import events
from tests.support.sizes import LONG_RUN
from tests.support.stack import chat, eventually, streamed
from tests.support.world import World, direct

pytestmark = pytest.mark.virtual_time

TOOLS = [{"type": "function", "function": {"name": "look"}}]
STORY = streamed(chat(ignore_eos=True, max_tokens=60))


def cut_after(backend, tokens):
    """Its next leg is lost after that many tokens. Later ones are served."""
    submit = backend.core.submit

    def submit_once(call):
        deliver, (choice,) = call.deliver, call.response.choices
        backend.core.submit = submit

        def deliver_until(events):
            deliver(events)
            if len(choice.output) == tokens and not choice.finish_reason:
                backend.core.abort_all()

        call.deliver = deliver_until
        submit(call)

    backend.core.submit = submit_once


async def ask_with_cut(stack, backend, body, tokens):
    cut_after(backend, tokens)
    return await stack.ask(body)


@pytest.mark.parametrize("tools", [False, True], ids=["plain", "tools"])
@pytest.mark.parametrize("habit", Habit)
async def test_a_cut_at_any_token_gives_the_uncut_answer(stack, habit, tools):
    setup = Setup(habit.endswith("reasoning"), habit)
    (backend,) = await stack.fleet(1, options={"setup": setup}, timeouts={"probe_interval": "1h"})
    for text in ("Hello", "Hi 7") if LONG_RUN else ("Hello",):
        body = streamed(chat(text, max_tokens=24, **{"tools": TOOLS} if tools else {}))
        expected = direct(body, setup)
        for tokens in range(1, expected.usage[1]):
            seen = await ask_with_cut(stack, backend, body, tokens)
            seen.usage = (*seen.usage[:2], expected.usage[2])
            assert seen == expected, tokens
    never = habit is Habit.ADDS_TAG or (habit is Habit.SWALLOWS_LISTS and tools)
    assert stack.metric("moves_total", way="recompute") >= 3 or never


async def test_the_blank_line_before_a_tool_call_survives_a_cut(stack):
    setup = Setup(habit=Habit.DROPS_BLANKS)
    (backend,) = await stack.fleet(1, options={"setup": setup})
    bodies = (streamed(chat(f"Hi {n}", tools=TOOLS, return_token_ids=True)) for n in range(200))
    body = next(b for b in bodies if (a := direct(b, setup)).tool_calls and a.text[-2:] == "e\n")
    expected = direct(body, setup)
    tokens = len(expected.token_ids) - expected.token_ids[::-1].index(5 + ord("\n")) - 1
    assert await ask_with_cut(stack, backend, body, tokens) == expected
    assert stack.metric("moves_total", reason="failover") == 1


@pytest.mark.parametrize(
    ("setup", "fields"),
    [
        (Setup(token_limit=30), {"max_tokens": None}),
        (Setup(token_limit=30), {}),
        (Setup(token_limit=30, caps=True), {}),
        (Setup(frequency_penalty=1.5), {}),
        (Setup(presence_penalty=1.5), {"presence_penalty": 0}),
        (Setup(reasons=True), {"thinking_token_budget": 9, "messages": chat("Hi 3")["messages"]}),
    ],
)
async def test_a_servers_defaults_and_a_thinking_budget_do_not_start_again(stack, setup, fields):
    (backend,) = await stack.fleet(1, options={"setup": setup})
    for tokens in (4, 20):
        seen = await ask_with_cut(stack, backend, STORY | fields, tokens)
        assert seen == direct(STORY | fields, setup)


@pytest.mark.parametrize(
    ("setup", "fields"),
    [
        (Setup(presence_penalty=1.0), {}),
        (Setup(repetition_penalty=1.05), {"frequency_penalty": 1}),
        (Setup(habit=Habit.ADDS_TAG), {}),
    ],
)
async def test_what_cannot_be_carried_over_is_made_again(stack, setup, fields):
    (backend,) = await stack.fleet(1, options={"setup": setup})
    assert await ask_with_cut(stack, backend, STORY | fields, 9) == direct(STORY | fields, setup)
    assert stack.metric("moves_total", way="redo") == 1


@pytest.mark.parametrize(
    "setup", [Setup(token_limit=9, caps=True), Setup(True, Habit.FORGETS_REASONING)]
)
async def test_a_hand_off_changes_nothing_either(stack, setup):
    await stack.fleet(options={"setup": setup})
    assert await stack.ask(STORY) == direct(STORY, setup)
    assert stack.metric("handoffs_total", outcome="transferred") == 1


async def test_a_models_name_decides_nothing(stack):
    (backend,) = await stack.fleet(1, options={"model": "gpt-oss-lookalike"})
    body = STORY | {"model": "gpt-oss-lookalike"}
    assert await ask_with_cut(stack, backend, body, 9) == direct(body)


async def test_backends_that_differ_are_not_cut_between(stack):
    backends = [await stack.backend(), await stack.backend(setup=Setup(token_limit=500))]
    await stack.start_gateway([backend.url for backend in backends], policy="aggregated")
    for backend in backends:
        cut_after(backend, 9)
    assert await stack.ask(STORY) == direct(STORY)
    assert stack.metric("moves_total", way="redo") == stack.metric("moves_total") > 0


async def test_with_cuts_off_it_is_handed_off_whole_and_a_drain_says_why_it_stays(stack):
    _, decoder = await stack.fleet(models={"emulated": {"cuts": False}})
    body = STORY | {"max_tokens": 120}
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 3)
    report = (await stack.admin("POST", f"/backends/{decoder.name}/drain")).json()
    assert "cuts setting" in report["unmovable"][0]["reason"]
    assert await asking == direct(body)
    assert "prompt_token_ids" not in decoder.legs[0]["kv_transfer_params"]
    (request,) = (await stack.admin("GET", "/dashboard")).json()["recent"]
    assert "cuts setting" in request["phases"][-1]["not_cut_because"]


async def test_a_drain_waits_until_the_parser_would_go_on_rightly(stack):
    setup = Setup(True, Habit.REOPENS_REASONING)
    await stack.fleet(policy="aggregated", options={"setup": setup})
    body = STORY | {"max_tokens": 120, "thinking_token_budget": 2}
    asking = asyncio.create_task(stack.ask(body))
    await eventually(lambda: stack.jobs and stack.jobs[0].generated > 8)
    route = f"/backends/{stack.jobs[0].backend}/drain"
    while not (report := (await stack.admin("POST", route)).json())["unmovable"]:
        assert not report["empty"]
        await asyncio.sleep(0.005)
    assert "parser would not go on" in report["unmovable"][0]["reason"]
    assert await asking == direct(body, setup) and not stack.metric("moves_total")


async def test_reasoning_that_is_cut_short_is_where_a_direct_call_has_it(stack):
    setup = Setup(reasons=True, habit=Habit.NEEDS_END_OF_REASONING)
    (backend,) = await stack.fleet(1, options={"setup": setup})
    body = chat(max_tokens=4)
    seen = await stack.ask(body)
    assert seen == await stack.ask(body, backend.url) and seen.text and not seen.reasoning


async def test_a_stream_with_no_usage_has_its_fingerprint(stack):
    (backend,) = await stack.fleet(1)
    body = chat(max_tokens=4, stream=True)
    ours, theirs = [events((await stack.post(body, url)).text) for url in (stack.url, backend.url)]
    assert ours[-2]["system_fingerprint"] == theirs[-2]["system_fingerprint"]


@pytest.mark.parametrize("seed", range(10))
def test_tokens_that_came_in_one_event_with_a_stop_are_not_counted(seed):
    body = streamed({"prompt": f"Hi {seed}", "max_tokens": 60, "stop": "e", "logprobs": 0})
    world = World(body, Random(seed))
    world.tokens_per_step = 4  # As when vLLM's front end falls behind its engine.
    world.start()
    assert world.finish() == direct(body)


def test_nor_are_they_once_the_answer_can_no_longer_be_cut():
    body = streamed({"prompt": "hi", "max_tokens": 90, "ignore_eos": True, "stop": ["e"]})
    for seed in range(12):
        world = World(body, Random(seed))
        world.tokens_per_step = 5
        world.start()
        while not world.life.answer.commit.has_begun:
            world.step()
        world.life.answer.resume.why_not = "its frequency penalty has outgrown logit_bias"
        assert world.finish() == direct(body), f"seed {seed}"

"""An answer that cannot go on from its ids is made again, up to what its client has."""

import asyncio
from dataclasses import replace
from itertools import count
from random import Random

import pytest

from gateway.lab.emulator.setup import Habit, Setup
from gateway.lab.hardware.profile import A100
from tests.support.answers import events, from_stream
from tests.support.logs import logged
from tests.support.stack import chat, eventually, streamed
from tests.support.world import PLAIN, World, direct

TOOLS = [{"type": "function", "function": {"name": "look"}}]
STRICT = [{"type": "function", "function": {"name": "look", "strict": True}}]
JSON = {"response_format": {"type": "json_object"}}
PENALTY = {"presence_penalty": 1}
REASONS = Setup(reasons=True)


def with_image(url="data:image/png;base64,AAAA"):
    parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": parts}]}


def sampled(fields, setup):
    """With the seed that a `World` gives it, its answer has all that the fields can bring out."""
    for number in count():
        body = streamed(chat(f"Hi {number}", temperature=1, max_tokens=90)) | fields
        seen = direct(body | {"seed": 7}, setup)
        if "tools" not in fields or (seen.finish_reason == "tool_calls" and "<" not in seen.text):
            return body, seen


def dying_after(tokens, body, setup, then=lambda world: None):
    world = World(body, Random(tokens), setup)
    world.start()
    while world.generated < tokens and not world.ending:
        world.step()
    world.fail("lost")
    then(world)
    return world, world.finish()


EACH_WAY = pytest.mark.parametrize(
    ("fields", "setup", "way"),
    [
        ({"tools": TOOLS}, PLAIN, "forced"),
        ({"tools": TOOLS}, Setup(habit=Habit.DROPS_BLANKS), "forced"),
        ({"tools": TOOLS}, Setup(strict_tools=True), "replayed"),
        ({"tools": TOOLS, "parallel_tool_calls": False}, PLAIN, "replayed"),
        ({"tools": STRICT}, PLAIN, "replayed"),
        ({"tools": TOOLS, "tool_choice": "required"}, REASONS, "replayed"),
        (JSON, PLAIN, "replayed"),
        (JSON, REASONS, "replayed"),
        (JSON, Setup(reasons=True, grammar_in_reasoning=True), "replayed"),
        (PENALTY | {"logprobs": True, "stop": "the river"}, PLAIN, "forced"),
        (PENALTY, REASONS, "replayed"),
        ({"include_reasoning": False}, REASONS, "replayed"),
        (with_image(), PLAIN, "forced"),
        ({}, Setup(True, Habit.FORGETS_REASONING), "replayed"),
    ],
)


@EACH_WAY
@pytest.mark.failure_case(name="a grammar starts again")
def test_a_death_after_any_token_changes_nothing(fields, setup, way):
    body, expected = sampled(fields, setup)
    ways = set()
    for tokens in range(1, expected.usage[1], 4):
        world, seen = dying_after(tokens, body, setup)
        assert replace(seen, usage=seen.usage[:2]) == replace(expected, usage=expected.usage[:2])
        assert world.generated == expected.usage[1]
        calls = [c for e in events(world.stream)[:-2] for c in calls_in(e) if "id" in c]
        assert len(calls) == len(expected.tool_calls)
        ways |= world.redos
    assert ways == {way}


def calls_in(event):
    return event["choices"][0]["delta"].get("tool_calls", ())


def with_another_seed(world):
    """As rounding in 16 bits would, this has the next leg draw other tokens."""
    world.life.answer._request.spare_seed += 1


def test_forced_tokens_do_not_depend_on_the_draw():
    body, expected = sampled({"tools": TOOLS}, PLAIN)
    _, seen = dying_after(expected.usage[1] - 5, body, PLAIN, with_another_seed)
    assert seen == expected


def test_a_call_straight_after_the_reasoning_is_forced_too():
    bodies = (streamed(chat(f"Hi {n}", tools=TOOLS, temperature=1)) for n in count())
    answers = ((body, direct(body | {"seed": 7}, REASONS)) for body in bodies)
    body, expected = next((b, seen) for b, seen in answers if seen.tool_calls and not seen.text)
    world, seen = dying_after(expected.usage[1] - 5, body, REASONS, with_another_seed)
    assert (seen.reasoning, seen.tool_calls) == (expected.reasoning, expected.tool_calls)
    assert world.redos == {"forced"}


def test_a_replay_that_differs_ends_in_an_error_and_adds_no_text():
    body, expected = sampled(JSON, PLAIN)
    world, seen = dying_after(expected.usage[1] - 3, body, PLAIN, with_another_seed)
    assert "came out differently" in seen.error["message"] and len(world.legs) == 2
    assert expected.text.startswith(seen.text) and len(seen.text) > 20


@EACH_WAY
def test_a_drain_closes_a_leg_only_for_a_redo_that_cannot_differ(fields, setup, way):
    body, expected = sampled(fields, setup)
    ways = set()
    for tokens in range(1, expected.usage[1], 9):
        world = World(body, Random(tokens), setup)
        world.start()
        while world.generated < tokens and not world.ending:
            world.step()
        with_another_seed(world)
        world.evict()
        seen = world.finish()
        assert seen == expected if len(world.legs) == 1 else not seen.error
        ways |= world.redos
    assert ways == {way} - {"replayed"}


def test_only_a_stream_that_may_be_replayed_is_given_a_seed():
    def seed_of(body):
        world = World(body, Random(1))
        world.start()
        return world.legs[0].get("seed")

    assert seed_of(streamed(chat(**JSON))) == seed_of(streamed(chat(seed=-1, tools=TOOLS))) == 7
    assert seed_of(streamed(chat(seed=3, **JSON))) == 3
    for body in (streamed(chat()), chat(**JSON), streamed(chat(temperature=0, **JSON))):
        assert seed_of(body) is None


LONG = streamed(chat(min_tokens=80, max_tokens=80, **PENALTY))
SLOW = {"profile": A100.slowed(8)}


async def serving(stack, backends, tokens):
    await eventually(lambda: stack.jobs and stack.jobs[0].generated >= tokens, 60)
    return next(b for b in backends if b.name == stack.jobs[0].backend)


@pytest.mark.virtual_time
async def test_a_long_redo_keeps_the_connection_alive_and_is_logged_as_one_stall(stack, tmp_path):
    timeouts = {"keep_alive": "1s", "first_token": "3s", "between_tokens": "3s"}
    log = tmp_path / "log"
    backends = await stack.fleet(2, "aggregated", SLOW, timeouts=timeouts, request_log=str(log))
    asking = asyncio.create_task(stack.post(LONG))
    await (await serving(stack, backends, 60)).kill()
    response = await asking
    assert from_stream(response.content) == direct(LONG)
    assert response.text.count(": keep-alive") >= 3
    assert stack.metric("moves_total", reason="failover", way="redo") == 1
    (line,) = await logged(log, 1)
    assert line["output_tokens"] == 80 and line["ttft_ms"] < 1000 and line["stall_ms"] > 6000


@pytest.mark.virtual_time
@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(("wait", "moves"), [("0", 0), ("4s", 1), ("10m", 0)])
async def test_a_drain_redoes_only_what_would_outlast_its_wait(stack, is_streamed, wait, moves):
    backends = await stack.fleet(2, "aggregated", SLOW)
    body = LONG if is_streamed else LONG | {"stream": False, "stream_options": None}
    asking = asyncio.create_task(stack.ask(body))
    backend = await serving(stack, backends, 10)
    report = (await stack.admin("POST", f"/backends/{backend.name}/drain?wait={wait}")).json()
    assert report["empty"] == (wait != "0")
    assert await asking == direct(body)
    assert stack.metric("moves_total") == stack.metric("moves_total", way="redo") == moves
    assert stack.metric("moves_total", reason="drain") == moves


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("count", "body"), [(1, LONG), (2, LONG | {"ignore_eos": True})], ids=["alone", "a replay"]
)
async def test_a_drain_leaves_alone_a_stream_that_might_not_go_on(stack, count, body):
    backends = await stack.fleet(count, "aggregated", SLOW)
    asking = asyncio.create_task(stack.ask(body))
    backend = await serving(stack, backends, 10)
    assert (await stack.admin("POST", f"/backends/{backend.name}/drain?wait=2s")).status_code == 202
    assert await asking == direct(body) and sum(len(each.legs) for each in backends) == 1


@pytest.mark.virtual_time
@pytest.mark.parametrize(("url", "hand_offs"), [("data:image/png;base64,AA", 1), ("file:a.png", 0)])
async def test_an_image_is_handed_off_only_if_both_backends_must_see_the_same(
    stack, url, hand_offs
):
    await stack.fleet()
    body = streamed(chat(**with_image(url)))
    assert await stack.ask(body) == direct(body)
    assert stack.metric("handoffs_total", outcome="transferred") == hand_offs


@pytest.mark.virtual_time
@pytest.mark.parametrize("body", [chat(), {"prompt": "Hi"}])
async def test_several_choices_are_streamed_from_the_backend_and_come_back_whole(stack, body):
    (backend,) = await stack.fleet(1)
    body = body | {"n": 3, "temperature": 1, "seed": 5, "logprobs": 1, "max_tokens": 60}
    ours, theirs = [(await stack.post(body, url)).json() for url in (stack.url, backend.url)]
    assert backend.legs[0]["stream"] and len({str(c["logprobs"]) for c in ours["choices"]}) == 3
    for choice in theirs["choices"]:
        choice.get("message", {}).pop("function_call", None)
    assert ours["choices"] == theirs["choices"]
    assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"]


@pytest.mark.virtual_time
async def test_an_answer_that_is_too_large_to_gather_is_refused_and_can_be_streamed(stack):
    (backend,) = await stack.fleet(1, limits={"event_bytes": 20_000})
    body = chat(n=8, temperature=1, logprobs=True, max_tokens=60, ignore_eos=True)
    refused = await stack.post(body)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "answer_too_large")
    assert "20000 bytes" in refused.text and len(backend.legs) == 1
    assert (
        events((await stack.post(streamed(body))).content)[-2]["usage"]["completion_tokens"] == 480
    )
    assert (await stack.post(body | {"n": 1})).status_code == 200


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"stream": True}, {"can_move", "resumable"}),
        ({"stream": True, **JSON}, {"resumable"}),
        ({"stream": True, "n": 2}, set()),
        ({"tools": TOOLS}, {"resumable", "in_one_piece"}),
    ],
)
async def test_the_log_says_what_a_request_could_do(stack, tmp_path, fields, kind):
    await stack.fleet(1, "taichi", request_log=str(log := tmp_path / "log"))
    await stack.post(chat(max_tokens=20, ignore_eos=True, **fields))
    (line,) = await logged(log, 1)
    assert {name for name in ("can_move", "resumable", "in_one_piece") if line[name]} == kind
    told, untold = ("ttft_ms", "predicted_ttft_ms")[:: -1 if line["in_one_piece"] else 1]
    assert line["guarded"] and 0 < line[told] <= line["duration_ms"] and line[untold] is None
    assert stack.metric("ttft_seconds_count") == (not line["in_one_piece"])

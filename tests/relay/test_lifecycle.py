"""Any request, cut anywhere and any number of times, reads as if it had never moved."""

from collections import Counter
from random import Random

import pytest

from gateway.relay.events import HungUp, Landed
from gateway.relay.states import State
from gateway.relay.stitched.shortcut import PlainTokens
from tests.support.sizes import long_variant
from tests.support.world import FAULTS, World, direct, random_setup

BLOCKS = [0, *(pytest.param(block, marks=long_variant) for block in (1, 2, 3))]
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
STRICT_TOOLS = [{"type": "function", "function": {"name": "look_up", "strict": True}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def random_request(random):
    def sometimes(chance=0.2):
        return random.random() < chance

    text = f"SECRET prompt {random.random()} 날씨"
    is_chat = sometimes(0.65)
    body = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
    if sometimes(0.7):
        body |= {"stream": True, "stream_options": {"include_usage": sometimes(0.8)}}
    if sometimes(0.85):
        name = "max_completion_tokens" if is_chat and sometimes(0.4) else "max_tokens"
        body[name] = random.choice([1, 2, 3, 10, 40, 90, 150, 399])
    options = {
        "stop": random.choice(
            [".", [" a", "n w"], ["er t", "e s", "🦙"], ["씨 ", ", "], "</think>"]
        ),
        "include_stop_str_in_output": True,
        "min_tokens": random.choice([1, 2, 9, 30]),
        "ignore_eos": True,
        "frequency_penalty": random.choice([0.5, 1.5, -0.3]),
        "logit_bias": {"262": 1.25},
        "logprobs": True if is_chat else 0,
        "return_token_ids": True,
        "made_up": {"nested": [1]},
        "temperature": 1,
    }
    rare = {"presence_penalty": 1.0, "response_format": {"type": "json_object"}}
    rare |= {"stream_interval": 3, "truncate_prompt_tokens": 9, "echo": not is_chat}
    if is_chat:
        options |= {"tools": TOOLS, "thinking_token_budget": random.choice([2, 7])}
        rare |= {"include_reasoning": False, "tool_choice": "required", "tools": STRICT_TOOLS}
        rare |= {"messages": [{"role": "user", "content": [{"type": "text", "text": text}, IMAGE]}]}
    body |= {name: value for name, value in options.items() if sometimes()}
    body |= {"seed": random.randrange(1000)} if "temperature" in body else {}
    return body | {name: value for name, value in rare.items() if sometimes(0.05)}


def run(seed, move_chance, fault_chance):
    random = Random(seed)
    body, setup = random_request(random), random_setup(random)
    reasons = setup.reasons
    tokens_per_step = 3 if random.random() < 0.2 else 1
    world = World(body, random, setup, tokens_per_step, holds_calls=random.random() < 0.5)
    world.start(hand_off=random.random() < 0.6)
    faults = 0
    while not world.ending:
        dice = random.random()
        if dice < move_chance:
            world.move(with_kv=random.random() < 0.6)
        elif dice < move_chance + fault_chance and faults < 3:
            faults += 1
            world.fail(random.choice(FAULTS)) if random.random() < 0.8 else world.evict()
        else:
            world.step()
    seen = world.finish()
    assert not world.leases and world.reader is None, f"seed {seed}"
    assert "10.0.0.1" not in str(seen.error), f"seed {seed}"
    assert body.get("echo") or "SECRET" not in seen.text + seen.reasoning, f"seed {seed}"
    expected = direct(body, setup)
    if reasons and seen.usage and expected.usage and len(world.legs) > 1:
        # vLLM counts no reasoning after a seam, so we do, by events: the two that hold the tags
        # can be miscounted.
        assert abs((seen.usage[2] or 0) - (expected.usage[2] or 0)) <= 4, f"seed {seed}"
        seen.usage = (*seen.usage[:2], expected.usage[2])
    return world, body, seen, expected


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.failure_case(name="limits and stops start again")
def test_moves_change_nothing(block):
    cuts = Counter()
    for seed in range(block * 500, block * 500 + 500):
        world, body, seen, expected = run(seed, move_chance=0.1, fault_chance=0)
        if expected.error:
            assert seen.error["message"] == expected.error["message"], f"seed {seed}"
            assert not world.stream, f"seed {seed}"
            continue
        assert seen == expected, f"seed {seed}: {body}"
        assert world.generated >= (expected.usage or (0, 0))[1]
        cuts.update(dict.fromkeys(body, world.cuts))
    carried = ("stop", "tools", "frequency_penalty", "logprobs", "min_tokens", "made_up")
    assert all(cuts[name] > 10 for name in carried), cuts
    assert cuts["presence_penalty"] == 0 < cuts["response_format"]  # The second, in reasoning.


@pytest.mark.parametrize("block", BLOCKS)
def test_a_fault_gives_the_whole_answer_or_an_honest_error(block):
    rescued, redos = 0, Counter()
    for seed in range(10_000 + block * 500, 10_500 + block * 500):
        world, body, seen, expected = run(seed, move_chance=0.03, fault_chance=0.03)
        if expected.error:
            assert seen.error, f"seed {seed}"
        elif seen.error:
            assert body.get("stream") and world.rules.why_not_redone, f"seed {seed}: {seen}"
            assert expected.text.startswith(seen.text), f"seed {seed}"
        else:
            assert seen == expected, f"seed {seed}: {body}"
            assert world.generated == (expected.usage or (0, world.generated))[1], f"seed {seed}"
            rescued += world.cuts > 0
            redos.update(world.redos)
    assert rescued > 100 and min(redos["forced"], redos["replayed"]) > 5


def test_plain_tokens_take_the_shortcut_and_it_writes_the_same_bytes(monkeypatch):
    def stream(body):
        world = World(body | {"stream": True, "max_tokens": 60, "ignore_eos": True}, Random(1))
        world.start(hand_off=True)
        world.finish()
        return world.stream

    take, taken = PlainTokens.take, []
    for body in ({"prompt": "hi"}, {"messages": [{"role": "user", "content": "hi"}]}):
        taken.clear()
        monkeypatch.setattr(PlainTokens, "take", lambda *a: taken.append(take(*a)) or taken[-1])
        quick = stream(body)
        monkeypatch.setattr(PlainTokens, "take", lambda *_: None)
        assert quick == stream(body) and sum(map(bool, taken)) > 10


@pytest.mark.failure_case(name="a hang-up between the legs")
def test_a_hang_up_in_any_state_leaves_no_leg_and_no_lease():
    states = set()
    for seed in range(1500):
        random = Random(seed)
        world = World(random_request(random), random)
        world.start(hand_off=True)
        for _ in range(random.choice([0, 1, 2, 3, 4, 8, 20])):
            if not world.ending:
                world.step()
                world.move(with_kv=True) if random.random() < 0.1 else None
        states.add(world.life.state)
        if not world.ending:
            world.feed(HungUp(linger=True))
        while not world.ending:
            world.step()
        assert not world.leases and world.reader is None, f"seed {seed}"
    assert states >= {State.EXPORTING, State.CHOOSING, State.RUNNING, State.CHECKING}


def test_an_event_that_cannot_come_in_a_state_raises():
    world = World({"prompt": "hi"}, Random(1))
    with pytest.raises(RuntimeError, match="Landed cannot come while QUEUED"):
        world.feed(Landed("a"))

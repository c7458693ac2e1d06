"""A prefix is known to the end of any context."""

import json
from random import Random

import pytest

from gateway.apis import CHAT
from gateway.apis.body import Body
from gateway.prompts.prefixes import marks_of_segments
from gateway.prompts.text import prompt_text
from gateway.scheduling.types import Role, Slo
from tests.scheduling.fleet import Fleet
from tests.support.prefixes import prefix_marks

PATIENT = Slo("agent", 10_000, 0.1)


def conversation(messages, size):
    random = Random(0)
    return [{"role": "user", "content": random.randbytes(size // 2).hex()} for _ in range(messages)]


def sized(messages):
    body = Body(CHAT, json.dumps({"model": "m", "messages": messages}).encode())
    text = prompt_text(body)
    return text.size // 4, prefix_marks(body, text, text.size // 4)


def tokens_to_compute(earlier, later):
    fleet = Fleet(Role.DECODE, Role.DECODE, kv=10**7)
    homes = []
    for now, messages in enumerate((earlier, later)):
        tokens, marks = sized(messages)
        job = fleet.arrive(now, tokens, PATIENT, prefix=marks)
        homes += [start.backend for start in fleet.decide(now)]
        to_compute = fleet.backends[job.backend].prefill_tokens
        fleet.scheduler.finished(job, now, completed=False)
    assert homes[0] == homes[1]
    return to_compute


@pytest.mark.parametrize(("messages", "size"), [(400, 10_000), (2, 2_000_000), (5000, 40)])
def test_a_later_turn_is_priced_by_its_new_messages_alone(messages, size):
    earlier, added = conversation(messages, size), conversation(3, 4000)
    assert tokens_to_compute(earlier, earlier + added) == pytest.approx(3000, abs=10)


def test_a_conversation_that_is_edited_far_back_is_known_up_to_there():
    earlier = conversation(400, 10_000)
    later = earlier[:300] + conversation(100, 10_000)
    assert tokens_to_compute(earlier, later) == pytest.approx(250_000, rel=0.03)


@pytest.mark.parametrize(("messages", "size"), [(1, 16 * 2**20), (20_000, 100)])
def test_the_number_of_marks_has_a_bound(messages, size):
    tokens, marks = sized(conversation(messages, size))
    assert len(marks) < 2200 and marks[-1][1] == tokens


def test_text_far_beyond_the_models_context_is_not_hashed():
    body = Body(CHAT, json.dumps({"messages": conversation(1, 8 * 2**20)}).encode())
    assert len(prefix_marks(body, prompt_text(body), tokens=32_768)) < 520


@pytest.mark.parametrize(("messages", "size"), [(40, 2500), (400, 9000), (3000, 400)])
def test_a_simulated_prompt_has_its_marks_where_a_real_one_does(messages, size):
    _, marks = sized([{"role": "user", "content": "x" * (size - len("user\n"))}] * messages)
    simulated = marks_of_segments([(name, size // 4) for name in range(messages)])
    assert [tokens for _, tokens in simulated] == [tokens for _, tokens in marks]

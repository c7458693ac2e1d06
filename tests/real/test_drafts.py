"""Seams under speculative decoding, where one event brings several tokens."""

import uuid

import pytest

from tests.support import answers

pytestmark = pytest.mark.timeout(1800)

# An n-gram drafter gets each line's words right, and its number wrong.
LINES = "".join(f"Day {n}: the cat sat on the mat.\n" for n in range(1, 9))


def drafts(fleet, kind):
    return [fleet.metric(url, f"vllm:spec_decode_num_{kind}_tokens_total") for url in fleet.urls]


def stream(fleet, url, actions=()):
    """Each action runs once the stream has given four more events."""
    body = {"model": fleet.model, "messages": [{"role": "assistant", "content": LINES + "Day"}]}
    body |= {"continue_final_message": True, "add_generation_prompt": False, "ignore_eos": True}
    body |= {"temperature": 0, "max_tokens": 64, "cache_salt": uuid.uuid4().hex}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    lines, actions = [], list(actions)
    with fleet.http.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data:"):
                lines.append(line)
                if actions and len(lines) % 4 == 0:
                    actions.pop(0)()
    assert not actions, "the answer ended too soon"
    return answers.from_stream("\n".join(lines))


def test_a_hand_off_a_migration_and_a_failover(fleet, processes, kill):
    if "vllm:spec_decode_" not in fleet.http.get(f"{fleet.urls[0]}/metrics").text:
        pytest.skip("the backends do not decode speculatively")
    expected = stream(fleet, fleet.urls[0])
    assert 0 < drafts(fleet, "accepted")[0] < drafts(fleet, "draft")[0]
    gateway, before = fleet.start_gateway(processes, "disaggregated"), drafts(fleet, "accepted")
    actions = [lambda: fleet.drain(gateway), lambda: None, lambda: kill(gateway)]
    with (
        fleet.moves(gateway, 1, reason="drain", way="kv"),
        fleet.moves(gateway, 1, reason="failover"),
    ):
        assert stream(fleet, gateway, actions) == expected
    assert fleet.metric(gateway, "taichi_handoffs_total", outcome="transferred") >= 1
    assert fleet.metric(fleet.urls[1], "vllm:spec_decode_num_accepted_tokens_total") > before[1]

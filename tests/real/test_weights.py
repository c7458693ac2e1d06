"""A real vLLM that has other weights under the same name."""

import os

import pytest

from tests.support import answers

OTHER = os.environ.get("TAICHI_TEST_OTHER_WEIGHTS")
pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not OTHER, reason="TAICHI_TEST_OTHER_WEIGHTS is not set"),
]


def test_a_drain_never_hands_an_answer_to_them(fleet, processes):
    flags = ["--backend", fleet.urls[0], "--backend", OTHER, "--policy", "aggregated"]
    gateway = processes.start("serve", *flags, "--admin-key", "admin")
    processes.wait_until_up(gateway, path="/ready")
    fleet.wait_until_probed(gateway)
    body = {"model": fleet.model, "prompt": "The lighthouse keeper", "temperature": 0}
    body |= {"max_tokens": 60, "ignore_eos": True, "stream": True}
    lines = []
    with fleet.http.stream("POST", f"{gateway}/v1/completions", json=body) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if len(lines) == 10:
                began_on = fleet.drain(gateway)["url"]
    direct = {
        url: answers.from_response(fleet.http.post(f"{url}/v1/completions", json=body)).text
        for url in (fleet.urls[0], OTHER)
    }
    assert len(set(direct.values())) == 2
    assert answers.from_stream("\n".join(lines)).text == direct[began_on]

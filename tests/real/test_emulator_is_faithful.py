"""Real vLLM is the judge of the protocol: the emulator's answers have its shapes."""

import pytest

from tests.support import answers

CHAT = {"messages": [{"role": "user", "content": "Count from one to twenty."}]}
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
RUNNING = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}


def shape(value):
    if isinstance(value, dict):
        return [(key, shape(each)) for key, each in sorted(value.items())]
    return shape(value[0]) if isinstance(value, list) and value else type(value).__name__


@pytest.fixture(scope="module")
def emulator(processes):
    url = processes.start("emulate")
    processes.wait_until_up(url)
    return url


@pytest.mark.parametrize("prompt", [CHAT, {"prompt": "1, 2, 3,"}], ids=["chat", "completion"])
@pytest.mark.parametrize(
    "extra",
    [{}, {"stream": True}, USAGE, RUNNING | {"return_token_ids": True}, {"temperature": -1}],
)
def test_same_shapes(fleet, emulator, prompt, extra):
    def ask(url, fields):
        path = "/v1/chat/completions" if prompt is CHAT else "/v1/completions"
        body = prompt | {"max_tokens": 3, "temperature": 0} | fields | extra
        response = fleet.http.post(url + path, json=body)
        parts = answers.events(response.content) if extra.get("stream") else [response.json()]
        return response.status_code, [shape(part) for part in parts]

    assert ask(emulator, {"allowed_token_ids": [270]}) == ask(fleet.urls[0], {"model": fleet.model})


@pytest.mark.parametrize("ids", [False, True], ids=["text only", "with ids"])
@pytest.mark.parametrize("prompt", [CHAT, {"prompt": "1, 2, 3,"}], ids=["chat", "completion"])
def test_a_token_that_is_part_of_a_character_has_the_same_events(fleet, emulator, prompt, ids):
    """`doctor` counts a backend's steps by a completion's events."""

    def ask(url, fields):
        text = {"prompt": "🦙", "add_special_tokens": False}
        part, *rest = fleet.http.post(f"{url}/tokenize", json=text | fields).json()["tokens"]
        if not rest:
            pytest.skip("the model has that character as one token")
        path = "/v1/chat/completions" if prompt is CHAT else "/v1/completions"
        body = prompt | fields | {"max_tokens": 3, "stream": True, "allowed_token_ids": [part]}
        events = answers.events(
            fleet.http.post(url + path, json=body | {"return_token_ids": ids}).content
        )
        return [shape(event) for event in events]

    assert ask(emulator, {}) == ask(fleet.urls[0], {"model": fleet.model})

"""A forwarded /v1/responses, and /v1/messages on real vLLM, through a hand-off."""

from uuid import uuid4

import pytest

from tests.support.answers import events

TEXT = "Here is a list of words: " + "apple river stone cloud " * 30 + "Now tell me a story."
BODIES = {
    "/v1/responses": {"input": TEXT, "max_output_tokens": 12, "made_up": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 12},
}
# Each call has its own ids and time.
OWN = ("id", "item_id", "created_at")


def comparable(value):
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if isinstance(value, dict):
        return {key: comparable(each) for key, each in value.items() if key not in OWN}
    return value


@pytest.fixture(scope="module")
def gateway(fleet, processes):
    return fleet.start_gateway(processes, "disaggregated")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_it_is_what_a_direct_call_gives(fleet, gateway, path, stream):
    def ask(url):
        common = {
            "model": fleet.model,
            "temperature": 0,
            "stream": stream,
            "cache_salt": uuid4().hex,
        }
        response = fleet.http.post(url + path, json=BODIES[path] | common)
        assert response.status_code == 200, response.text
        return comparable(events(response.text) if stream else response.json())

    imported = sum(map(fleet.imported_tokens, fleet.urls))
    assert ask(gateway) == ask(fleet.urls[0])
    assert sum(map(fleet.imported_tokens, fleet.urls)) > imported + 100
    fleet.assert_no_block_is_pinned()


def test_counting_and_tokenizing_pass_through(fleet, gateway):
    for path in ("/v1/messages/count_tokens", "/tokenize"):
        body = {"model": fleet.model, "messages": BODIES["/v1/messages"]["messages"]}
        through, direct = (
            fleet.http.post(url + path, json=body) for url in (gateway, fleet.urls[0])
        )
        assert through.status_code == 200 and through.json() == direct.json()


def test_a_stored_response_is_found_and_continued(fleet, gateway):
    body = {"model": fleet.model, "temperature": 0} | BODIES["/v1/responses"]
    first = fleet.http.post(f"{gateway}/v1/responses", json=body).json()
    path = f"/v1/responses/{first['id']}"
    if not any(fleet.http.get(url + path).is_success for url in fleet.urls):
        pytest.skip("the backends do not have VLLM_ENABLE_RESPONSES_API_STORE=1")
    assert fleet.http.get(gateway + path).json()["output"] == first["output"]
    body |= {"previous_response_id": first["id"], "input": "Go on."}
    for _ in range(2):
        second = fleet.http.post(f"{gateway}/v1/responses", json=body).json()
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]

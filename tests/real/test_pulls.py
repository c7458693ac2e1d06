"""A drained backend's session has its next turn served from KV that is pulled from it."""

from uuid import uuid4

import pytest

pytestmark = pytest.mark.timeout(900)

NOTES = "Here are my notes: " + " ".join(f"lighthouse {n} has {n * n} steps." for n in range(40))
FIRST = [{"role": "user", "content": NOTES}]
SECOND = [
    *FIRST,
    {"role": "assistant", "content": "I have read them."},
    {"role": "user", "content": "Write a story about one of them."},
]
# Each API's body for a conversation, and its text and cached tokens in an answer.
APIS = {
    "/v1/chat/completions": (
        lambda turns: {"messages": turns, "max_tokens": 16},
        lambda a: (a["choices"][0]["message"], a["usage"]["prompt_tokens_details"]),
    ),
    "/v1/completions": (
        lambda turns: {"prompt": " ".join(t["content"] for t in turns) + " Once", "max_tokens": 16},
        lambda a: (a["choices"][0], a["usage"]["prompt_tokens_details"]),
    ),
    "/v1/messages": (
        lambda turns: {"messages": turns, "max_tokens": 16},
        lambda a: (a["content"][0], {"cached_tokens": a["usage"]["cache_read_input_tokens"]}),
    ),
    "/v1/responses": (
        lambda turns: {"input": turns, "max_output_tokens": 16, "store": False},
        lambda a: (a["output"][0]["content"][0], a["usage"]["input_tokens_details"]),
    ),
}


def admin(fleet, gateway, backend, action):
    route = f"{gateway}/admin/backends/{backend['name']}/{action}"
    fleet.http.post(route, headers=fleet.admin).raise_for_status()


@pytest.fixture(scope="module")
def gateway(fleet, processes, tmp_path_factory):
    config = tmp_path_factory.mktemp("pulls") / "gateway.yaml"
    config.write_text("version: 1\nclasses: {chat: {ttft: 5m, tpot: 10s}}\ntimeouts: {probe: 30s}")
    flags = [part for url in fleet.urls for part in ("--backend", url)]
    url = processes.start("serve", *flags, "--config", str(config), "--admin-key", "admin")
    processes.wait_until_up(url, path="/ready")
    fleet.wait_until_probed(url)
    fleet.http.post(f"{url}/v1/responses", json={})  # Its samples are computed too.
    # Until the gateway has timed a backend it takes it for a GPU, where so short a pull is no gain.
    source = fleet.backends(url)[0]
    admin(fleet, url, source, "drain")
    for _ in fleet.urls[1:] * 2:
        body = {"prompt": NOTES[:600], "max_tokens": 8, "ignore_eos": True}
        body |= {"model": fleet.model, "cache_salt": uuid4().hex}
        fleet.http.post(f"{url}/v1/completions", json=body).raise_for_status()
    admin(fleet, url, source, "undrain")
    return url


@pytest.mark.parametrize("path", APIS)
def test_it_has_the_same_greedy_text_and_is_not_computed_again(fleet, gateway, path):
    body, read = APIS[path]

    def ask(url, turns, salt):
        fields = {"model": fleet.model, "temperature": 0, "cache_salt": salt}
        # A completion has no messages, by whose ends a turn would be known.
        named = {"x-session-id": salt} if path == "/v1/completions" else {}
        response = fleet.http.post(url + path, json=body(turns) | fields, headers=named)
        assert response.is_success, response.text
        said, details = read(response.json())
        text = said.get("content") or said.get("text") or said["reasoning"]
        return text, details["cached_tokens"]

    def computed():
        name = "vllm:prompt_tokens_by_source_total"
        return sum(fleet.metric(url, name, source="local_compute") for url in fleet.urls)

    (source, *others), salt = fleet.backends(gateway), uuid4().hex
    expected, _ = ask(source["url"], SECOND, uuid4().hex)
    began = computed()
    for other in others:
        admin(fleet, gateway, other, "drain")
    ask(gateway, FIRST, salt)
    for other in others:
        admin(fleet, gateway, other, "undrain")
    first, imported = computed() - began, sum(map(fleet.imported_tokens, fleet.urls))
    pulls = fleet.metric(gateway, "taichi_pulls_total", outcome="pulled")
    admin(fleet, gateway, source, "drain")
    try:
        text, cached = ask(gateway, SECOND, salt)
    finally:
        admin(fleet, gateway, source, "undrain")
    second = computed() - began - first
    imported = sum(map(fleet.imported_tokens, fleet.urls)) - imported
    print(f"{path}: computed {first:.0f}, then {second:.0f}; moved {imported:.0f}; cached {cached}")
    assert text == expected
    assert fleet.metric(gateway, "taichi_pulls_total", outcome="pulled") == pulls + 1
    assert min(imported, cached) > 0.7 * first and second < 0.4 * first
    fleet.assert_no_block_is_pinned()

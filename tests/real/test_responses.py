"""Forwarded responses that real vLLM aborts, or runs in the background."""

import json
import time

import pytest

from tests.support.answers import events
from tests.support.collector import wait_for

pytestmark = pytest.mark.timeout(900)

FORWARDED = {"temperature": 0, "made_up": 1}
STORY = FORWARDED | {"input": "Write a long story about a lighthouse keeper."}
LONG = STORY | {"max_output_tokens": 80, "ignore_eos": True}
RED = {"authorization": "Bearer red"}


@pytest.fixture
def gateway(fleet, processes, tmp_path):
    config = {"version": 1, "tenants": {"red": {"keys": ["red"], "streams": 1}}}
    (path := tmp_path / "gateway.yaml").write_text(json.dumps(config))
    url = fleet.start_gateway(processes, "aggregated", "--config", str(path))
    yield url
    processes.kill(url)


@pytest.fixture
def post(fleet, gateway):
    def call(body):
        body = body | {"model": fleet.model}
        reply = fleet.http.post(f"{gateway}/v1/responses", json=body, headers=RED)
        if "VLLM_ENABLE_RESPONSES_API_STORE" in reply.text:
            pytest.skip("the backends do not have VLLM_ENABLE_RESPONSES_API_STORE=1")
        return reply

    return call


@pytest.fixture
def abort(fleet, gateway):
    def call():
        url = fleet.serving(gateway)["url"]
        if fleet.http.post(f"{url}/pause").status_code == 404:
            pytest.skip("the backends do not have VLLM_SERVER_DEV_MODE=1")
        time.sleep(1)
        fleet.http.post(f"{url}/resume")

    return call


@pytest.mark.parametrize("more", [{}, {"stop": ["e"]}, {"skip_special_tokens": False}])
def test_one_that_ends_by_itself_is_completed(post, more):
    response = post(FORWARDED | {"input": "Say yes."} | more).json()
    assert (response["status"], response["output_messages"]) == ("completed", None)


def test_an_aborted_stream_fails(fleet, gateway, abort):
    body, lines = LONG | {"model": fleet.model, "stream": True}, []
    with fleet.http.stream("POST", f"{gateway}/v1/responses", json=body, headers=RED) as reply:
        for line in reply.iter_lines():
            lines.append(line)
            if len(lines) == 30:
                abort()
    kinds = [event["type"] for event in events("\n".join(lines))]
    assert kinds[-3:] == ["response.output_text.delta", "response.failed", "error"]


def test_an_aborted_background_response_reads_as_failed(fleet, gateway, post, abort):
    url = f"{gateway}/v1/responses/{post(LONG | {'background': True}).json()['id']}"
    time.sleep(2)
    abort()
    wait_for(lambda: fleet.http.get(url, headers=RED).json()["status"] != "queued")
    assert fleet.http.get(url, headers=RED).json()["status"] == "failed"


def test_a_background_response_is_limited_billed_and_waited_for(fleet, gateway, post):
    url = f"{gateway}/v1/responses/{post(LONG | {'background': True}).json()['id']}"
    assert post(LONG | {"background": True}).status_code == 429
    drain = f"{gateway}/admin/backends/{fleet.serving(gateway)['name']}/drain"
    assert fleet.http.post(drain, headers=fleet.admin).json()["streams"] == 1
    assert fleet.http.post(f"{drain}?wait=5m", headers=fleet.admin).json()["empty"]
    usage = fleet.http.get(url, headers=RED).json()["usage"]
    for kind in ("input", "output"):
        assert (
            fleet.metric(gateway, "taichi_tokens_total", direction=kind) == usage[f"{kind}_tokens"]
        )

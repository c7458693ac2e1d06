"""`service_tier: "flex"` asks for the class `batch`."""

import pytest

from tests.support.stack import chat

pytestmark = pytest.mark.virtual_time

BODIES = {
    "/v1/chat/completions": chat(max_tokens=2),
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
}


@pytest.mark.parametrize("path", BODIES)
async def test_it_is_batch_work_unless_a_header_names_another_class(stack, path):
    await stack.fleet(1)
    for tier, header, name in (
        ("flex", "", "batch"),
        ("flex", "agent", "agent"),
        ("priority", "", "chat"),
    ):
        body = BODIES[path] | {"service_tier": tier}
        reply = await stack.http.post(stack.url + path, json=body, headers={"x-slo-class": header})
        assert stack.metric("slo_requests_total", slo_class=name, outcome="met") == 1
        assert "responses" not in path or reply.json()["service_tier"] == tier


async def test_a_tenant_that_may_not_use_the_class_is_told_which_field_asked_for_it(stack):
    await stack.fleet(1, tenants={"red": {"keys": ["red"], "classes": ["chat"]}})
    body, key = chat(max_tokens=2, service_tier="flex"), {"x-api-key": "red"}
    refused = await stack.post(body, headers=key)
    assert (refused.status_code, refused.json()["error"]["param"]) == (403, "service_tier")
    assert (await stack.post(body, headers=key | {"x-slo-class": "chat"})).is_success


async def test_one_that_finds_no_backend_fails_as_batch_work(stack):
    await (backend := await stack.backend()).kill()
    await stack.start_gateway([backend.url], wait=False)
    assert (await stack.post(chat(service_tier="flex"))).status_code == 503
    assert stack.metric("slo_requests_total", slo_class="batch", outcome="failed") == 1

"""Keys' names, revoked keys, limits for each key, and the weight of cached tokens."""

import asyncio
import re
from hashlib import sha256

import pytest

from gateway.backends.metrics_text import samples
from gateway.config import Settings, validate
from gateway.errors import UsageError
from tests.support.logs import logged, turns
from tests.support.stack import chat, eventually, streamed

SHORT = chat(max_tokens=2, ignore_eos=True)
ALICE, BOB = {"name": "alice", "key": "k-one"}, {"name": "bob", "key": "k-two"}


def using(key):
    return {"headers": {"x-api-key": key}}


def team(*keys, **settings):
    return {"team": {"keys": list(keys), **settings}}


async def statuses(stack, *keys, url=None):
    return [(await stack.post(SHORT, url, **using(key))).status_code for key in keys]


async def test_the_log_tells_keys_apart_and_metrics_show_only_their_names(stack, tmp_path):
    await stack.fleet(1, tenants=team(ALICE, BOB, "k-three"), request_log=(log := tmp_path / "l"))
    await statuses(stack, "k-one", "k-three")
    await stack.http.get(f"{stack.url}/v1/models", **using("k-one"))
    fingerprint = sha256(b"k-three").hexdigest()[:8]
    assert [line["key"] for line in await logged(log, 2)] == ["alice", f"sha256:{fingerprint}"]
    calls = [stack.metric("key_calls_total", key=name, status="valid") for name in ("alice", "")]
    assert calls == [2, 1]
    page = (await stack.http.get(f"{stack.url}/metrics", **using("admin"))).text
    assert 'taichi_key_calls_total{key="bob",status="valid",tenant="team"} 0.0' in page
    assert fingerprint not in page and "k-one" not in page + log.read_text()


async def test_a_revoked_or_removed_keys_calls_are_refused_and_counted(stack, tmp_path):
    log = tmp_path / "log"
    await stack.fleet(1, tenants=team(ALICE, BOB | {"revoked": True}), request_log=log)
    revoked, wrong = [await stack.post(SHORT, **using(key)) for key in ("k-two", "other")]
    assert (revoked.status_code, revoked.text) == (401, wrong.text)
    for _ in range(2):
        stack.reconfigure(tenants=team(BOB))
    assert await statuses(stack, "k-one", "k-one", "k-two") == [401, 401, 200]
    counts = [stack.metric("key_calls_total", key=n, status="revoked") for n in ("alice", "bob")]
    assert counts == [2, 1] and len(await logged(log, 1)) == 1


async def test_revoking_the_last_key_lets_nobody_in(stack):
    await stack.fleet(1, api_keys=ALICE | {"revoked": True})
    assert await statuses(stack, "k-one", "") == [401, 401]


@pytest.mark.parametrize("shared", [False, True])
async def test_a_runaway_key_does_not_spend_its_teams_allowance(stack, steady_redis, shared):
    limits = {"requests_per_minute": 5, "per_key": {"requests_per_minute": 2}}
    given = team(ALICE, BOB | {"requests_per_minute": 9}, **limits)
    await stack.fleet(1, tenants=given, redis=steady_redis() if shared else None)
    assert await statuses(stack, *["k-one"] * 8) == [200] * 2 + [429] * 6
    refused = await stack.post(SHORT, **using("k-one"))
    assert "team/alice: 2 requests a minute" in refused.text
    assert 12 < int(refused.headers["retry-after"]) <= 30
    served = await stack.post(SHORT, **using("k-two"))
    assert [served.headers[f"x-ratelimit-{n}-requests"] for n in ("limit", "remaining")] == [*"52"]
    assert await statuses(stack, *["k-two"] * 3) == [200, 200, 429]
    assert stack.metric("refusals_total", cause="rate_limit_exceeded") == 8


async def test_a_request_that_its_tenant_refuses_gives_its_keys_stream_back(stack):
    await stack.fleet(1, tenants=team(ALICE, BOB, streams=1, per_key={"streams": 1}))
    running = asyncio.create_task(stack.post(streamed(chat(ignore_eos=True)), **using("k-one")))
    await eventually(lambda: stack.jobs)
    assert await statuses(stack, "k-two") == [429]
    running.cancel()
    await eventually(lambda: not stack.gateway.api.calls)
    assert await statuses(stack, "k-two", "k-one") == [200, 200]


async def test_a_keys_limit_holds_across_replicas(stack, steady_redis):
    given = team("k-one", "k-two", per_key={"requests_per_minute": 2})
    one, other = await stack.replicas([await stack.backend()], steady_redis(), tenants=given)
    assert await statuses(stack, "k-one", "k-one", url=one) == [200, 200]
    assert await statuses(stack, "k-one", "k-two", url=other) == [429, 200]


@pytest.mark.virtual_time
@pytest.mark.parametrize(("weight", "served"), [(None, 2), (0.1, 5)])
async def test_cached_tokens_count_at_their_weight(stack, tmp_path, weight, served):
    log, given = tmp_path / "log", team(ALICE, tokens_per_minute=10_000, cached_token_weight=weight)
    await stack.fleet(1, tenants=given, request_log=log)
    body, codes = turns(1, words=1000), []
    for _ in range(5):
        body["messages"].append({"role": "user", "content": "Go on."})
        codes.append((await stack.post(body, **using("k-one"))).status_code)
    assert codes == [200] * served + [429] * (5 - served)
    lines = await logged(log, 5)
    assert lines[1]["cached_tokens"] > 0.95 * lines[1]["input_tokens"] > 3000
    cached, given, output = (
        sum(line[f"{kind}_tokens"] for line in lines) for kind in ("cached", "input", "output")
    )
    assert [
        stack.metric("model_tokens_total", tenant="team", model="emulated", kind=kind)
        for kind in ("cached", "uncached", "output")
    ] == [cached, given - cached, output]


@pytest.mark.virtual_time
async def test_a_turn_needs_room_only_for_what_it_adds_but_pays_if_it_was_cold(stack):
    given = team(ALICE, tokens_per_minute=8000, cached_token_weight=0)
    backends, body = await stack.fleet(2, "aggregated", tenants=given), chat(" the" * 6000)
    body["max_tokens"] = 1
    codes = [(await stack.post(body, **using("k-one"))).status_code]
    await next(backend for backend in backends if backend.legs).kill()
    codes += [(await stack.post(body, **using("k-one"))).status_code for _ in range(2)]
    assert codes == [200, 200, 429]


@pytest.mark.parametrize(
    ("tenant", "message"),
    [
        ({"keys": [{"name": "alice", "env": "KEY"}]}, r"keys.0: has no key; write"),
        ({"keys": [ALICE | {"nam": "a"}]}, "did you mean name"),
        ({"keys": [ALICE | {"name": "Alice Smith"}]}, r"keys.0.name: must be 1 to 128"),
        ({"keys": [ALICE | {"name": "k-one"}]}, "must not be a key"),
        ({"keys": [ALICE | {"key": "${KEY}"}]}, r"keys.0.key: is a placeholder"),
        ({"keys": [ALICE | {"revoked": None}]}, "revoked is empty"),
        ({"keys": [ALICE, BOB | {"name": "alice"}]}, "same name"),
        ({"keys": ["k-one", ALICE | {"revoked": True}]}, "listed twice"),
        ({"keys": {"alice": "k-one"}}, r"\{name: NAME, key: KEY\}"),
        ({"keys": ["k-one"], "cached_token_weight": 10}, "cached_token_weight: .* 1"),
        ({"keys": ["k-one"], "cached_token_weight": False}, "from 0 to 1"),
        ({"keys": ["k-one"], "cached_token_weight": "nan"}, "cached_token_weight"),
    ],
)
def test_a_wrong_entry_is_named_and_its_key_is_not(tenant, message):
    with pytest.raises(UsageError, match=message) as error:
        validate(Settings, {"tenants": {"team": tenant}})
    assert "k-one" not in str(error.value)


async def test_metrics_show_names_only_to_their_key_and_totals_to_anyone(stack):
    tenants = team(ALICE, BOB) | {"ops": {"keys": ["k-ops"]}}
    await stack.fleet(1, tenants=tenants, metrics_key="reader")
    await statuses(stack, "k-one", "k-two", "k-ops")

    async def page(key):
        return (await stack.http.get(f"{stack.url}/metrics", **using(key))).text

    def total(text, name):
        return sum(value for _, value in samples(text, f"taichi_{name}_total"))

    named = await page("reader")
    assert 'key="alice"' in named and 'tenant="ops"' in await page("admin")
    for key in ("stranger", "k-one"):
        text = await page(key)
        assert not re.search(r'"(alice|bob|team|ops)"', text)
        assert len(samples(text, "taichi_key_calls_total")) == 1
        for name in ("tokens", "model_tokens", "tenant_requests", "key_calls"):
            assert total(text, name) == total(named, name) > 0
    assert (await stack.http.get(f"{stack.url}/admin/status", **using("reader"))).status_code == 401

"""What /admin/dashboard says of real requests."""

import asyncio
from time import time

import httpx
import msgspec
import pytest

from gateway.dashboard import gathering
from gateway.lab.hardware.profile import A100
from tests.support.logs import turns
from tests.support.stack import ADMIN, chat, eventually, streamed

SHORT = streamed(chat(max_tokens=5, ignore_eos=True))
RED, BLUE = {"x-api-key": "k-red"}, {"x-api-key": "k-blue"}
TENANTS = {
    "red": {"keys": [{"name": "laptop", "key": "k-red"}]},
    "blue": {"keys": "k-blue", "requests_per_minute": 1},
}
virtual_time = pytest.mark.virtual_time


async def shown(stack, url=None, **query):
    response = await stack.http.get(
        f"{url or stack.url}/admin/dashboard", params=query, headers=ADMIN
    )
    return response.json()


async def ids(stack, **query):
    return sorted(row["request_id"] for row in (await shown(stack, **query))["recent"])


@virtual_time
async def test_a_request_is_found_by_each_of_its_names_and_its_time(stack):
    await stack.fleet(1, tenants=TENANTS)
    long_id = "a-very-long-request-id-" + "7" * 40
    mine = RED | {"x-request-id": long_id, "x-session-id": "Her-Own", "x-slo-class": "batch"}
    await stack.post(SHORT | {"user": "Zoë Straße"}, headers=mine)
    await stack.post(SHORT | {"user": "bob"}, headers=BLUE | {"x-request-id": "other"})
    (row,) = (await shown(stack, text=long_id))["recent"]
    names = " ZOË ", "strasse zoë", "laptop", "red", "red batch", "Her-Own", row["session"]
    for text in (*names, long_id[:16]):
        assert await ids(stack, text=text) == [long_id], text
    assert await ids(stack, text="red bob") == await ids(stack, text="r.d") == []
    assert len(await ids(stack, since=time() - 300, until=time() + 300)) == 2
    assert await ids(stack, until=time() - 300) == await ids(stack, since=time() + 300) == []


@virtual_time
async def test_an_exact_name_is_preferred_and_can_be_asked_for(stack):
    await stack.fleet(1)
    users = ["alice", "alice2", "chat", "malice", "x\n\x01alice"]
    for number, user in enumerate(users):
        await stack.post(SHORT | {"user": user}, headers={"x-request-id": str(number)})
    for text, found in {
        "Alice": "0",
        "alice emul": "0",
        "lice": "0134",
        "alice*": "0134",
        '"lice"': "",
        "chat": "01234",
        "user:chat": "2",
        'user:"alice2" class:chat': "1",
        "key:alice": "",
    }.items():
        assert await ids(stack, text=text) == list(found), text
    exact, partial = [(await shown(stack, text=text))["found"] for text in ("alice", "lice")]
    assert (exact["results"], exact["is_exact"], exact["put_aside"]) == ({"met": 1}, True, 3)
    assert (partial["is_exact"], partial["put_aside"]) == (False, 0)
    await stack.post(SHORT | {"user": "malice", "model": "gpt-9"}, headers={"x-request-id": "404"})
    assert await ids(stack, text="alice", results="left") == []
    assert await ids(stack, text="gpt-9") == await ids(stack, text="model_not_found") == ["404"]


@virtual_time
async def test_moved_streams_are_found_by_backend_and_reason(stack):
    backends = await stack.fleet(2, "aggregated", {"profile": A100})

    async def move(name, act):
        body = SHORT | {"max_tokens": 200}
        asked = asyncio.create_task(stack.post(body, headers={"x-request-id": name}))
        await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
        source = next(each for each in backends if each.name == stack.jobs[0].backend)
        assert name in await ids(stack, text=source.name, results="running")
        await act(source)
        await asked
        await stack.admin("POST", f"/backends/{source.name}/undrain")
        return source

    await move("drained", lambda source: stack.admin("POST", f"/backends/{source.name}/drain"))
    dead = await move("rescued", lambda source: source.kill())
    await eventually(lambda: stack.metric("backends_usable") == 1)
    await stack.post(SHORT, headers={"x-request-id": "stayed"})
    both = ["drained", "rescued"]
    assert await ids(stack, text="drain") == await ids(stack, text="moved:drain") == ["drained"]
    assert await ids(stack, text=f"backend:{dead.name} failover") == ["rescued"]
    assert await ids(stack, text=dead.name) == await ids(stack, text="moved:*") == both


@virtual_time
async def test_a_failed_transfer_is_not_blamed_on_the_backend_that_was_to_get_it(stack):
    prefiller, decoder = await stack.fleet()

    async def lose_the_source(*_):
        decoder.script = None
        await prefiller.kill()
        await asyncio.sleep(3)
        return "emulate"

    decoder.script = lose_the_source
    await stack.post(SHORT)
    (row,) = (await shown(stack))["recent"]
    (failed,) = [phase for phase in row["phases"] if "fault" in phase]
    assert row["cause"] == "backend_fault"
    assert decoder.name not in (row["cause_backend"], failed.get("failed_backend"))


@virtual_time
async def test_a_rank_is_not_safe_to_restart_while_another_behind_its_address_is_in_use(stack):
    (backend,) = await stack.fleet(1, options={"ranks": 2})
    await eventually(lambda: stack.metric("backends_usable") == 2)
    first, second = stack.gateway.cluster.servers
    await stack.admin("POST", f"/backends/{first}/drain")
    drain = (await shown(stack))["drains"][first]
    assert drain["empty"] and drain["ranks_in_use"] == [second]
    await stack.admin("POST", f"/backends/{backend.name}/drain")
    assert (await shown(stack))["drains"][first]["ranks_in_use"] == []


@virtual_time
async def test_running_hung_up_and_refused_requests_are_listed_and_overload_shows(stack):
    backend = await stack.backend(profile=A100)
    await stack.start_gateway([{"url": backend.url, "max_sequences": 1}], tenants=TENANTS)

    def post(name, key=RED, body=SHORT, **more):
        return asyncio.create_task(stack.post(body, headers=key | {"x-request-id": name}, **more))

    asked = [post("runs", body=SHORT | {"max_tokens": 300})]
    await eventually(lambda: backend.legs)
    asked.append(post("waits", BLUE))
    with pytest.raises(httpx.ReadTimeout):
        await post("leaves", timeout=0.2)
    await asyncio.gather(post("refused", BLUE), post("stranger", {}), asyncio.sleep(2))
    state = await shown(stack)
    rows = {row["request_id"]: row for row in state["recent"]}
    results = {"runs": "running", "waits": "running", "leaves": "left", "refused": "refused"}
    assert {name: row["result"] for name, row in rows.items()} == results
    assert rows["runs"]["output_tokens"] and rows["runs"]["phases"][-1]["name"] == "decode"
    assert rows["waits"]["cause"] in ("queue", "room") and rows["waits"]["phases"][-1]["ms"] > 2000
    assert (state["queue"], state["late"], state["live"]) == (1, 1, 2)
    assert 2000 < state["oldest_wait_ms"] < 2500 and state["verdict"].startswith("Overload")
    assert state["refusals"] == {"rate_limit_exceeded": 1}
    assert await ids(stack, results="refused,left") == ["leaves", "refused"]
    await asyncio.gather(*asked)
    after = await shown(stack)
    assert after["found"]["results"] == {"met": 1, "missed": 1, "left": 1, "refused": 1}


@virtual_time
@pytest.mark.parametrize(
    ("policy", "name"), [("aggregated", "prefill"), ("disaggregated", "hand-off")]
)
async def test_an_answer_in_one_piece_is_not_shown_as_all_prefill_or_hand_off(stack, policy, name):
    await stack.fleet(2, policy, {"profile": A100})
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = chat(max_tokens=200, ignore_eos=True, tools=tools)
    await stack.post(body, headers={"x-slo-tpot-ms": "1"})
    (row,) = (await shown(stack))["recent"]
    last = row["phases"][-1]
    assert (last["name"], last["with_decode"]) == (name, True)
    assert last["ms"] > 0.9 * row["duration_ms"] and row["cause"] == "tight_slo"


@virtual_time
async def test_a_timeline_covers_the_upload_and_adds_up(stack):
    await stack.fleet()

    async def slowly():
        yield b" "
        await asyncio.sleep(2)
        yield msgspec.json.encode(SHORT)

    await stack.http.post(f"{stack.url}/v1/chat/completions", content=slowly())
    (row,) = (await shown(stack))["recent"]
    spent = {phase["name"]: phase["ms"] for phase in row["phases"]}
    assert list(spent) == ["upload", "tokenize", "queue", "prefill", "hand-off", "decode"]
    assert spent["upload"] > 1900
    assert sum(spent.values()) == pytest.approx(row["duration_ms"], abs=0.1)


@virtual_time
async def test_our_errors_say_why_and_a_backends_words_are_not_kept(stack):
    (backend,) = await stack.fleet(1)
    quoting = b'{"error": {"message": "Cannot read: my secret prompt"}}'
    backend.script = lambda _, reply: reply.write(quoting, 400, "application/json", last=True)
    assert "secret" in (await stack.post(SHORT)).text
    await stack.admin("POST", f"/backends/{backend.name}/drain")
    refused = await stack.post(SHORT)
    state = await shown(stack)
    assert "secret" not in str(state) and state["refusals"] == {"no_backend": 1}
    messages = {row["status"]: row["message"] for row in state["recent"]}
    assert messages == {400: "", 503: refused.json()["error"]["message"]}


@virtual_time
async def test_sessions_cache_hits_and_cold_turns(stack):
    backends = await stack.fleet(2, "taichi", {"connector": None})
    body = turns(1)
    for turn in range(3):
        if turn == 2:
            await next(backend for backend in backends if backend.legs).kill()
            await eventually(lambda: stack.metric("backends_usable") == 1)
        body["messages"].append({"role": "user", "content": "Go on."})
        await stack.post(body)
    state = await shown(stack)
    assert state["turns"] == {"new": 1, "warm": 1, "backend_gone": 1}
    assert 0.25 < state["tokens"]["cached"] / state["tokens"]["input"] < 0.34
    assert state["fleets"][0]["sessions"] == 1
    assert {b["up"]: b["sessions"] for b in state["backends"]} == {True: 1, False: 0}


@virtual_time
async def test_every_move_is_counted_though_few_are_listed(stack):
    await stack.fleet()
    for _ in range(7):
        await stack.post(SHORT)
    state = await shown(stack)
    assert state["move_counts"] == {"hand-off": 7} and len(state["moves"]) == 4


@virtual_time
async def test_no_text_of_a_users_keeps_a_request_from_being_listed(stack):
    await stack.fleet(1)
    for user in rb"\ud800", rb"\u0000\n":
        body = b'{"model": "emulated", "prompt": "Hi", "max_tokens": 1, "user": "%s"}' % user
        await stack.http.post(f"{stack.url}/v1/completions", content=body)
    assert len((await shown(stack))["recent"]) == 2


@virtual_time
async def test_a_bad_search_is_refused_and_a_key_is_not_repeated(stack):
    await stack.fleet(1, tenants=TENANTS)
    keys = [{"text": text} for text in ("k-red", 'key:"k-red"', "admin")]
    bad = {"since": "nan"}, {"until": "noon"}, {"results": "slow"}, {"text": "x" * 257}
    for query in (*bad, {"before_number": "9" * 30}, *keys):
        response = await stack.admin("GET", "/dashboard", params=query)
        assert response.status_code == 400 and "k-red" not in response.text
        assert "Expected" not in response.text and "$." not in response.text
    assert (await stack.http.get(f"{stack.url}/admin/dashboard", headers=RED)).status_code == 401


async def test_replicas_show_the_same_whole_and_say_when_one_is_left_out(
    stack, steady_redis, monkeypatch
):
    urls = await stack.replicas([await stack.backend()], steady_redis())
    for number in range(25):
        await stack.post(SHORT, urls[number % 2], headers={"x-request-id": f"r{number}"})
    for url in urls:
        state = await shown(stack, url)
        assert state["attainment"]["chat"]["requests"] == len(state["points"]) == 25
        assert state["replicas"] == {"answered": 2, "all": 2}
        last = state["recent"][-1]
        older = await shown(stack, url, before=last["timestamp"], before_number=last["number"])
        listed = [row["request_id"] for row in state["recent"] + older["recent"]]
        assert listed == [f"r{number}" for number in reversed(range(25))]
    stack.gateways[0].peers.on_dashboard = lambda _: None
    monkeypatch.setattr(gathering, "PATIENCE", 0.05)
    assert (await shown(stack, urls[1]))["replicas"] == {"answered": 1, "all": 2}


async def test_exact_matches_on_one_replica_put_aside_partial_ones_on_another(stack, steady_redis):
    urls = await stack.replicas([await stack.backend()], steady_redis())
    for url, user in zip(urls, ("alice", "malice"), strict=True):
        await stack.post(SHORT | {"user": user}, url)
    for url in urls:
        state = await shown(stack, url, text="alice")
        assert [row["user"] for row in state["recent"]] == ["alice"]


async def test_a_replica_that_joins_makes_nothing_forgotten(stack, steady_redis):
    backend, redis = await stack.backend(), steady_redis()
    await stack.start_gateway([backend.url], redis=redis)
    before = (await shown(stack))["complete_since"]
    await stack.start_gateway([backend.url], redis=redis)
    await eventually(lambda: stack.gateway.peers.count() == 2)
    assert (await shown(stack))["complete_since"] == before

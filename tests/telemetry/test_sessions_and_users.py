"""Who sent a request, in which session, and what its prompt shares with others."""

import asyncio
import json

import pytest

from gateway.lab.hardware.profile import A100
from gateway.lab.workloads.traces import read_trace
from tests.support.logs import logged, turns
from tests.support.stack import chat, eventually

SHORT = chat(max_tokens=2)
RESPONSE = {"model": "emulated", "input": "Hello", "max_output_tokens": 2}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


def shared_tokens(earlier, later):
    known = dict(earlier["prefix"])
    return max((tokens for mark, tokens in later["prefix"] if mark in known), default=0)


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("/v1/messages", lambda name: (SHORT, {"x-claude-code-session-id": name})),
        (
            "/v1/messages",
            lambda name: (SHORT | {"metadata": {"user_id": json.dumps({"session_id": name})}}, {}),
        ),
        ("/v1/responses", lambda name: (RESPONSE, {"session-id": name})),
        ("/v1/responses", lambda name: (RESPONSE | {"prompt_cache_key": name}, {})),
        ("/v1/chat/completions", lambda name: (SHORT, {"x-session-id": name})),
    ],
)
async def test_a_clients_session_id_is_hashed_and_stays_in_its_tenant(stack, log, path, named):
    tenants = {name: {"keys": name, "cache": "one"} for name in ("red", "blue")}
    await stack.fleet(1, tenants=tenants, request_log=log)
    for key, name in ("red", "mine"), ("red", "mine"), ("red", "yours"), ("blue", "mine"):
        body, headers = named(name)
        sent = stack.http.post(stack.url + path, json=body, headers=headers | {"x-api-key": key})
        assert (await sent).status_code == 200
    first, again, *others = [line["session"] for line in await logged(log, 4)]
    assert first == again and len({first, *others}) == 3 and "mine" not in log.read_text()


async def test_sub_agents_and_titles_share_a_session_in_the_log_but_not_a_context(stack, log):
    (backend,) = await stack.fleet(1, request_log=log)
    main, asked = {"x-claude-code-session-id": "s"}, []
    agent, backend.paused = main | {"x-claude-code-agent-id": "a"}, True
    calls = [(turns(1), main), (turns(2), main), (turns(1, "titles"), main), (turns(1), agent)]
    for body, headers in calls:
        long = body | {"max_tokens": 50, "ignore_eos": True}
        asked.append(asyncio.create_task(stack.post(long, headers=headers)))
        await eventually(lambda: len(stack.jobs) == len(asked))
    first, second, *others = [job.turn.session for job in stack.jobs]
    backend.paused = False
    await asyncio.gather(*asked)
    assert first == second and len({first, *others}) == 3
    assert len({line["session"] for line in await logged(log, 4)}) == 1


async def test_a_user_is_text_of_a_limited_length_and_never_a_key(stack, log):
    await stack.fleet(1, api_keys=["the-key"], request_log=log)
    odd = '<b>"é"\n\x1b[2J'
    cases = [
        ({"user": odd}, odd),
        ({"user": "half \ud800"}, "half \ufffd"),
        ({"user": "x" * 1000}, "x" * 128),
        ({"user": "x" * 10_000}, None),
        ({"user": "the-key"}, None),
        ({"user": {"name": "a"}, "metadata": [1]}, None),
        ({"safety_identifier": "bob"}, "bob"),
        ({"metadata": {"user_id": "carol"}}, "carol"),
        ({"metadata": {"user_id": '{"device_id": "d"}'}}, None),
        ({"metadata": {"user_id": '{"a":' + "[" * 5000}}, None),
        ({"user": "dave", "model": "unknown"}, "dave"),
    ]
    for fields, _ in cases:
        url, data = f"{stack.url}/v1/chat/completions", json.dumps(SHORT | fields)
        answer = await stack.http.post(url, content=data, headers={"x-api-key": "the-key"})
        assert answer.status_code < 500
    lines = await logged(log, len(cases))
    assert [line["user"] for line in lines] == [user for _, user in cases]
    assert lines[-1]["error_code"] == "model_not_found"


@pytest.mark.virtual_time
async def test_a_few_marks_show_what_prompts_share(stack, log):
    await stack.fleet(1, request_log=log)
    branch = turns(5, words=700)
    branch["messages"][-1]["content"] = "snow " * 1400
    for body in turns(4, words=700), turns(5, words=700), branch, turns(1, "sun"):
        assert (await stack.post(body)).is_success
    first, second, branched, other = await logged(log, 4)
    assert second["prefix"][-1][1] == second["input_tokens"] and len(second["prefix"]) < 20
    assert shared_tokens(first, second) == pytest.approx(first["input_tokens"], rel=0.02)
    assert shared_tokens(branched, first) == first["input_tokens"]
    assert not shared_tokens(first, other) and "rain" not in log.read_text()


@pytest.mark.virtual_time
@pytest.mark.parametrize("continues", [True, False])
async def test_a_ttft_that_only_warm_turns_can_meet_is_not_called_unmeetable(stack, continues):
    await stack.fleet(1, options={"profile": A100}, classes={"chat": {"ttft": "150ms"}})
    body = turns(1, words=700) | {"max_tokens": 20, "ignore_eos": True}
    for number in range(5):
        place = len(body["messages"]) if continues else 0
        body["messages"].insert(place, {"role": "user", "content": f"Go on, {number}."})
        await stack.post(body)
    assert bool(stack.metric("slo_unmeetable", slo="ttft")) != continues


async def test_another_gateway_cannot_confirm_a_guessed_prompt(stack, log):
    backend = await stack.backend()
    for _ in range(2):
        await stack.start_gateway([backend.url], request_log=log)
        await stack.post(turns(1), headers={"x-session-id": "s"})
    ours, guess = await logged(log, 2)
    assert ours["prefix"] and not shared_tokens(ours, guess) and ours["session"] != guess["session"]


async def test_replicas_give_the_same_ids(stack, log, steady_redis):
    urls = await stack.replicas([await stack.backend()], steady_redis(), request_log=log)
    await eventually(lambda: len({gateway.api.ids.secret for gateway in stack.gateways}) == 1)
    for count, url in enumerate(urls, 1):
        await stack.post(turns(3 + count, words=700), url, headers={"x-session-id": "s"})
        lines = await logged(log, count)  # Each has a thread of its own that writes them.
    first, second = lines
    assert first["session"] == second["session"]
    assert shared_tokens(first, second) > 0.8 * first["input_tokens"]


async def test_lines_from_before_these_fields_load_beside_new_ones(stack, log):
    old = {"version": 1, "timestamp": 1, "slo_class": "chat", "input_tokens": 7, "output_tokens": 3}
    log.write_text(json.dumps(old) + "\n")
    await stack.fleet(1, request_log=log)
    await stack.post(turns(1) | {"user": "alice"}, headers={"x-slo-ttft-ms": "0.001"})
    _, new = await logged(log, 2)
    assert [request.prompt for request in read_trace(log)] == [7, new["input_tokens"]]

"""A split shares a name between models, and a session stays with the one that it began on."""

import asyncio
import signal
from collections import Counter
from dataclasses import replace

import pytest

from gateway.config import Settings, validate
from gateway.errors import UsageError
from gateway.lab.emulator.setup import Setup
from gateway.lab.hardware.profile import A100
from gateway.state import memory
from tests.support.engines import start_engine
from tests.support.stack import chat, eventually, streamed

in_virtual_time = pytest.mark.virtual_time
ASK = chat(model="prod", max_tokens=1)


def weights(v1, v2):
    return {"splits": {"prod": {"v1": v1, "v2": v2}}}


async def two_models(stack, names=("v1", "v2"), **options):
    setups = {name: Setup(weights=name, stores_responses=True) for name in names}
    return [await stack.backend(model=name, setup=setups[name], **options) for name in names]


async def start(stack, settings, **options):
    backends = await two_models(stack, **options)
    await stack.start_gateway([backend.url for backend in backends], **settings)
    return backends


def reload(stack, settings):
    for gateway in stack.gateways:
        gateway.reconfigure(validate(Settings, stack.values | settings))


async def model_of(stack, body=ASK, url=None, **headers):
    answer = (await stack.post(body, url, headers=headers)).json()
    return answer.get("model") or answer["error"]["code"]


class Session:
    """One conversation, in one of the ways in which a client can carry it on."""

    def __init__(self, stack, kind, number):
        self._stack, self._kind, self._name = stack, kind, f"{kind} {number}"
        self._turns, self._last, self.models = [], None, []

    async def turn(self, url=None):
        kind, said = self._kind, f"{self._name}, turn {len(self.models)}"
        self._turns.append({"role": "user", "content": said})
        # Its system prompt changes, as one with the time in it does.
        messages = [{"role": "system", "content": said}, *self._turns]
        response = {"model": "prod", "max_output_tokens": 1}
        path, body = {
            "named": ("completions", {"model": "prod", "prompt": said, "max_tokens": 1}),
            "chat": ("chat/completions", ASK | {"messages": messages}),
            "message": ("messages", ASK | {"messages": self._turns}),
            "response": ("responses", response | {"input": self._turns, "store": False}),
            "chain": ("responses", response | {"input": said, "previous_response_id": self._last}),
        }[kind]
        headers = {"x-session-id": self._name} if kind == "named" else {}
        url = f"{url or self._stack.url}/v1/{path}"
        answer = (await self._stack.http.post(url, json=body, headers=headers)).json()
        self._turns += answer.get("output") or [{"role": "assistant", "content": "Yes."}]
        self._last = answer["id"]
        self.models.append(answer["model"])


KINDS = ("named", "chat", "message", "response", "chain")


@in_virtual_time
@pytest.mark.parametrize("named", [True, False])
async def test_requests_are_shared_by_weight_even_if_they_are_all_alike(stack, named):
    await start(stack, weights(75, 25))
    # Examples before the question look like a conversation's turns.
    body = ASK | {"messages": [*ASK["messages"], {"role": "assistant", "content": "Hi"}] * 2}
    ids = [{"x-session-id": str(n)} if named else {} for n in range(200)]
    counts = Counter([await model_of(stack, body, **each) for each in ids])
    assert counts.keys() == {"v1", "v2"} and 20 < counts["v2"] < 85


async def test_each_kind_of_session_stays_through_a_rollout_on_every_replica(stack, steady_redis):
    urls = await stack.replicas(await two_models(stack), steady_redis(), **weights(100, 0))
    sessions = []
    for step, shares in enumerate([(100, 0), (50, 50), (0, 100), (100, 0)]):
        reload(stack, weights(*shares))
        new = [Session(stack, kind, f"{step}.{n}") for kind in KINDS for n in range(2)]
        sessions += new
        await asyncio.gather(*(session.turn(urls[step % 2]) for session in sessions))
        await stack.stores_written()
        allowed = {name for name, share in zip(("v1", "v2"), shares, strict=True) if share}
        assert {session.models[0] for session in new} <= allowed
    assert [len(set(session.models)) for session in sessions] == [1] * len(sessions)


@in_virtual_time
@pytest.mark.parametrize("how", ["taken out of the split", "drained", "stopped"])
async def test_sessions_leave_a_model_that_has_gone_and_do_not_come_back(stack, how):
    old, _ = await start(stack, weights(1, 0))
    sessions = [Session(stack, kind, 0) for kind in KINDS[: 4 if how == "stopped" else 5]]

    async def turn():
        await asyncio.gather(*(session.turn() for session in sessions))

    await turn()
    reload(stack, {"splits": {"prod": {"v2": 1}}} if "out" in how else weights(0, 1))
    if how == "drained":
        await stack.admin("POST", f"/backends/{old.name}/drain")
    if how == "stopped":
        await old.kill()
        await asyncio.sleep(15)
    await turn()
    reload(stack, weights(1, 0))
    await stack.admin("POST", f"/backends/{old.name}/undrain")
    await turn()
    assert [session.models for session in sessions[:4]] == [["v1", "v2", "v2"]] * 4
    assert all(chain.models == ["v1"] * 3 for chain in sessions[4:])


@in_virtual_time
async def test_a_stream_outlives_a_reload_and_never_goes_on_with_the_other_model(stack):
    old, new = await start(stack, weights(1, 0), profile=A100)
    body = streamed(ASK | {"max_tokens": 60, "ignore_eos": True})
    right = (await stack.ask(body | {"model": "v1"}, old.url)).text
    for dies in (False, True):
        reload(stack, weights(1, 0))
        asking = asyncio.create_task(stack.ask(body))
        await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
        reload(stack, weights(0, 1))
        if dies:
            await old.kill()
        seen = await asking
        assert right.startswith(seen.text) and (seen.text == right) == (not seen.error) != dies
    assert not new.legs


@in_virtual_time
async def test_a_model_with_no_backend_gets_nothing_and_one_of_weight_0_never_stands_in(
    stack, caplog
):
    _, new = await start(stack, {"splits": {"prod": {"v1": 1, "v2": 1000, "typo": 10**6}}})
    await new.kill()
    await eventually(lambda: stack.metric("backend_up") == 1)
    assert {await model_of(stack) for _ in range(5)} == {"v1"}
    assert caplog.text.count("No backend serves typo") == 1
    for split in ({"v1": 0, "v2": 1}, {"v1": 0, "typo": 1}):
        reload(stack, {"splits": {"prod": split}})
        assert await model_of(stack) == "no_backend"


@in_virtual_time
async def test_a_split_may_take_the_name_and_the_aliases_of_the_model_that_it_replaces(stack):
    models = {"prod": {"aliases": ["big", "claude-*"]}}
    await start(stack, {"models": models}, names=("prod", "v2"))
    old, new = Session(stack, "chain", 0), Session(stack, "chain", 1)
    await old.turn()
    reload(stack, {"splits": {"prod": {"prod": 0, "v2": 1}}})
    await asyncio.gather(old.turn(), new.turn())
    for name in ("prod", "big", "claude-1", None):
        assert await model_of(stack, ASK | {"model": name}) == "v2"
    reload(stack, {"splits": {"prod": {"prod": 1}}})
    await new.turn()
    assert (old.models, new.models) == (["prod"] * 2, ["v2"] * 2)


@in_virtual_time
async def test_tenants_see_and_use_only_what_they_are_given(stack):
    given = {"all": {}, "split": {"models": ["prod"]}, "old": {"models": ["v1"]}}
    tenants = {name: {"keys": [name]} | models for name, models in given.items()}
    old = await stack.backend(model="v1")
    new = await stack.backend(model="v2", profile=replace(A100, max_model_len=999))
    await stack.start_gateway([old.url, new.url], tenants=tenants, **weights(1, 0))
    for key, names in (("all", ["prod", "v1", "v2"]), ("split", ["prod"]), ("old", ["v1"])):
        headers = {"x-api-key": key}
        cards = (await stack.http.get(f"{stack.url}/v1/models", headers=headers)).json()["data"]
        assert sorted(card["id"] for card in cards) == names
        for name in ("prod", "v1", "v2"):
            reply = await stack.post(ASK | {"model": name}, headers=headers)
            assert reply.status_code == (200 if name in names else 404)
    card = await stack.http.get(f"{stack.url}/v1/models/prod", headers={"x-api-key": "split"})
    assert (card.json()["id"], card.json()["max_model_len"]) == ("prod", 999)


@in_virtual_time
async def test_a_split_is_no_way_into_another_tenants_cache(stack):
    engine = await start_engine(stack, "tgi")
    tenants = {name: {"keys": [name], "models": [name]} for name in ("prod", "m")}
    await stack.start_gateway([engine.url], tenants=tenants, splits={"prod": {"m": 1}})
    for name in tenants:
        assert await model_of(stack, ASK | {"model": name}, **{"x-api-key": name}) == (
            "route_not_allowed"
        )


@in_virtual_time
async def test_one_name_never_gives_two_models_vectors_side_by_side(stack):
    async def embed(model="prod", path="/v1/embeddings"):
        body, headers = {"model": model, "input": "Hi"}, {"x-session-id": "indexer"}
        return (await stack.http.post(stack.url + path, json=body, headers=headers)).json()

    await start(stack, weights(1, 0))
    assert (await embed())["model"] == "v1"
    reload(stack, weights(9, 1))
    for path in ("/v1/embeddings", "/v2/embed", "/pooling"):
        assert "vectors cannot be compared" in (await embed(path=path))["error"]["message"]
    assert (await embed("v2"))["model"] == "v2"
    reload(stack, weights(0, 1))
    assert (await embed())["model"] == "v2"


@in_virtual_time
async def test_metrics_and_the_dashboard_tell_the_models_apart(stack):
    _, new = await start(stack, weights(1, 0))
    body = ASK | {"max_tokens": 5, "ignore_eos": True}
    await stack.post(body)
    reload(stack, weights(0, 1))
    new.script = lambda _, reply: reply.write(b"{}", 500, "application/json", last=True)
    await stack.post(body)
    for model, outcome, code in (("v1", "met", "200"), ("v2", "failed", "502")):
        assert stack.metric("slo_requests_total", model=model, outcome=outcome) == 1
        assert stack.metric("requests_total", model=model, code=code) == 1
        for kind in ("ttft", "tpot", "stall", "queue"):
            assert stack.metric(f"{kind}_seconds_count", model=model) == (model == "v1")
    assert stack.metric("slo_misses_total", model="v2") == 1
    one, two = (await stack.admin("GET", "/dashboard")).json()["splits"]
    assert one.items() >= {"model": "v1", "share": 0, "requests": 1, "met": 1, "failed": 0}.items()
    assert (
        two.items() >= {"model": "v2", "share": 1, "met": 0, "failed": 1, "ttft_ms": None}.items()
    )
    seconds = stack.metric("tpot_seconds_sum", model="v1")
    assert one["tpot_ms"] == pytest.approx(1000 * seconds, abs=0.01)


async def test_replicas_agree_on_a_named_session_while_redis_is_away(stack, start_redis):
    redis, server = start_redis()
    urls = await stack.replicas(await two_models(stack), redis, **weights(1, 1))
    server.send_signal(signal.SIGSTOP)
    try:
        await eventually(lambda: all(gateway.store.degraded for gateway in stack.gateways))
        seen = [
            {await model_of(stack, url=url, **{"x-session-id": str(n)}) for url in urls}
            for n in range(12)
        ]
    finally:
        server.send_signal(signal.SIGCONT)
    assert all(len(models) == 1 for models in seen) and set().union(*seen) == {"v1", "v2"}


async def test_sessions_do_not_push_stored_responses_out_of_the_workers_store(monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEYS", 2)
    store = memory.MemoryStore()
    for key in ("response:a", "split:a", "split:b", "split:c"):
        store.put(key, b"1", 60)
    assert store.keys() == ["response:a", "split:b", "split:c"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (weights(0, 0), "splits.prod: needs a model with a weight above 0"),
        ({"splits": {"prod": {}}}, "splits.prod: needs a model"),
        *((weights(1, wrong), "splits.prod.v2: ") for wrong in (-1, None, True, "nan", "inf", "a")),
        ({"splits": {"a": {"b": 1}, "b": {"c": 1}}}, "splits.a.b: must be a model, not a split"),
        (weights(1, 1) | {"models": {"v1": {"aliases": "prod"}}}, "is also an alias of v1"),
        (weights(1, 1) | {"models": {"prod": {"cuts": False}}}, "models.prod.cuts: prod is a"),
    ],
)
def test_a_wrong_split_is_refused_by_name(settings, problem):
    with pytest.raises(UsageError, match=problem):
        validate(Settings, settings)


def test_weights_may_be_written_as_percentages():
    assert validate(Settings, weights("99.5 %", "0.5%")).splits == {"prod": {"v1": 99.5, "v2": 0.5}}

"""What each release stored must still open.

In `stored/`, each release ran with the same two YAML files, and wrote its log and its Redis keys.
"""

import json
import re
import shutil
from pathlib import Path
from time import time

import pytest
from redis.asyncio import Redis

from gateway.config.files import read_yaml
from gateway.lab.workloads.traces import read_trace
from gateway.state.edits import Edit, Edits
from gateway.state.responses import Stored, StoredResponses
from tests.support.stack import chat, eventually

STORED = Path(__file__).with_name("stored")
RELEASES = ("0.1.0", "0.2.0")
OLD_EDITS = "taichi:v1:default:edits"


@pytest.fixture
async def redis(stack, steady_redis):
    url = steady_redis()
    async with Redis.from_url(url) as client:
        client.url = url
        yield client


async def with_live_backends(stack, path):
    text = path.read_text()
    addresses = set(re.findall(r"http://[\d.:]+", text))
    live = {address: (await stack.backend()).url for address in addresses}
    return re.sub(r"http://[\d.:]+", lambda found: live[found[0]], text)


async def upgrade(stack, redis, release, folder):
    """Starts today's gateway on what that release left behind, and returns its Redis records."""
    shutil.copy(STORED / release / "requests.jsonl", folder)
    (folder / "backends.yaml").write_text(await with_live_backends(stack, STORED / "backends.yaml"))
    left = json.loads(await with_live_backends(stack, STORED / release / "redis.json"))
    for key, value in left["keys"].items():
        if isinstance(value, str):
            await redis.set(key, value)
        else:
            # In the future, so that the allowance does not refill while the test runs.
            await redis.hset(key, mapping=value | {"updated": time() + 1000})
    await stack.start_gateway([], redis=redis.url, **read_yaml(STORED / "gateway.yaml"))
    await eventually(lambda: stack.gateway.has_looked_around)
    return left


def drains(gateway):
    backends = {name: gateway.cluster.backend(name) for name in gateway.cluster.servers}
    return {
        name: "all" if b.draining else None if b.spec.takes_new_sessions else "new sessions"
        for name, b in backends.items()
    }


@pytest.mark.parametrize("release", RELEASES)
async def test_a_gateway_goes_on_from_it(stack, redis, release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left = await upgrade(stack, redis, release, tmp_path)
    keeping = "new sessions" if release == "0.2.0" else None
    expected = {"added": None, "drained": "all", "undrained": None, "keeping": keeping}
    await eventually(lambda: drains(stack.gateway) == expected)
    added = stack.gateway.cluster.servers["added"].settings
    assert (added.role, added.chunk_size) == ("decode", 512)
    response = await StoredResponses(stack.gateway.store).find(left["response_id"])
    assert response == Stored(backend="undrained", tenant="red", model="emulated", tokens=20)
    await stack.post(chat(max_tokens=1), headers={"x-api-key": "k-red"})
    assert 7 <= float(await redis.hget("taichi:v1:default:quota:red", "requests")) < 8
    log = tmp_path / "requests.jsonl"
    await eventually(lambda: log.read_text().count("request_id") == 3)
    first, second, _ = read_trace(log)
    assert (first.prompt, first.output, first.tenant, first.slo.tpot) == (307, 5, "red", 0.1)
    assert (second.prompt, second.output) == (8, 16)


async def test_the_old_record_is_read_once_and_left_as_it_is(stack, redis, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = json.loads((await upgrade(stack, redis, "0.2.0", tmp_path))["keys"][OLD_EDITS])
    await stack.admin("POST", "/backends/drained/undrain")
    # What is written there from now on may be another deployment's.
    record["by_name"]["undrained"] |= {"stamp": 10**15, "drained": True}
    await redis.set(OLD_EDITS, json.dumps(record))
    expected = {"added": None, "drained": None, "undrained": None, "keeping": "new sessions"}
    await stack.gateway.membership.exchange_edits()
    assert drains(stack.gateway) == expected
    assert json.loads(await stack.gateway.store.get("edits")) == record
    await redis.delete(OLD_EDITS)
    # A replica that starts later needs neither the old record nor the first replica's word.
    stack.gateway.store.broadcast = lambda message: None
    await stack.start_gateway([], redis=redis.url, **read_yaml(STORED / "gateway.yaml"))
    await eventually(lambda: drains(stack.gateway) == expected)


def test_an_edit_beats_what_its_maker_had_seen_whatever_the_clocks_say():
    ahead, behind = Edits(by_name={"a": Edit(10**15, drain="all")}), Edits()
    behind.merge(ahead)
    behind.change("a", drain=None)
    assert ahead.merge(behind) and not ahead.by_name["a"].drain

"""Batches through cancels, deadlines, limits, takeovers and a store that fails."""

import asyncio
import errno
import random
from dataclasses import replace
from math import inf

import openai
import pytest

from gateway.batches import objects, results, sweeping
from gateway.batches.room import SHORTEST_WAIT, longest_wait
from tests.support.batches import Client, line, lines, stored
from tests.support.sizes import LONG_RUN, long_variant
from tests.support.stack import SLOW, chat, eventually

pytestmark = pytest.mark.virtual_time

# Two at a time, of about half a second each.
ONE_BY_ONE = {"options": {"profile": SLOW}, "limits": {"queue": 4, "queue_bytes": 1500}}


def has_some(batch):
    return batch.request_counts.completed > 0


def break_writes(monkeypatch, fails):
    """`fails` takes a path, and may give an errno. With EIO, the write has landed all the same."""
    put = objects.Folder._put

    def failing(self, path, data, may_replace):
        number = fails(path)
        if number in (None, errno.EIO):
            put(self, path, data, may_replace)
        if number:
            raise OSError(number, "It failed")

    monkeypatch.setattr(objects.Folder, "_put", failing)


def freeze(gateway):
    """Its calls to the store wait until the event is set, as those of a paused process would."""
    store, thawed = gateway.api.batches._objects, asyncio.Event()
    call = store._call

    async def late(*arguments, **named):
        await thawed.wait()
        return await call(*arguments, **named)

    store._call = late
    return thawed


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_the_finished_part_is_kept_and_the_rest_is_listed(stack, start, calendar, ending):
    await start(**ONE_BY_ONE)
    client = Client(stack)
    batch = await client.until(await client.start(lines(200)), has_some)
    assert stack.metric("live_requests") > 0
    await start(**ONE_BY_ONE)
    client = Client(stack)
    if ending == "cancelled":
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
    else:
        calendar.ahead += 86400
    ended = await client.until(batch)
    answers, errors = await client.results(ended)
    assert ended.status == ending and getattr(ended, f"{ending}_at")
    assert batch.request_counts.completed <= len(answers) < 100
    assert {(e["response"], e["error"]["code"]) for e in errors.values()} == {
        (None, f"batch_{ending}")
    }


async def test_metrics_and_the_dashboard_show_its_progress_on_any_replica(stack, start):
    await start(**ONE_BY_ONE)
    client = Client(stack)
    batch = await client.until(await client.start(lines(200)), has_some)
    await start(**ONE_BY_ONE)
    await asyncio.sleep(4)
    (shown,) = (await stack.admin("GET", "/dashboard")).json()["batches"]["shown"]
    assert (shown["id"], shown["total"]) == (batch.id, 200) and shown["completed"] > 0
    text = (await stack.http.get(f"{stack.url}/metrics")).text
    assert 'taichi_batches{status="in_progress",tenant="default"} 1.0' in text
    assert f'state="left",tenant="default"}} {200 - shown["completed"]}.0' in text
    await client.until(await client.batches.cancel(batch.id))


async def test_a_replica_that_shuts_down_hands_over_at_once(stack, start):
    first = await start({"takeover": "60s"}, **ONE_BY_ONE)
    batch = await Client(stack).start(lines(20))
    await eventually(lambda: len(stack.backends[0].legs) > 6)
    await first.finish_streams()
    await start({"takeover": "60s"}, **ONE_BY_ONE)
    batch = await Client(stack).until(batch, seconds=40)
    assert len((await Client(stack).results(batch))[0]) == 20
    assert len(stack.backends[0].legs) <= 20 + 3


@pytest.mark.parametrize("seed", range(8 if LONG_RUN else 1))
async def test_paused_replicas_and_failing_writes_leave_one_result_each(
    stack, start, store, monkeypatch, seed
):
    chance = random.Random(seed)
    monkeypatch.setattr(results, "PART_BYTES", 1500)
    replicas = [await start({"takeover": "1s"}, **ONE_BY_ONE) for _ in range(2)]
    client = Client(stack)
    batch = await client.start(lines(60))
    faults = [None] * 8 + [errno.EIO, errno.ENOSPC]
    break_writes(monkeypatch, lambda _: chance.choice(faults))
    for _ in range(3):
        await asyncio.sleep(chance.uniform(0.5, 1.5))
        await eventually(lambda: any(each.api.batches._turns for each in replicas))
        thawed = freeze(next(each for each in replicas if each.api.batches._turns))
        await asyncio.sleep(chance.uniform(1.5, 2.5))
        thawed.set()
    batch = await client.until(batch)
    assert (await client.results(batch))[0].keys() == {f"r{n}" for n in range(60)}
    assert batch.usage.output_tokens == 3 * 60 < 3 * len(stack.backends[0].legs)
    assert len({p.name.split("-")[0] for p in stored(store) if "output" in p.parent.name}) > 1


async def test_a_replica_that_wakes_after_the_end_changes_nothing(stack, start, store, calendar):
    first = await start(**ONE_BY_ONE)
    batch = await Client(stack).until(await Client(stack).start(lines(30)), has_some)
    thawed = freeze(first)
    second = await start(**ONE_BY_ONE)
    client = Client(stack)
    batch = await client.until(batch)
    before = await client.results(batch)
    thawed.set()
    await eventually(lambda: not first.api.batches._turns)
    assert (
        await client.batches.retrieve(batch.id) == batch and await client.results(batch) == before
    )
    calendar.ahead += 31 * 86400
    await second.api.batches._sweep()
    assert stored(store) == []


async def test_on_a_full_disk_it_waits_and_files_can_be_deleted(stack, start, monkeypatch):
    await start(**ONE_BY_ONE)
    client, is_full = Client(stack), [False]
    break_writes(monkeypatch, lambda _: errno.ENOSPC if is_full[0] else None)
    spare = await client.upload("spare")
    batch = await client.until(await client.start(lines(120)), has_some)
    is_full[0] = True
    with pytest.raises(openai.APIStatusError, match=r"507.*store is full"):
        await client.upload("more")
    await asyncio.sleep(20)
    sent = len(stack.backends[0].legs)
    await asyncio.sleep(10)
    assert len(stack.backends[0].legs) == sent < 120
    assert "taichi_batch_store_failing 1.0" in (await stack.http.get(f"{stack.url}/metrics")).text
    assert (await client.files.delete(spare.id)).deleted
    is_full[0] = False
    assert len((await client.results(await client.until(batch)))[0]) == 120
    assert len(stack.backends[0].legs) == 120


async def test_a_deleted_input_is_kept_only_until_its_batch_ends(stack, start, store):
    await start(**ONE_BY_ONE)
    client = Client(stack)
    batch = await client.start(lines(6))
    await client.files.delete(batch.input_file_id)
    assert len((await client.results(await client.until(batch)))[0]) == 6
    assert not [path for path in stored(store) if b"Question" in path.read_bytes()]


async def test_a_sweep_takes_what_has_expired_or_was_left_and_no_more(
    stack, start, store, calendar
):
    gateway = await start()
    client, root = Client(stack), store / "taichi-v1"
    brief = await client.upload("brief", expires_after={"anchor": "created_at", "seconds": 3600})
    batch = await client.run(lines(1))
    wanted = {path for path in stored(store) if brief.id not in str(path)}
    home = next((root / "tenants").iterdir())
    for left in (root / "unfinished/x", root / "queue/batch_0/2", home / "data/file-0/0-0"):
        left.parent.mkdir(exist_ok=True)
        left.write_text("left by a crash")
    count = len(stored(store))
    await gateway.api.batches._sweep()
    assert len(stored(store)) == count
    calendar.ahead += sweeping.GRACE + 60
    with pytest.raises(openai.NotFoundError):
        await client.files.retrieve(brief.id)
    await gateway.api.batches._sweep()
    assert set(stored(store)) == wanted and await client.results(batch)


async def test_it_waits_while_its_key_is_gone_and_goes_on_under_a_rotated_one(stack, start):
    def tenants(**key):
        return {"t": {"keys": ["other", {"name": "night"} | key]}}

    await start(tenants=tenants(key="old"), **ONE_BY_ONE)
    client = Client(stack, "other")
    batch = await client.until(await Client(stack, "old").start(lines(30)), has_some)
    for gone in (tenants(key="old", revoked=True), {"u": {"keys": ["u"]}}):
        stack.reconfigure(tenants=gone)
        sent = len(stack.backends[0].legs)
        await asyncio.sleep(20)
        assert len(stack.backends[0].legs) <= sent + 1 < 30
        if "t" in gone:
            assert (await client.batches.retrieve(batch.id)).errors.data[0].code == "key_not_valid"
    stack.reconfigure(tenants=tenants(key="new"))
    assert len((await client.results(batch := await client.until(batch)))[0]) == 30
    assert batch.errors is None


@pytest.mark.parametrize(
    "limit",
    [
        {"requests_per_minute": 40},
        pytest.param({"streams": 2}, marks=long_variant),
        pytest.param({"tokens_per_minute": 3000}, marks=long_variant),
        pytest.param({}, marks=long_variant),
    ],
)
async def test_it_keeps_to_limits_and_leaves_room_for_interactive_requests(stack, start, limit):
    tenants, limits = {"t": {"keys": ["k"]} | limit}, {"queue": 8}
    await start(tenants=tenants, limits=limits, options={"profile": replace(SLOW, max_sequences=2)})
    client, began = Client(stack, "k"), asyncio.get_running_loop().time()
    running = asyncio.create_task(
        client.run("\n".join(line(f"r{n}", chat(f"{n} " * 40, max_tokens=3)) for n in range(50)))
    )
    while not running.done():
        await asyncio.sleep(1)
        assert (await stack.post(chat(max_tokens=1), headers={"x-api-key": "k"})).is_success
        await asyncio.wait([running], timeout=5)
    assert len((await client.results(running.result()))[0]) == 50
    assert stack.metric("refusals_total") == 0
    assert "requests_per_minute" not in limit or asyncio.get_running_loop().time() - began > 45


async def test_it_fills_an_idle_fleet(stack, start):
    await start(options={"profile": SLOW})
    client = Client(stack)
    batch = await client.start(lines(120, max_tokens=900, ignore_eos=True))
    await eventually(lambda: sum(job.started for job in stack.jobs) == 120, 60)
    await client.until(await client.batches.cancel(batch.id), seconds=5)


async def test_an_outage_is_waited_out_and_a_request_that_always_fails_is_not(stack, start):
    async def fail_one(body, reply):
        if "Question 3" not in str(body):
            return "emulate"
        await reply.write(b'{"error": {"message": "Broken"}}', 500, "application/json", last=True)

    await start()
    (backend,), client = stack.backends, Client(stack)
    await backend.kill()
    batch = await client.start(lines(5))
    await asyncio.sleep(90)
    assert (await client.batches.retrieve(batch.id)).request_counts.failed == 0
    (await stack.backend(backend.port)).script = fail_one
    answers, errors = await client.results(await client.until(batch, seconds=300, pause=5))
    assert len(answers) == 4 and errors["r3"]["response"]["status_code"] >= 500


@pytest.mark.parametrize("configured", [None, "off"])
async def test_its_requests_wait_less_as_its_window_closes(stack, start, calendar, configured):
    await start(classes={"batch": {"longest_wait": configured}}, **ONE_BY_ONE)
    client, waits = Client(stack), []
    batch = await client.start(lines(200))
    for ahead in (0, 20 * 3600):
        calendar.ahead, before = ahead, set(stack.jobs)
        await eventually(lambda before=before: set(stack.jobs) - before)
        waits.append(stack.jobs[-1].slo.longest_wait)
    assert waits == [inf, inf] if configured else waits[0] > 800 > 100 > waits[1]
    await client.until(await client.batches.cancel(batch.id))


def test_on_a_fleet_with_no_room_its_pace_grows_and_it_ends_in_time():
    window, total = 86400, 50_000
    remaining, left, paces = total, window, []
    while remaining > 0:
        place = min(32, remaining)
        wait = longest_wait(place, remaining, left, window)
        paces.append((left, place / wait))
        remaining, left = remaining - place, left - wait
    halfway = next(pace for at, pace in paces if at < window / 2)
    assert (
        left > 0 and paces[0][1] == pytest.approx(total / window / 2) and halfway > total / window
    )
    assert longest_wait(1, total, 0, window) == SHORTEST_WAIT

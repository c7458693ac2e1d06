"""The batch store on a real S3 server. TAICHI_TEST_SEAWEEDFS names its program."""

import asyncio
import json
import os

import httpx
import pytest

from gateway.batches.objects import open_objects
from gateway.lab.processes import free_port
from loadtests import batches
from loadtests.rig import Rig
from tests.support.batches import Client, line, lines
from tests.support.collector import wait_for
from tests.support.stack import PLAIN_HTTP, chat

WEED = os.environ["TAICHI_TEST_SEAWEEDFS"]


@pytest.fixture
def bucket(processes, use_s3, tmp_path):
    keys = [{"accessKey": "id", "secretKey": "secret"}]
    identities = [
        {"name": "anonymous", "actions": ["Admin"]},
        {"name": "gateway", "credentials": keys, "actions": ["Read", "Write", "List"]},
    ]
    (config := tmp_path / "s3.json").write_text(json.dumps({"identities": identities}))
    ports = {f"{part}.port": free_port() for part in ("master", "volume", "filer", "s3")}
    ports |= {f"{name}.grpc": free_port() for name in ports} | {"s3.port.iceberg": 0}
    flags = [f"-{name}={port}" for name, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    command = [WEED, "server", "-s3", f"-dir={tmp_path}", f"-s3.config={config}", *flags]
    url = processes.start_other(command, ports["s3.port"])
    processes.wait_until_up(url, path="/status", within=120)
    wait_for(lambda: httpx.put(f"{url}/bucket", timeout=60, **PLAIN_HTTP).is_success)
    return use_s3(url)


async def test_a_batch_from_its_upload_to_its_removal(bucket, stack, calendar):
    await stack.fleet(1, batches={"store": bucket, "takeover": "5s"})
    client, service = Client(stack), stack.gateway.api.batches
    long = line("long", chat(max_tokens=7000, ignore_eos=True))
    batch = await client.start(lines(20) + " " * 2**21 + long)
    await client.until(batch, lambda b: b.request_counts.completed >= 20)
    answers, errors = await client.results(
        await client.until(await client.batches.cancel(batch.id))
    )
    assert (len(answers), list(errors)) == (20, ["long"])
    assert len([await client.files.delete(file.id) async for file in client.files.list()]) == 3
    calendar.ahead += 31 * 86400
    await service._sweep()
    assert [each.path for each in await service._objects.under("")] == ["probe"]

    stores = [open_objects(bucket) for _ in range(8)]
    # SeaweedFS has each loser wait about a second for its lock.
    for number in range(5):
        won = await asyncio.gather(*(s.create(f"race/{number}", n) for n, s in enumerate(stores)))
        assert sum(won) == 1 and await stores[0].record(f"race/{number}", int) == won.index(True)


@pytest.mark.timeout(900)
def test_kills_and_pauses_of_two_replicas(bucket):
    with Rig() as rig:
        print(found := batches.kills(rig, bucket, replicas=2, faults=8))
    assert found["faults that left a batch unfinished"]

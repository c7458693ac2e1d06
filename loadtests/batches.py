"""What a large batch costs a gateway, and whether batches outlive kills, pauses and a full disk.

python -m loadtests.batches size
python -m loadtests.batches kills --replicas 2
python -m loadtests.batches full-disk --store FOLDER    (on a file system of 16 to 64 MB)

--store also takes s3://BUCKET/PREFIX, with the AWS_* variables set.
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import httpx
import openai
import uvloop
from starlette.requests import Request
from starlette.responses import StreamingResponse

from gateway.http.server import HttpServer, listen
from gateway.lab.emulator.core import Options
from gateway.lab.emulator.server import Emulator
from gateway.lab.processes import free_port
from loadtests import turns
from loadtests.instant_backend import PROFILE, instant
from loadtests.rig import PLAIN_HTTP, Rig
from loadtests.watched import long_turns

CHAT, ENDED = "/v1/chat/completions", ("completed", "failed", "expired", "cancelled")
TAKEOVER, LINE_BYTES = 1.0, 4000


def chunk(tokens, delta=None, **more):
    head = {"id": "x", "object": "chat.completion.chunk", "created": 1, "model": "emulated"}
    usage = {"prompt_tokens": 900, "completion_tokens": tokens, "total_tokens": 900 + tokens}
    choice = {"index": 0, "delta": delta, "token_ids": [300]}
    choices = [choice | {"finish_reason": "stop" if tokens == 2 else None}] if delta else []
    return f"data: {json.dumps(head | more | {'choices': choices, 'usage': usage})}\n\n"


def echoing(emulator, seconds):
    """Answers a batch's request with its last words, so that a result shows whose it is."""
    other = instant(emulator)

    async def app(scope, receive, send):
        request = Request(scope, receive)
        if not LINE_BYTES / 2 < int(request.headers.get("content-length", 0)) < 2 * LINE_BYTES:
            return await other(scope, receive, send)
        text = (await request.json())["messages"][-1]["content"]

        async def events():
            yield chunk(1, {"role": "assistant", "content": "On"}, prompt_token_ids=[300] * 900)
            await asyncio.sleep(seconds)
            yield chunk(2, {"content": text[-500:]}) + chunk(2) + "data: [DONE]\n\n"

        await StreamingResponse(events(), media_type="text/event-stream")(scope, receive, send)

    return app


async def serve_backend(port, seconds):
    app = echoing(Emulator(Options(profile=PROFILE), "127.0.0.1", port), seconds)
    await HttpServer(app, 60).serve_until_signal(listen("127.0.0.1", port))


def start_backend(rig, seconds):
    port = free_port()
    flags = ["backend", "--port", str(port), "--seconds", str(seconds)]
    url = rig.start_other([sys.executable, "-m", "loadtests.batches", *flags], port)
    rig.wait_until_up(url)
    return url


def write_input(rig, requests):
    """Most of each line is one of a hundred documents."""
    path, chance = Path(rig.path("")), random.Random(0)
    with path.open("w") as file:
        for number in range(requests):
            message = {"role": "user", "content": f"DOCUMENT question {number}"}
            body = {"model": "emulated", "messages": [message]}
            line = json.dumps(
                {"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}
            )
            document = f"Text {chance.randrange(100):02}. " * (LINE_BYTES // 9)
            file.write(line.replace("DOCUMENT", document[: LINE_BYTES - len(line) + 7]) + "\n")
    return path


def client_of(url):
    http = httpx.Client(**PLAIN_HTTP)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=http, max_retries=0)


def submit(client, path):
    with path.open("rb") as content:
        file = client.files.create(file=content, purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h").id


def require_whole(client, batch_id, requests, within=900):
    """Each request has one result, which is its own."""
    deadline = time.monotonic() + within
    while (batch := client.batches.retrieve(batch_id)).status not in ENDED:
        assert time.monotonic() < deadline, batch
        time.sleep(0.25)
    assert (batch.status, batch.request_counts.completed) == ("completed", requests), batch
    numbers = []
    with client.files.with_streaming_response.content(batch.output_file_id) as reply:
        for row in map(json.loads, reply.iter_lines()):
            answer = row["response"]["body"]["choices"][0]["message"]["content"]
            assert not row["response"]["body"]["prompt_token_ids"], "nobody asked for those"
            assert answer.endswith(f" question {row['custom_id']}"), row
            numbers.append(int(row["custom_id"]))
    assert sorted(numbers) == list(range(requests)) and batch.usage.output_tokens == 2 * requests


def memory(rig, url, field):
    status = Path(f"/proc/{rig.children[url].pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def size(rig, store, requests=50_000, seconds=8.0):
    """From the upload's first byte to the download's last, beside a stream."""
    neighbour = rig.emulators(1, "--model", "neighbour", "--speed", "3")
    backend = {"url": start_backend(rig, seconds), "max_sequences": 2048}
    values = {"version": 1, "backends": [backend, *neighbour], "tokenizer": "none"}
    config = rig.path(json.dumps(values | {"batches": {"store": store}}))
    port, log, path = free_port(), rig.path(""), write_input(rig, requests)
    flags = [log, "serve", "--config", config, "--port", str(port)]
    url = rig.start_other([sys.executable, "-m", "loadtests.watched", *flags], port)
    rig.wait_until_up(url, path="/ready")

    def run():
        client = client_of(url)
        require_whole(client, submit(client, path), requests, within=3000)

    def hold_ups(gaps, since):
        longest = max(long_turns(log, since), default=0)
        return {
            "loop's turn": round(longest),
            "gap in its CPU": round(gaps[0]),
            "gap": round(gaps[1]),
        }

    before, cpu, began = memory(rig, url, "VmRSS"), rig.cpu_seconds(url), time.monotonic()
    found = {
        "longest beside the batch, ms": hold_ups(turns.longest_gap_beside(rig, url, run), began),
        "turns of over 20 ms": sum(ms > 20 for ms in long_turns(log, began)),
        "input, MB": path.stat().st_size / 1e6,
        "seconds": round(time.monotonic() - began),
        "gateway's CPU seconds, the stream's included": round(rig.cpu_seconds(url) - cpu),
        "extra memory at its peak, MB": round((memory(rig, url, "VmHWM") - before) / 1e6),
    }
    began = time.monotonic()
    gaps = turns.longest_hold_up(rig, url, CHAT, 4.5e6)
    return found | {"longest beside requests of 4.5 MB, ms": hold_ups(gaps, began)}


def kills(rig, store, replicas=1, faults=20, seed=0, requests=600):
    """Each fault is a SIGKILL, or with two replicas now and then a pause past the takeover.

    A client goes on submitting batches, so faults also meet uploads, checks and endings.
    """
    chance, backend = random.Random(seed), start_backend(rig, 0.3)
    settings = {"batches": {"store": store, "takeover": f"{TAKEOVER}s"}}
    urls = [rig.gateway([backend], **settings) for _ in range(replicas)]
    path, clients = write_input(rig, requests), [*map(client_of, urls)]
    accepted, pauses, unfinished = [submit(clients[0], path)], 0, 0

    def try_to_submit(client):
        with suppress(openai.APIConnectionError):
            accepted.append(submit(client, path))

    with ThreadPoolExecutor(1) as thread:
        for _ in range(faults):
            victim = chance.randrange(replicas)
            submitting = thread.submit(try_to_submit, clients[victim])
            time.sleep(chance.uniform(0, chance.choice([0.2, 2, 4])))
            if replicas > 1 and chance.random() < 0.3:
                pauses += 1
                rig.signal(urls[victim], SIGSTOP)
                time.sleep(2 * TAKEOVER)
                rig.signal(urls[victim], SIGCONT)
            else:
                rig.restart(urls[victim])
                rig.wait_until_up(urls[victim], path="/ready")
            submitting.result()
            unfinished += any(each.status not in ENDED for each in clients[victim].batches.list())
    # One whose reply was lost may have been accepted too.
    listed = [batch.id for batch in clients[0].batches.list()]
    assert set(accepted) <= set(listed)
    for batch_id in listed:
        require_whole(chance.choice(clients), batch_id, requests, within=120)
    return {
        "kills": faults - pauses,
        "pauses": pauses,
        "faults that left a batch unfinished": unfinished,
        "batches, all whole": len(listed),
        "requests in each": requests,
    }


def full_disk(rig, store, requests=2000):
    """It fills the disk in mid-batch, kills the gateway, and makes room once that is back."""
    if shutil.disk_usage(store).total > 2**26:
        raise SystemExit("--store: it will be filled, so its file system may have at most 64 MB")
    settings = {"batches": {"store": store, "takeover": f"{TAKEOVER}s"}}
    url = rig.gateway([start_backend(rig, 0.5)], **settings)
    client, path, filler = client_of(url), write_input(rig, requests), Path(store, "filler")
    batch_id = submit(client, path)
    while not client.batches.retrieve(batch_id).request_counts.completed:
        time.sleep(0.05)
    with filler.open("wb", buffering=0) as file:
        for _ in range(20):  # What the gateway frees is taken too.
            with suppress(OSError):
                while file.write(bytes(4096)):
                    pass
            time.sleep(0.05)
    statuses = []
    for _ in range(2):
        try:
            submit(client, path)
        except openai.APIStatusError as error:
            statuses.append(error.status_code)
        time.sleep(3 * TAKEOVER)
        rig.restart(url)
        rig.wait_until_up(url, path="/ready")
    stuck = client.batches.retrieve(batch_id)
    assert statuses == [507, 507] and stuck.status == "in_progress", (statuses, stuck)
    filler.unlink()
    require_whole(client, batch_id, requests, within=120)
    return {"saved when it was full": stuck.request_counts.completed, "in the end": requests}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("test", choices=["size", "kills", "full-disk", "backend"])
    parser.add_argument("--store", help="default: a temporary folder")
    for name in ("requests", "replicas", "faults", "seed", "port"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--seconds", type=float, help="for size: how long each answer takes")
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    if (name := given.pop("test")) == "backend":
        return uvloop.run(serve_backend(**given))
    with Rig() as rig:
        test = {"size": size, "kills": kills, "full-disk": full_disk}[name]
        for label, value in test(rig, **{"store": rig.path()} | given).items():
            print(f"{label}: {value}")


if __name__ == "__main__":
    main()

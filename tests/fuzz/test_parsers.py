"""Seeded mutations of good input. TAICHI_FUZZ_ROUNDS makes the runs longer."""

import asyncio
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import httpx
import pytest

from gateway.api.multipart import MultipartBody
from gateway.apis.fields import split_fields
from gateway.backends.dialects.base import Facts
from gateway.backends.dialects.vllm import Vllm
from gateway.backends.discovery import from_file
from gateway.config import load_settings
from gateway.errors import Refusal, UsageError
from gateway.http.client import fetch
from gateway.http.sse import EventTooLarge, SseParser
from gateway.http.transport import Pool
from gateway.lab.workloads.files import read_workload
from gateway.lab.workloads.traces import read_trace
from tests.state.test_formats import STORED
from tests.support.answers import events
from tests.support.sizes import ROUNDS
from tests.support.stack import chat, streamed

LOG = (STORED / "0.1.0/requests.jsonl").read_bytes()

MOST_MEMORY = 64 * 2**20
CONFIG = Path(__file__).parents[2] / "config"
PIECES = [
    *b"!!binary <<: *a data:".split(),
    *(bytes([c]) for c in b'{}[]",:\n\r\t #&*!|>%-\\\0\xff'),
    *b"null true -1 0 1e999 NaN 99999999999999999999999 \\ud83d \xef\xbb\xbf".split(b" "),
]
VALUES = [None, True, -1, 0, 2**70, 1e300, "", "x", "\ud83d", [], [[]], [None], {}, {"type": []}]
METRICS = b'vllm:kv_cache_usage_perc{engine="0"} 0.5\nvllm:num_requests_running{engine="0"} 3.0\n'
TOOLS = [{"type": "function", "function": {"name": "look"}}]
PARTS = [{"type": "text", "text": "Hi"}, {"type": "tool_result", "content": [{"text": "a"}]}]
BODIES = {
    "/v1/chat/completions": streamed(chat(PARTS[:1], max_tokens=3, stop=["x"], tools=TOOLS, n=1)),
    "/v1/completions": {
        "prompt": [[300, 301]],
        "max_tokens": 3,
        "logit_bias": {"5": 1},
        "min_tokens": 1,
    },
    "/v1/messages": chat(PARTS, max_tokens=3, system="Be brief.", stream=True, cache_salt="s"),
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "custom_tool_call", "call_id": "c", "name": "a", "input": "b"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "d"},
        ],
        "max_output_tokens": 3,
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "previous_response_id": None,
    },
    "/v1/embeddings": {"model": "emulated", "input": ["one", "two"]},
    "/tokenize": chat(PARTS[:1]),
}


def mutated(data, random):
    for _ in range(random.randint(1, 4)):
        at = random.randint(0, len(data))
        end = at + random.choice([0, 0, 1, 3, 20])
        new = random.choice(
            [b"", random.choice(PIECES), random.choice(PIECES) * 1500, data[at:end] * 2]
        )
        data = data[:at] + new + data[end:]
    return data


def with_odd_value(value, random):
    """Still valid JSON, so that it gets past the parser."""
    if isinstance(value, dict) and value and random.random() < 0.85:
        key = random.choice(list(value))
        return value | {key: with_odd_value(value[key], random)}
    if isinstance(value, list) and value and random.random() < 0.85:
        return [*value[:-1], with_odd_value(value[-1], random)]
    return random.choice(VALUES)


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.fixture(autouse=sys.platform == "linux")
def memory_cap():
    """By the kernel's count, since tracemalloc makes these tests several times slower."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = peak_memory()
    yield
    assert peak_memory() - before < MOST_MEMORY


@pytest.mark.parametrize(
    ("read", "sample"),
    [
        (lambda path: load_settings(path, {}), (CONFIG / "gateway.yaml").read_bytes()),
        (lambda path: load_settings(path, {}), (CONFIG / "tenants.yaml").read_bytes()),
        (from_file, b"- a:1\n- {url: 'https://[::1]:2/v1', role: decode}\n"),
        (read_trace, LOG),
        (read_trace, b"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.68,374,44\n"),
        (read_trace, b'{"timestamp":0,"input_length":600,"output_length":9,"hash_ids":[0,1]}\n'),
        (read_workload, b'{"requests":[{"t":0,"in":70,"out":9,"hash_ids":[1],"think_time":2}]}'),
        (read_workload, LOG.rstrip()[:-1] + b',"session":"a","prefix":[[1,2],[3,4]]}'),
    ],
    ids=[
        "config",
        "tenants",
        "backends",
        "log",
        "csv",
        "mooncake",
        "sessions",
        "log-with-sessions",
    ],
)
def test_a_file_is_read_or_refused_in_one_line(tmp_path, read, sample):
    random, path, outcomes = Random(1), tmp_path / "file", set()
    for _ in range(ROUNDS):
        path.write_bytes(mutated(sample, random))
        try:
            read(path)
            outcomes.add("read")
        except UsageError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_aliases_cannot_blow_a_config_up(tmp_path):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]" for n in range(12)]
    (path := tmp_path / "config").write_text("\n".join(["version: 1", *lines, "fleet: *a11"]))
    with pytest.raises(UsageError, match="aliases"):
        load_settings(path, {})


def test_metrics_text_gives_a_sane_load_or_none():
    random = Random(1)
    for _ in range(10 * ROUNDS):
        load = Vllm().load(mutated(METRICS, random).decode(errors="replace"), Facts())
        assert all(
            value is None or 0 <= value < 1e16
            for value in (load.kv_usage, load.running, load.waiting)
        )


def test_sse_gives_the_same_events_however_it_is_split():
    random = Random(1)
    for _ in range(3 * ROUNDS):
        data = mutated(
            b'data: {"a": 1}\n\n: comment\r\nevent: b\r\ndata: 2\r\ndata: 3\r\n\r\n', random
        )
        cuts, parser = sorted(random.choices(range(len(data) + 1), k=3)), SseParser(10**4)
        with suppress(EventTooLarge):
            pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]
            assert [e for piece in pieces for e in parser.feed(piece)] == SseParser(10**6).feed(
                data
            )


async def test_an_http_response_is_read_or_is_an_httpx_error(stack):
    random, outcomes = Random(1), set()
    sample = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(mutated(sample, random))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        pool = Pool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        for _ in range(ROUNDS):
            try:
                outcomes.add(type(await fetch(pool, "/", timeout=30)))
            except httpx.HTTPError as error:
                outcomes.add(type(error))
        pool.close()
    assert outcomes == {tuple, httpx.ReadError}


@pytest.mark.parametrize("path", BODIES)
async def test_no_body_gives_a_500(stack, path):
    """The backend refuses all that reaches it, so that any 500 is ours."""
    tenants = {name: {"keys": name, "tokens_per_minute": 10**9} for name in ("red", "blue")}
    backends, random = await stack.fleet(tenants=tenants), Random(1)

    async def refuse(body, reply):
        await reply.write(b"{}", status=422, kind="application/json", last=True)

    for backend in backends:
        backend.script = refuse
    for number in range(ROUNDS // 2):
        data = json.dumps(
            with_odd_value(BODIES[path], random) if number % 2 else BODIES[path]
        ).encode()
        data = data if number % 2 else mutated(data, random)
        response = await stack.http.post(
            stack.url + path, content=data, headers={"x-api-key": "red"}
        )
        assert response.status_code < 500 and response.json(), data[:300]


@pytest.mark.parametrize("path", list(BODIES)[:4])
@pytest.mark.virtual_time
async def test_no_stream_from_a_backend_gives_a_500_or_a_hang(stack, path):
    (backend,), random = await stack.fleet(1), Random(1)
    body = BODIES[path] | {"stream": True, "return_token_ids": True}
    good = events((await stack.http.post(backend.url + path, json=body)).content)

    async def garble(body, reply):
        chunks, at = list(good), random.randrange(len(good))
        chunks[at] = with_odd_value(chunks[at], random)
        data = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).replace(
            '"[DONE]"', "[DONE]"
        )
        await reply.write(
            mutated(data.encode(), random) if random.random() < 0.3 else data.encode(), last=True
        )

    backend.script = garble
    for _ in range(ROUNDS // 3):
        response = await stack.http.post(stack.url + path, json=body)
        assert response.status_code in (200, 502), response.text


def test_a_body_has_the_fields_that_pythons_own_parser_finds():
    random, outcomes = Random(1), set()
    sample = json.dumps(chat("\\ \ud83d", n=float("nan"), tools=TOOLS), indent=1).encode()
    for _ in range(3 * ROUNDS):
        data = mutated(sample, random)
        try:
            fields = split_fields(data)
        except Refusal:
            outcomes.add("refused")
            with pytest.raises((ValueError, RecursionError, AttributeError)):
                json.loads(data).items()
        else:
            outcomes.add("read")
            values = [json.loads(bytes(raw)) for raw in fields.values()]
            assert json.dumps(values) == json.dumps(list(json.loads(data).values()))
    assert outcomes == {"read", "refused"}


def test_a_form_is_refused_or_written_so_that_it_reads_the_same():
    random, outcomes, kind = Random(1), set(), "multipart/form-data; boundary=b"
    sample = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b\r\n'
    sample += b"Content-Disposition: form-data; name*0=file; filename*=utf-8''%41\r\n"
    sample += b"Content-Type: audio/wav\r\n\r\nRIFF\r\n--b--\r\n"
    for _ in range(ROUNDS):
        try:
            form = MultipartBody(kind, mutated(sample, random))
        except Refusal:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            with suppress(Refusal):  # Its heads may have grown past their limit.
                assert MultipartBody(kind, form.encoded()).model == form.model
    assert outcomes == {"read", "refused"}

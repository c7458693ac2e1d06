"""The Batch API as OpenAI's package uses it."""

import asyncio
import json

import openai
import pytest

from gateway.batches import files, inputs, registry
from gateway.config import Settings, validate
from gateway.errors import UsageError
from tests.support.batches import CHAT, Client, line, lines, stored
from tests.support.stack import chat

pytestmark = pytest.mark.virtual_time

TENANTS = {"a": {"keys": ["key-a"]}, "A": {"keys": ["key-b"]}}


async def test_each_request_gets_the_answer_that_a_client_would(stack, start):
    await start()
    client = Client(stack)
    bodies = {f"r{n}": chat(f"Question {n}", max_tokens=5) for n in range(5)}
    content = [line(name, body | {"stream": True}) for name, body in bodies.items()]
    content.append(line("bad", chat(temperature=-1)))
    created = await client.start("\n".join(content), metadata={"night": "monday"})
    assert (created.status, created.expires_at - created.created_at) == ("validating", 86400)
    batch = await client.until(created)
    assert (batch.status, batch.model, batch.metadata) == (
        "completed",
        "emulated",
        {"night": "monday"},
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert stack.metric("slo_requests_total", slo_class="batch") == 5
    assert stack.metric("batches_ended_total", status="completed") == 1
    answers, errors = await client.results(batch)
    direct = {name: (await stack.post(body)).json() for name, body in bodies.items()}
    for name, wanted in direct.items():
        assert answers[name]["response"]["body"]["choices"] == wanted["choices"]
    assert batch.usage.total_tokens == sum(
        each["usage"]["total_tokens"] for each in direct.values()
    )
    refused = errors["bad"]["response"]
    assert refused["status_code"] == 400 and "temperature" in refused["body"]["error"]["message"]
    output = await client.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 30 * 86400)
    with pytest.raises(openai.ConflictError):
        await client.batches.cancel(batch.id)


@pytest.mark.parametrize(
    ("url", "body", "kind"),
    [
        ("/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 3}, "text_completion"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "list"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3, "background": True}, "response"),
    ],
)
async def test_the_other_endpoints(stack, start, url, body, kind):
    await start()
    client = Client(stack)
    batch = await client.run(line("x", body | {"model": "emulated"}, url), endpoint=url)
    answer = (await client.results(batch))[0]["x"]["response"]["body"]
    assert (
        answer["object"] == kind and batch.usage.total_tokens == answer["usage"]["total_tokens"] > 0
    )


async def test_a_file_as_windows_saves_it_is_clean_across_parts(stack, start, monkeypatch):
    for module in (files, inputs):
        monkeypatch.setattr(module, "PART_BYTES", 61)
    await start()
    names = ["plain", "naïve\u2028", "half \ud83d", 'a "b"']
    rows = [line(name, chat("Hi", max_tokens=2), method="post") for name in names]
    content = (
        b"\xef\xbb\xbf" + "\r\n \r\n".join(rows).replace("\\u00ef", "ï").encode() + b"\r\n\r\n"
    )
    client = Client(stack)
    batch = await client.run(content)
    assert (await client.results(batch))[0].keys() == set(names)
    assert (await client.files.content(batch.input_file_id)).content == content


async def test_bad_lines_are_reported_with_their_numbers_and_nothing_runs(stack, start):
    await start()
    wrong = {
        '{"custom_id": "secret': ("invalid_json_line", None),
        "[]": ("invalid_json_line", None),
        '{"custom_id": "c"}': ("missing_required_parameter", "method"),
        line("first"): ("duplicate_custom_id", "custom_id"),
        line(7): ("invalid_value", "custom_id"),
        line("d", method="GET"): ("invalid_method", "method"),
        line("e", url="/v1/embeddings"): ("mismatched_endpoint", "url"),
        line("f", "secret"): ("invalid_request", "body"),
        line("g", chat(model="other")): ("mismatched_model", "body.model"),
        "[" * 5000: ("invalid_json_line", None),
    }
    batch = await Client(stack).run("\n".join([line("first"), "", *wrong]))
    assert (batch.status, batch.output_file_id, stack.backends[0].legs) == ("failed", None, [])
    found = [(each.line, (each.code, each.param)) for each in batch.errors.data]
    assert found == list(enumerate(wrong.values(), 3)) and "secret" not in batch.to_json()


async def test_a_file_that_is_wrong_as_a_whole_says_why(stack, start, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_REQUESTS", 3)
    await start(limits={"body_bytes": 1000})
    for content, code, number, words in (
        ("\n\n", "empty_file", None, "no requests"),
        (lines(1).encode("utf-16"), "invalid_json_line", 1, "UTF-16"),
        (lines(4), "too_many_tasks", 4, "limit of 3"),
        (lines(1) + line("long", chat("x" * 1000)), "request_too_large", 2, "1000 bytes"),
        (lines(2, model="typo"), "model_not_found", 1, "serves: emulated"),
        (lines(1, model="typo") + line("bad", {"model": "typo"}), "model_not_found", 1, "typo"),
        (lines(1, model="half of \ud83d"), "model_not_found", 1, "serves: emulated"),
    ):
        (problem,) = (await Client(stack).run(content)).errors.data
        assert (problem.code, problem.line) == (code, number) and words in problem.message


async def test_prompts_that_begin_alike_are_sent_together(stack, start):
    await start()
    system, documents = "Be brief. " * 60, [f"Report {n}. " * 60 for n in range(4)]
    rows = [
        line(f"r{n}", chat(f"{system}{documents[n % 4]}Why {n}?", max_tokens=1)) for n in range(16)
    ]
    await Client(stack).run("\n".join(rows))
    sent = [leg["messages"][0]["content"][len(system) + 7] for leg in stack.backends[0].legs]
    assert len(sent) == 16 and all(len(set(sent[at : at + 4])) == 1 for at in range(0, 16, 4))


async def test_lists_come_in_pages_even_while_their_files_are_deleted(stack, start, store):
    await start()
    client, batches = Client(stack), []
    for _ in range(3):
        batches.append(await client.run(lines(1)))
    assert [b.id async for b in client.batches.list(limit=2)] == [b.id for b in batches[::-1]]
    listed = [f.id async for f in client.files.list(purpose="batch", limit=2, order="asc")]
    assert listed == [batch.input_file_id for batch in batches]
    assert len([await client.files.delete(f.id) async for f in client.files.list(limit=2)]) == 6
    assert {path.parent.name for path in stored(store)} == {"batches", "ends"}
    with pytest.raises(openai.NotFoundError):
        await client.files.content(batches[0].output_file_id)


async def test_a_tenant_sees_nothing_of_another_and_no_key_is_stored(stack, start, store):
    await start(tenants=TENANTS)
    batch = await Client(stack, "key-a").run(lines(1))
    assert stack.metric("tokens_total", tenant="a", direction="output") == 3
    other, file = Client(stack, "key-b"), batch.input_file_id
    assert (await other.files.list()).data == (await other.batches.list()).data == []
    for attempt in (
        other.files.retrieve(file),
        other.files.content(batch.output_file_id),
        other.files.delete(file),
        other.batches.retrieve(batch.id),
        other.batches.cancel(batch.id),
        other.batches.create(input_file_id=file, endpoint=CHAT, completion_window="24h"),
        other.batches.create(input_file_id="../../probe", endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            await attempt
    for method, path in (
        ("POST", "files"),
        ("GET", "files"),
        ("POST", "batches"),
        ("GET", "batches"),
    ):
        assert (await stack.http.request(method, f"{stack.url}/v1/{path}")).status_code == 401
    everything = b"".join(path.read_bytes() for path in stored(store))
    hashed = stack.gateway.settings.client_keys()[0].hash
    assert b"key-a" not in everything and hashed[15:].encode() not in everything
    assert (store / "taichi-v1").stat().st_mode & 0o077 == 0


async def test_uploads_that_are_refused_leave_nothing(stack, start, store, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 100)
    await start({"file_bytes": 1000, "quota_bytes": 1500}, timeouts={"request_body": "2s"})
    url, file = f"{stack.url}/v1/files", {"file": ("a", b"x" * 900)}
    head = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n' + b"x" * 500
    form, batch = {"content-type": "multipart/form-data; boundary=b"}, {"purpose": "batch"}

    async def dripping():
        yield head
        for _ in range(100):
            await asyncio.sleep(0.1)
            yield b"x"

    for arguments, status, words in (
        ({"files": {"file": ("a", b"x" * 1001)}, "data": batch}, 413, "1000 bytes"),
        ({"files": {"file": ("a", b"x" * 70_000)}, "data": batch}, 413, "1000 bytes"),
        ({"files": {"file": ("a", b"")}, "data": batch}, 400, "empty"),
        ({"files": file, "data": {"purpose": "fine-tune"}}, 400, "purpose"),
        ({"files": file, "data": batch | {"expires_after[seconds]": "5"}}, 400, "expires_after"),
        ({"files": {"other": ("a", b"x")}, "data": batch}, 400, "no field called file"),
        ({"files": [*file.items()] * 2, "data": batch}, 400, "twice"),
        ({"json": batch}, 400, "multipart"),
        ({"content": head, "headers": form}, 400, "does not end"),
        ({"content": b"--b\r\n\0\r\n", "headers": form}, 400, "not a valid"),
        ({"content": dripping(), "headers": form}, 408, "too slowly"),
    ):
        reply = await stack.http.post(url, **arguments)
        assert (reply.status_code, stored(store)) == (status, []), words
        assert words in reply.json()["error"]["message"]
    both = await asyncio.gather(*(stack.http.post(url, files=file, data=batch) for _ in range(2)))
    assert "insufficient_quota" in both[0].text + both[1].text
    assert len((await Client(stack).files.list()).data) == sum(each.is_success for each in both)


async def test_a_wrong_batch_is_refused_with_its_field(stack, start, monkeypatch):
    monkeypatch.setattr(registry, "MOST_UNFINISHED", 0)
    await start(tenants=TENANTS | {"chatty": {"keys": ["key-c"], "classes": ["chat"]}})
    file = await Client(stack, "key-a").upload(lines(1))
    good = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}

    async def refusal(key, **changes):
        sent = {"content": json.dumps(good | changes), "headers": {"x-api-key": key}}
        return (await stack.http.post(f"{stack.url}/v1/batches", **sent)).json()["error"]

    for name, value in (
        ("endpoint", "/v1/moderations"),
        ("completion_window", "1m"),
        ("completion_window", "soon"),
        ("input_file_id", None),
        ("metadata", {"a": "x" * 513}),
        ("output_expires_after", {"anchor": "created_at", "seconds": 1}),
    ):
        assert (await refusal("key-a", **{name: value}))["param"] == name
    assert (await refusal("key-c"))["code"] == "class_not_allowed"
    assert (await refusal("key-a"))["code"] == "insufficient_quota"
    assert (await Client(stack, "key-a").batches.list()).data == []


async def test_it_is_off_until_a_store_is_named(stack):
    await stack.fleet(1)
    with pytest.raises(openai.NotFoundError, match="--batch-store"):
        await Client(stack).upload(lines(1))
    for wrong in ("", "ftp://host/x", "s3://user:secret@bucket", "s3://bucket/../x"):
        with pytest.raises(UsageError, match=r"batches\.store: must be a folder"):
            validate(Settings, {"batches": {"store": wrong}})

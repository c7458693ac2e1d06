"""vLLM's other routes: pooling, batches and audio."""

import asyncio
import json
from email import message_from_bytes

import pytest
from starlette.responses import Response

from tests.support.recording import recorders
from tests.support.stack import chat, eventually

BATCH, AUDIO = "/v1/chat/completions/batch", "/v1/audio/transcriptions"
SALTED = ["/classify", "/pooling", BATCH, "/generative_scoring", "/v1/decisions", "/v1/systemone"]
UNSALTED = ["/v2/embed", "/cohere/v2/chat"]
TENANTS = {"red": {"keys": ["red"], "models": ["mini"]}, "blue": {"keys": ["blue"]}}
TWO_MODELS = {"options": {"adapters": ("other",)}, "models": {"emulated": {"aliases": ["mini"]}}}
RED = {"x-api-key": "red"}
SOUND = {"file": ("é.wav", bytes(range(256)) * 40 + b"\r\n--\r\n", "audio/wav")}
STEERING = {"kv_transfer_params": {"do_remote_prefill": True}, "priority": -9}


def parts_of(seen):
    head = f"content-type: {seen.headers['content-type']}\r\n\r\n".encode()
    parts = message_from_bytes(head + seen.body).get_payload()
    return [
        (part.get_param("name", header="content-disposition"), part.get_payload(decode=True))
        for part in parts
    ]


async def test_vllms_other_routes_are_passed_on(stack):
    paths = [*SALTED, *UNSALTED, "/version", "/tokenizer_info"]
    (backend,) = await recorders(stack, paths)
    body = {"model": "emulated", "messages": [chat()["messages"]] * 2, "input": ["a"]}
    for path in paths[:-2]:
        assert (await stack.http.post(stack.url + path, json=body)).json() == {"ok": True}
        assert json.loads(backend.seen[-1].body) == body
    for path in paths[-2:]:
        assert (await stack.http.get(stack.url + path)).json() == {"ok": True}
    assert [seen.path for seen in backend.seen] == paths


async def test_routes_that_change_or_steer_a_server_stay_closed(stack):
    paths = "/sleep /pause /update_weights /collective_rpc /scale_elastic_ep /start_profile".split()
    paths += "/v1/load_lora_adapter /abort_requests /invocations /inference/v1/generate".split()
    (backend,) = await recorders(stack, paths)
    for path in paths:
        assert (await stack.http.post(stack.url + path, json=chat())).status_code == 404
    assert not backend.seen


async def test_a_tenants_bounds_hold_on_each_of_them(stack):
    (backend,) = await recorders(stack, [*SALTED, *UNSALTED], tenants=TENANTS, **TWO_MODELS)

    async def status(path, key="red", **fields):
        body = {"model": "mini", "messages": [chat()["messages"]], "cache_salt": "s"} | fields
        reply = await stack.http.post(stack.url + path, json=body, headers={"x-api-key": key})
        return reply.status_code

    for path in SALTED:
        assert [await status(path, "none"), await status(path, model="other")] == [401, 404]
        for key in TENANTS:
            assert await status(path, key, vllm_xargs=STEERING, **STEERING) == 200
        red, blue = (json.loads(seen.body) for seen in backend.seen[-2:])
        assert len({red["cache_salt"], blue["cache_salt"], "s"}) == 3
        assert (red["model"], red["vllm_xargs"]) == ("emulated", {})
        assert red.keys().isdisjoint(STEERING)
    assert [await status(path) for path in UNSALTED] == [403, 403]
    assert len(backend.seen) == 2 * len(SALTED)


async def test_a_batch_is_charged_what_its_backend_counted(stack):
    (backend,) = await recorders(stack, [BATCH])
    text = {"content": '"usage":{"prompt_tokens":1}'}
    usage = {"prompt_tokens": 70, "total_tokens": 570, "completion_tokens": 500}
    backend.answer = {"choices": [text], "usage": usage, "more": text}
    await stack.http.post(stack.url + BATCH, json={"messages": [chat()["messages"]]})
    assert [stack.metric("tokens_total", direction=d) for d in ("input", "output")] == [70, 500]


@pytest.mark.parametrize("path", [AUDIO, "/v1/audio/translations"])
async def test_audio_arrives_whole_and_its_answer_keeps_its_type(stack, path):
    (backend,) = await recorders(stack, [path])
    subtitles, kind = b"1\n00:00:00,000 --> 00:00:01,000\nHi\n", "text/plain; charset=utf-8"
    backend.answer = lambda reply: reply.write(subtitles, kind=kind, last=True)
    data = {"model": "emulated", "timestamp_granularities[]": ["word", "segment"]}
    sent = stack.http.build_request("POST", stack.url + path, data=data, files=SOUND)
    whole, reply = sent.read(), await stack.http.send(sent)
    assert (reply.content, reply.headers["content-type"]) == (subtitles, kind)
    assert backend.seen[0].body == whole
    assert backend.seen[0].headers["content-type"] == sent.headers["content-type"]


async def test_a_form_is_held_to_its_tenants_models_and_cannot_steer(stack):
    trusting = {name: tenant | {"cache": "ours"} for name, tenant in TENANTS.items()}
    (backend,) = await recorders(stack, [AUDIO], tenants=trusting, **TWO_MODELS)

    async def status(**data):
        reply = await stack.http.post(stack.url + AUDIO, data=data, files=SOUND, headers=RED)
        return reply.status_code

    assert [await status(model="other"), await status(model=["mini", "other"])] == [404, 404]
    assert await status(model="mini", lora_path="x") == 403 and not backend.seen
    extra = json.dumps({"kv_transfer_params": "x", "kept": 1})
    assert await status(model=["other", "mini"], vllm_xargs=[extra] * 2, priority="-9") == 200
    assert sorted(parts_of(backend.seen[0])) == [
        ("file", SOUND["file"][1]),
        ("model", b"emulated"),
        ("vllm_xargs", b'{"kept": 1}'),
    ]


async def test_a_form_as_dotnet_writes_it_is_read_and_a_broken_one_is_refused(stack):
    (backend,) = await recorders(stack, [AUDIO])
    field = b"--a=b\r\nContent-Type: text/plain; charset=utf-8\r\n"
    field += b"Content-Disposition: form-data; name=model\r\n\r\nemulated\r\n"
    file = b"--a=b\r\ncontent-disposition: form-data; name=file; filename=a.wav; "
    file += b"filename*=utf-8''a.wav\r\n\r\nRIFF\r\n"

    async def post(data, kind='Multipart/Form-Data; boundary="a=b"'):
        return await stack.http.post(
            stack.url + AUDIO, content=data, headers={"content-type": kind}
        )

    assert (await post(field + file + b"--a=b--")).is_success
    assert parts_of(backend.seen[0]) == [("model", b"emulated"), ("file", b"RIFF")]
    for reply, cause in (
        (await post(b"{}", "application/json"), "multipart/form-data"),
        (await post(field + file), "boundary"),
        (await post(field * 300 + b"--a=b--"), "256 fields"),
        (await post(field.replace(b"name=model", b"") + b"--a=b--"), "no name"),
    ):
        assert reply.status_code == 400 and cause in reply.text


async def test_embeddings_as_bytes_keep_their_type_and_metadata(stack):
    (backend,), kind = await recorders(stack, ["/v1/embeddings"]), "application/octet-stream"
    backend.answer = Response(b"\0\xff", headers={"metadata": '{"data": []}'}, media_type=kind)
    body = {"input": "a", "encoding_format": "bytes"}
    reply = await stack.http.post(f"{stack.url}/v1/embeddings", json=body)
    assert (reply.content, reply.headers["content-type"]) == (b"\0\xff", kind)
    assert reply.headers["metadata"] == '{"data": []}'


async def test_a_stream_is_passed_on_to_its_last_byte_and_any_success_is_one(stack):
    (backend,), events = await recorders(stack, ["/tokenize"]), b"data: 1\r\n\r\ndata: [DONE]\n"
    backend.answer = lambda reply: reply.write(events, last=True)
    assert (await stack.http.post(f"{stack.url}/tokenize", json={})).content == events
    backend.answer = lambda reply: reply.write(b"{}", 202, "application/json", last=True)
    assert (await stack.http.post(f"{stack.url}/tokenize", json={})).status_code == 202


async def test_requests_that_pass_through_are_spread_over_the_backends(stack):
    backends = await recorders(stack, ["/rerank"], 2)
    for backend in backends:
        backend.answer = lambda reply: reply.hang_up()
    asked = [asyncio.create_task(stack.http.post(f"{stack.url}/rerank", json={})) for _ in range(6)]
    await eventually(lambda: sum(len(backend.seen) for backend in backends) == 6)
    assert [len(backend.seen) for backend in backends] == [3, 3]
    for each in asked:
        each.cancel()


@pytest.mark.virtual_time
async def test_a_backend_that_never_answers_is_left_for_another_and_then_it_is_504(stack):
    backends = await recorders(stack, ["/rerank"], 2, timeouts={"first_token": "500ms"})

    async def the_first_hangs(reply):
        if sum(len(backend.seen) for backend in backends) == 2:
            return await reply.write(b"{}", kind="application/json", last=True)
        await reply.hang_up()

    for backend in backends:
        backend.answer = the_first_hangs
    for status in (200, 504):
        assert (await stack.http.post(f"{stack.url}/rerank", json={})).status_code == status
    assert [len(backend.seen) for backend in backends] == [3, 3]


@pytest.mark.virtual_time
async def test_a_stream_that_falls_silent_ends_with_an_error(stack):
    (backend,) = await recorders(stack, ["/rerank"], timeouts={"between_tokens": "200ms"})

    async def falls_silent(reply):
        await reply.write(b"data: 1\n\ndata: ha")
        await reply.hang_up()

    backend.answer = falls_silent
    reply = await stack.http.post(f"{stack.url}/rerank", json={}, timeout=10)
    first, error, _ = reply.text.split("\n\n")
    assert first == "data: 1" and "timeout" in json.loads(error[6:])["error"]["message"]


async def test_a_backend_that_has_unloaded_the_model_is_left_for_another(stack):
    backends = await stack.fleet(
        options={"adapters": ("tuned",)}, timeouts={"probe_interval": "1h"}
    )
    backends[0].set_adapters()
    body = {"model": "tuned", "documents": ["a"]}
    assert (await stack.http.post(f"{stack.url}/rerank", json=body)).status_code == 200
    assert (await stack.post(chat(model="tuned"))).status_code == 200


async def test_a_busy_backends_retry_after_reaches_the_client(stack):
    (backend,) = await recorders(stack, ["/rerank"])
    backend.answer = Response(b"{}", 429, {"retry-after": "17"})
    reply = await stack.http.post(f"{stack.url}/rerank", json={})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "17")

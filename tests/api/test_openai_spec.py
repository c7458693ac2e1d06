"""What the gateway writes, against OpenAI's OpenAPI file. TAICHI_TEST_OPENAI_SPEC is its path."""

import asyncio
import json
import os
from pathlib import Path

import jsonschema
import pytest

from gateway.lab.emulator.setup import Setup
from tests.support.answers import events
from tests.support.batches import Client, lines
from tests.support.engines import start_engine
from tests.support.stack import chat, eventually, path_of, streamed

SPEC = os.environ.get("TAICHI_TEST_OPENAI_SPEC")
__test__ = bool(SPEC)


def with_nulls(node):
    """The file uses OpenAPI 3.0's `nullable`."""
    if isinstance(node, list):
        return [with_nulls(each) for each in node]
    if not isinstance(node, dict):
        return node
    plain = {key: with_nulls(value) for key, value in node.items()}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain


@pytest.fixture(scope="module")
def check():
    components = with_nulls(json.loads(Path(SPEC).read_text())["components"])
    choice = components["schemas"]["CreateCompletionResponse"]["properties"]["choices"]["items"]
    choice["properties"]["finish_reason"] = {
        "anyOf": [choice["properties"]["finish_reason"], {"type": "null"}]
    }

    def validate(name, value):
        schema = {"components": components, "$ref": f"#/components/schemas/{name}"}
        jsonschema.Draft202012Validator(schema).validate(value)

    return validate


@pytest.mark.parametrize(
    "body",
    [
        chat(stop=["the"]),
        chat(max_tokens=300, ignore_eos=True),
        {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True},
    ],
)
async def test_answers_across_a_hand_off_and_a_migration(stack, check, body):
    _, decoder = await stack.fleet()
    kinds = ("CreateChatCompletionResponse", "CreateChatCompletionStreamResponse")
    whole, chunk = kinds if "messages" in body else ["CreateCompletionResponse"] * 2
    check(whole, (await stack.post(body)).json())
    asking = asyncio.create_task(stack.post(streamed(body)))
    await eventually(lambda: asking.done() or (stack.jobs and stack.jobs[0].generated > 5))
    await stack.admin("POST", f"/backends/{decoder.name}/drain")
    for event in events((await asking).content)[:-1]:
        check(chunk, event)


async def test_models_and_errors(stack, check):
    backend, engine = await stack.backend(), await start_engine(stack, "mlx")
    models, tenants = {"m": {"aliases": "n"}}, {"t": {"keys": "k", "requests_per_minute": 3}}
    await stack.start_gateway([backend.url, engine.url], models=models, tenants=tenants)
    key = {"x-api-key": "k"}
    check(
        "ListModelsResponse", (await stack.http.get(f"{stack.url}/v1/models", headers=key)).json()
    )
    check("Model", (await stack.http.get(f"{stack.url}/v1/models/n", headers=key)).json())
    for path, body, name in (
        (path_of(chat()), streamed(chat(ignore_eos=True, echo=True)), "ErrorResponse"),
        (
            "/v1/responses",
            {"model": "emulated", "input": "Hi", "stream": True, "ignore_eos": True, "made_up": 1},
            "ResponseErrorEvent",
        ),
    ):
        asking = asyncio.create_task(stack.http.post(stack.url + path, json=body, headers=key))
        await eventually(lambda: stack.jobs and stack.jobs[0].generated > 5)
        for connection in list(backend.server.server_state.connections):
            connection.transport.abort()
        check(name, events((await asking).content)[-1])
    refused = [await stack.post(chat()), await stack.http.get(f"{stack.url}/nowhere")]
    for body in (chat(model="no"), chat(temperature=-1), chat(), {"messages": 7}):
        refused.append(await stack.post(body, headers=key))
    assert [each.status_code for each in refused] == [401, 404, 404, 400, 429, 400]
    for each in refused:
        check("ErrorResponse", each.json())


@pytest.mark.parametrize("more", [{}, {"max_output_tokens": 3}, {"tool_choice": "required"}])
async def test_responses_that_are_served_as_chats(stack, check, more):
    await stack.fleet(1, options={"setup": Setup(reasons=True)})
    look = {"type": "function", "name": "look", "strict": False, "parameters": {}}
    url, body = f"{stack.url}/v1/responses", {"input": "Hi 12", "tools": [look]} | more
    check("Response", (await stack.http.post(url, json=body)).json())
    for event in events((await stack.http.post(url, json=body | {"stream": True})).text):
        check("ResponseStreamEvent", event)


async def test_files_and_batches(stack, check, tmp_path):
    """The schema has no null for what has not happened, but OpenAI's own examples do."""
    await stack.fleet(1, batches={"store": str(tmp_path)})
    client = Client(stack)
    batches = [await client.run(content) for content in (lines(2), "wrong")]
    for name, method, path in (
        *(("Batch", "GET", f"batches/{batch.id}") for batch in batches),
        ("ListBatchesResponse", "GET", "batches"),
        ("ListFilesResponse", "GET", "files"),
        ("OpenAIFile", "GET", f"files/{batches[0].output_file_id}"),
        ("DeleteFileResponse", "DELETE", f"files/{batches[0].input_file_id}"),
    ):
        reply = await stack.http.request(method, f"{stack.url}/v1/{path}")
        check(name, reply.json(object_hook=lambda o: {k: o[k] for k in o if o[k] is not None}))

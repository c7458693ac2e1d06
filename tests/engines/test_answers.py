"""Each API through a gateway, against the engine's own chat or completion."""

import json

import pytest

from tests.engines.reading import seen_in
from tests.engines.servers import ADMIN, MODEL, on
from tests.support.calls import PNG
from tests.support.chaos_requests import from_named_events
from tests.support.stack import chat, path_of, streamed

pytestmark = pytest.mark.timeout(900)

GREEDY = {"model": MODEL, "temperature": 0}
STORY, QUESTION = "Write a long story about a fox.", "Weather in Oslo?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def post(servers, http, engine):
    def through(path, body, directly=False):
        url = servers.backend(engine) if directly else servers.gateway(engine)
        return http.post(url + path, json=GREEDY | body, timeout=300)

    return through


@on()
def test_it_is_recognised(servers, http, engine):
    (shown,) = http.get(f"{servers.gateway(engine)}/admin/status", headers=ADMIN).json()["backends"]
    slots = {"llama.cpp": 2, "ollama": 1, "sglang": 8, "mlx": 32}[engine]
    assert (shown["engine"], shown["max_sequences"], shown["up"]) == (engine, slots, True)


@on()
@either_way
@pytest.mark.parametrize("body", [chat(STORY), {"prompt": "Once upon a"}], ids=path_of)
def test_an_answer_equals_a_direct_calls(post, body, stream):
    body = (streamed(body) if stream else body) | GREEDY | {"max_tokens": 12}
    through = seen_in(post(path_of(body), body))
    assert through == seen_in(post(path_of(body), body, directly=True)) and through.text


@on()
@either_way
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_a_message_or_a_response_says_what_the_chat_does(post, path, stream):
    body = chat(STORY, model=MODEL, max_tokens=16)
    expected = seen_in(post(path_of(body), body, directly=True))
    if path == "/v1/responses":
        body = {"input": STORY, "max_output_tokens": 16, "store": False}
    assert seen_in(post(path, body | {"stream": stream})).text == expected.text


@on("sglang")
def test_an_aborted_message_does_not_end_as_a_whole_one(servers, http, engine):
    body = chat(STORY, model=MODEL, max_tokens=40, temperature=0, stream=True)
    url = f"{servers.gateway(engine)}/v1/messages"
    whole, lines = from_named_events(http.post(url, json=body).content), []
    with http.stream("POST", url, json=body) as response:
        for line in response.iter_lines():
            lines.append(line)
            if len(lines) == 12:
                abort = f"{servers.backend(engine)}/abort_request"
                http.post(abort, json={"abort_all": True}).raise_for_status()
    seen = from_named_events("\n".join([*lines, ""]).encode())
    assert seen.error or seen.text == whole.text


def with_a_tool(path):
    """So small a model calls a tool only after it has been shown how."""
    turns = []
    for name, city in (("call_a", "Paris"), ("call_b", "Rome")):
        arguments = json.dumps({"city": city})
        turns.append({"role": "user", "content": f"Weather in {city}?"})
        if path == "/v1/messages":
            use = {"type": "tool_use", "id": name, "name": "weather", "input": {"city": city}}
            result = {"type": "tool_result", "tool_use_id": name, "content": "Sun"}
            turns += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result]},
            ]
        elif path == "/v1/responses":
            call = {"type": "function_call", "name": "weather", "arguments": arguments}
            result = {"type": "function_call_output", "output": "Sun"}
            turns += [each | {"call_id": name} for each in (call, result)]
        else:
            function = {"name": "weather", "arguments": arguments}
            call = {"id": name, "type": "function", "function": function}
            turns.append({"role": "assistant", "tool_calls": [call]})
            turns.append({"role": "tool", "tool_call_id": name, "content": "Sun"})
    turns.append({"role": "user", "content": QUESTION})
    function = {"name": "weather", "parameters": SCHEMA}
    if path == "/v1/responses":
        tools = [{"type": "function"} | function]
        return {"input": turns, "tools": tools, "max_output_tokens": 40, "store": False}
    tool = {"type": "function", "function": function}
    tool = {"name": "weather", "input_schema": SCHEMA} if path == "/v1/messages" else tool
    return {"messages": turns, "tools": [tool], "max_tokens": 40}


@on("sglang", "mlx")
@either_way
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_tool_is_called(post, path, stream):
    body = with_a_tool(path)
    if stream:
        body = streamed(body) if "chat" in path else body | {"stream": True}
    calls = [(name, json.loads(text)) for name, text in seen_in(post(path, body)).tool_calls]
    assert calls == [("weather", {"city": "Oslo"})]


@on("llama.cpp", "sglang")
def test_a_messages_tokens_are_counted(post):
    body = chat(STORY, model=MODEL)
    counted = post("/v1/messages/count_tokens", body).json()["input_tokens"]
    assert counted == seen_in(post(path_of(body), body | {"max_tokens": 1})).usage[0]


@on("llama.cpp", "sglang")
@either_way
@pytest.mark.parametrize("body", [chat("fox " * 9000), {"prompt": "fox " * 9000}], ids=path_of)
def test_too_long_a_prompt_is_refused_as_openai_would(post, body, stream):
    refused = post(path_of(body), body | GREEDY | {"stream": stream})
    assert (refused.status_code, refused.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )


@on("mlx")
@either_way
def test_an_image_for_a_model_that_cannot_see_is_the_clients_mistake(post, stream):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    refused = post("/v1/chat/completions", chat([image], model=MODEL, stream=stream))
    assert refused.status_code == 400 and "'text'" in refused.json()["error"]["message"]


@on("mlx")
def test_an_empty_prompt_is_refused_and_the_engine_lives_on(post):
    assert post("/v1/completions", {"prompt": ""}).status_code == 400
    assert seen_in(post("/v1/completions", {"prompt": "Once", "max_tokens": 1})).text

"""Each streams a tool call, sends its result back, and streams the answer."""

import json
import subprocess
from pathlib import Path

import agents
import anthropic
import openai
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOL = {
    "type": "function",
    "function": {"name": "look_up", "description": "", "parameters": SCHEMA},
}
QUESTION = {"role": "user", "content": "Look up a word."}


def test_openai(gateway):
    chat = openai.OpenAI(base_url=f"{gateway}/v1", api_key="key").chat.completions
    asked = {"model": "emulated", "messages": [QUESTION]}
    strict = TOOL | {"function": TOOL["function"] | {"strict": True}}
    with chat.stream(**asked, tools=[strict], tool_choice="required") as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(call.function.arguments)["word"]
    asked["messages"] += [
        {"role": "assistant", "tool_calls": [call.model_dump(include={"id", "type", "function"})]},
        {"role": "tool", "tool_call_id": call.id, "content": "found"},
    ]
    assert "".join(
        chunk.choices[0].delta.content or "" for chunk in chat.create(**asked, stream=True)
    )


def test_openai_for_node(gateway):
    script = Path(__file__).with_name("exchange.cjs")
    done = subprocess.run(["node", script, f"{gateway}/v1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["word"] and json.loads(done.stdout)["answer"]


def test_anthropic(gateway):
    messages = anthropic.Anthropic(base_url=gateway, api_key="key").messages
    asked = {"model": "emulated", "max_tokens": 200, "messages": [QUESTION]}
    tools = [{"name": "look_up", "input_schema": SCHEMA}]
    with messages.stream(**asked, tools=tools, tool_choice={"type": "any"}) as stream:
        (call,) = stream.get_final_message().content
    assert call.input["word"]
    asked["messages"] += [
        {"role": "assistant", "content": [call.model_dump(exclude_none=True)]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "found"}],
        },
    ]
    with messages.stream(**asked) as stream:
        assert "".join(stream.text_stream)
    assert messages.count_tokens(model="emulated", messages=asked["messages"]).input_tokens


def test_langchain(gateway):
    model = ChatOpenAI(base_url=f"{gateway}/v1", api_key="key", model="emulated")
    question = HumanMessage(QUESTION["content"])
    first, *rest = model.bind_tools([TOOL], tool_choice="required").stream([question])
    reply = sum(rest, first)
    (call,) = reply.tool_calls
    assert call["args"]["word"]
    history = [question, reply, ToolMessage("found", tool_call_id=call["id"])]
    assert "".join(chunk.content for chunk in model.stream(history))


async def test_openai_agents(gateway):
    looked_up = []

    @agents.function_tool
    def look_up(word: str) -> str:
        looked_up.append(word)
        return "found"

    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(
        openai.AsyncOpenAI(base_url=f"{gateway}/v1", api_key="key"), False
    )
    settings = agents.ModelSettings(tool_choice="required")
    agent = agents.Agent("finder", model="emulated", tools=[look_up], model_settings=settings)
    run = agents.Runner.run_streamed(agent, QUESTION["content"], max_turns=30)
    kinds = {event.data.type async for event in run.stream_events() if hasattr(event, "data")}
    assert looked_up and run.final_output and "response.output_text.delta" in kinds

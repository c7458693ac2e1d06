"""The rows of the manual's table of calls that survive a death, on real vLLM in fp32.

Most deaths are a relay in front of each server that cuts the connection, at several places at once.
"""

import asyncio
import json
import os
from collections import defaultdict
from contextlib import closing, suppress
from urllib.parse import urlsplit

import jsonschema
import pytest

from tests.support import answers
from tests.support.calls import PLACES, SCHEMA, Call, table
from tests.support.stack import Stack, eventually

pytestmark = pytest.mark.timeout(900)

# What the servers' model can do: text, reasoning or images.
ABILITY = os.environ.get("TAICHI_TEST_ABILITY", "text")
SHARES, LIMIT = (0.1, 0.5, 0.7, 0.9), 24
LIMITS = defaultdict(lambda: "max_tokens", responses="max_output_tokens")
PATIENT = {"chat": {"ttft": "10m", "tpot": "10s"}}
TIMEOUTS = {"probe": "60s", "probe_interval": "5s"}


def ability_for(kind):
    return next((each for each in ("reasoning", "images") if each in kind), "text")


CALLS = [
    call
    for row in table()
    if row["Survives a death"] != "no" and ability_for(row["With"]) == ABILITY
    for call in Call.all_of(row)
    if call.kind != "linked images"
]


def body_of(call, model):
    if "tools" in call.kind:
        # A very small model makes a call only if it is shown one.
        shown = json.dumps({"name": "visit", "arguments": {"city": "Rome", "place": PLACES[0]}})
        body = call.body("Again.", 70)
        said = f"I will go there.\n<tool_call>\n{shown}\n</tool_call>"
        turns = body.get("messages") or body["input"]
        turns[:0] = [*turns, {"role": "assistant", "content": said}] * 2
    elif call.kind == "hidden reasoning":
        body = call.body("Tell a story about a cat.", LIMIT + 8) | {"thinking_token_budget": 8}
    else:
        text = "Describe it." if "images" in call.kind else "Tell a story about a cat."
        body = call.body(text, 70 if "schema" in call.kind else LIMIT)
    return body | {"model": model}


class Cutter:
    """Relays bytes. It cuts the next answers' legs, and reads each on to its end by itself."""

    def __init__(self):
        # For each leg that was cut: its request, what was passed on, and all that the server wrote.
        self.places, self.cut, self.reading = [], [], 0

    async def before(self, stack, url):
        async def relay(reader, writer):
            answers_in, requests_out = await asyncio.open_connection(at.hostname, at.port)
            leg = {}
            with closing(writer), closing(requests_out), suppress(ConnectionError):
                passing = asyncio.create_task(self._answers(answers_in, writer, leg))
                while data := await reader.read(2**20):
                    if data.startswith(b"POST") and b"x-request-id" in data.lower() and self.places:
                        leg |= {"place": self.places.pop(), "request": b"", "all": b""}
                        self.reading += 1
                    leg |= {"request": leg["request"] + data} if leg else {}
                    requests_out.write(data)
                await passing if leg else passing.cancel()

        at = urlsplit(url)
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        stack.callback(server.close)
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _answers(self, reader, writer, leg):
        while data := await reader.read(2**20):
            if not leg:
                writer.write(data)
                continue
            before, leg["all"] = len(leg["all"]), leg["all"] + data
            is_stream = b"text/event-stream" in leg["all"]
            if "passed" not in leg:
                events = leg["all"].split(b"\n\n")
                passed = b"\n\n".join(events[: leg["place"] + 1]) + b"\n\n" if is_stream else b""
                if is_stream and len(events) <= leg["place"] + 1:
                    writer.write(data)
                else:
                    writer.write(passed[before:])
                    leg["passed"] = passed
            if "passed" in leg:
                await eventually(lambda: not self.places)  # Or a second leg would take a place.
                writer.close()
            if b"data: [DONE]" in leg["all"] or not is_stream:
                self.cut += [leg] * ("passed" in leg)
                self.reading -= 1
                leg.clear() if "passed" not in leg else None
                if leg:
                    return
        writer.close()


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def rig(loop, fleet):
    async def start():
        await stack.__aenter__()
        urls = [await cutter.before(stack, url) for url in fleet.urls]
        await start_gateway(stack, urls, fleet)

    stack, cutter = Stack(), Cutter()
    loop.run(start())
    yield stack, cutter
    loop.run(stack.aclose())


async def start_gateway(stack, backends, fleet, policy="aggregated"):
    settings = {"classes": PATIENT, "timeouts": TIMEOUTS, "backend_key": fleet.key}
    await stack.start_gateway(backends, policy=policy, warm_up="off", **settings)
    servers, stack.http.timeout = stack.gateway.cluster.servers.values(), 600
    await eventually(lambda: all(server.facts.continuation.settled for server in servers), 300)


async def ask(stack, call, body, url=None):
    said, error = call.read(await stack.http.post((url or stack.url) + call.path, json=body))
    assert not error
    return said


async def ask_with_cuts(stack, cutter, call, body, tokens, shares):
    places = sorted({max(round(share * tokens), 1) for share in shares})
    cutter.places, cutter.cut = list(places), []
    said = await asyncio.gather(*(ask(stack, call, body) for _ in places))
    await eventually(lambda: not cutter.reading, 120)
    return said, len(places)


def tokens_made(fleet):
    return sum(fleet.metric(url, "vllm:generation_tokens_total") for url in fleet.urls)


def name(call):
    return f"{call.api}, {call.kind}, {'streamed' if call.streamed else 'whole'}"


@pytest.mark.parametrize("call", CALLS, ids=name)
def test_greedy(loop, fleet, rig, call):
    async def test(stack, cutter):
        body, before = body_of(call, fleet.model), tokens_made(fleet)
        expected = await ask(stack, call, body, fleet.urls[0])
        assert expected[2] if "tools" in call.kind else expected[call.kind != "reasoning"]
        tokens = (tokens_made(fleet) - before - 8 * ("hidden" in call.kind)) / body.get("n", 1)
        await ask(stack, call, body | {"stream": False} | {LIMITS[call.api]: 1})  # For its probes.
        shares = SHARES if call.streamed else SHARES[1:2]
        said, places = await ask_with_cuts(stack, cutter, call, body, tokens, shares)
        assert said == [expected] * places and len(cutter.cut) == places

    loop.run(test(*rig))


@pytest.mark.parametrize("call", [call for call in CALLS if call.streamed], ids=name)
def test_sampled(loop, fleet, rig, call):
    """A leg that had a seed must be joined to just what it would have gone on to write."""

    async def test(stack, cutter):
        body = body_of(call, fleet.model) | {"temperature": 0.4 if call.kind == "tools" else 1}
        tokens = {"tools": 40, "required tools": 34, "a schema": 14}.get(call.kind, LIMIT - 4)
        said, _ = await ask_with_cuts(stack, cutter, call, body, tokens, SHARES[1::2])
        assert cutter.cut
        for leg in cutter.cut:
            passed = answers.from_stream(leg["passed"] + b'data: {"error": 1}')
            whole = answers.from_stream(leg["all"])
            if b'"seed"' in leg["request"]:
                assert (whole.reasoning, whole.text, whole.tool_calls) in said
            else:
                assert any(
                    r.startswith(passed.reasoning) and t.startswith(passed.text) for r, t, _ in said
                )
        for _, text, calls in said:
            if call.kind in ("a schema", "required tools") and (
                calls[0][1] if calls else text
            ).endswith("}"):
                jsonschema.validate(json.loads(calls[0][1] if calls else text), SCHEMA)

    loop.run(test(*rig))


def test_each_is_handed_off_unchanged(loop, fleet):
    async def test():
        async with Stack() as stack:
            roles = zip(fleet.urls, ("prefill", "decode"), strict=False)
            listed = [{"url": url, "role": role} for url, role in roles]
            await start_gateway(stack, listed, fleet, "disaggregated")
            for call in [call for call in CALLS if call.streamed and call.api == "chat"]:
                body, before = body_of(call, fleet.model), fleet.imported_tokens(fleet.urls[1])
                expected = await ask(stack, call, body, fleet.urls[0])
                assert (
                    await ask(stack, call, body | {"cache_salt": os.urandom(8).hex()}) == expected
                )
                assert fleet.imported_tokens(fleet.urls[1]) > before

    loop.run(test())
    fleet.assert_no_block_is_pinned()


def test_one_true_kill_under_every_call(loop, fleet, kill):
    async def test():
        async with Stack() as stack:
            await start_gateway(stack, fleet.urls, fleet)
            _, *others = stack.gateway.cluster.servers
            bodies = {call: body_of(call, fleet.model) for call in CALLS}
            expected = await asyncio.gather(
                *(ask(stack, *each, fleet.urls[0]) for each in bodies.items())
            )
            for call, body in {call.api: (call, body) for call, body in bodies.items()}.values():
                await ask(stack, call, body | {LIMITS[call.api]: 1})
            for other in others:
                await stack.admin("POST", f"/backends/{other}/drain")
            asked = asyncio.gather(*(ask(stack, *each) for each in bodies.items()))
            await eventually(
                lambda: (
                    len(stack.jobs) == len(bodies)
                    and max(j.generated for j in stack.jobs if j.spec.observed) >= 15
                ),
                300,
            )
            for other in others:
                await stack.admin("POST", f"/backends/{other}/undrain")
            print("Killed at", [job.generated for job in stack.jobs])
            await asyncio.to_thread(kill, stack.url)
            assert await asked == expected
            assert stack.metric("moves_total", way="redo")

    loop.run(test())

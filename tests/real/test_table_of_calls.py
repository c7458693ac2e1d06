"""The rows of the manual's table of calls that survive a death, on real vLLM in fp32.

Most deaths are a relay in front of each server that cuts the connection, at several places.
All calls run at once, since a batch costs a small model little more than one answer.
"""

import asyncio
import json
import os
import re
from contextlib import closing, suppress
from functools import partial
from itertools import count
from urllib.parse import urlsplit

import jsonschema
import pytest

from tests.support import answers
from tests.support.calls import PLACES, SCHEMA, Call, table
from tests.support.stack import eventually

pytestmark = pytest.mark.timeout(900)

# What the servers' model can do: text, reasoning or images.
ABILITY = os.environ.get("TAICHI_TEST_ABILITY", "text")
SHARES, LIMIT, THINKING = (0.15, 0.55, 0.9), 20, 10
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
if ABILITY == "reasoning":
    CALLS += [Call("chat", True, kind) for kind in ("tools", "a schema", "a presence penalty")]


def body_of(call, model):
    if "tools" in call.kind:
        # A very small model makes a call only if it is shown one.
        shown = json.dumps({"name": "visit", "arguments": {"city": "Rome", "place": PLACES[0]}})
        body = call.body("Again.", 80)
        said = "<think>\nI go.</think>" if ABILITY == "reasoning" else "I will go there.\n"
        said += f"<tool_call>\n{shown}\n</tool_call>"
        turns = body.get("messages") or body["input"]
        turns[:0] = [*turns, {"role": "assistant", "content": said}] * 2
    else:
        text = "Describe it in detail." if "images" in call.kind else "Tell a story about a cat."
        text = "Once upon a time" if call.api == "completions" else text
        limit = LIMIT + THINKING * (call.kind == "hidden reasoning")
        body = call.body(text, 70 if "schema" in call.kind else limit)
    if ABILITY == "reasoning" and call.api != "messages":
        body["thinking_token_budget"] = 4 if "tools" in call.kind else THINKING
    if call.api == "responses":
        body["store"] = False  # Or a server that stores responses would be sent it as it is.
    return body | {"model": model}


class Cutter:
    """Relays bytes. It cuts the first leg of a marked request, and reads that on to its end."""

    def __init__(self):
        self._marks, self._places = count(10_000), {}
        # By mark: the leg's request, what was passed on, and all that the server wrote.
        self.cut, self.reading, self.forced = {}, 0, 0

    def marked(self, body, place):
        """Every API passes these settings on, and no template reads this one."""
        self._places[mark := next(self._marks)] = place
        return body | {
            "chat_template_kwargs": body.get("chat_template_kwargs", {}) | {"mark": mark}
        }

    async def before(self, stack, url):
        async def relay(reader, writer):
            answers_in, requests_out = await asyncio.open_connection(at.hostname, at.port)
            leg = {}
            with closing(writer), closing(requests_out), suppress(ConnectionError):
                passing = asyncio.create_task(self._pass_answers(answers_in, writer, leg))
                while data := await reader.read(2**20):
                    mark = re.search(rb'"mark": ?(\d+)', data)
                    if mark and (place := self._places.pop(int(mark[1]), None)):
                        leg |= {"mark": int(mark[1]), "place": place, "request": data, "all": b""}
                        self.reading += 1
                    self.forced += b"any_tokens" in data and b"logit_bias" not in data
                    requests_out.write(data)
                await passing if leg else passing.cancel()

        at = urlsplit(url)
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        stack.callback(server.close)
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _pass_answers(self, reader, writer, leg):
        while data := await reader.read(2**20):
            if not leg:
                writer.write(data)
                continue
            before, leg["all"] = len(leg["all"]), leg["all"] + data
            is_stream, events = b"text/event-stream" in leg["all"], leg["all"].split(b"\n\n")
            if is_stream and len(events) <= leg["place"] + 1:
                writer.write(data)
            elif leg["mark"] not in self.cut:
                leg["passed"] = b"\n\n".join([*events[: leg["place"] + 1], b""]) * is_stream
                self.cut[leg["mark"]] = leg
                writer.write(leg["passed"][before:])
                writer.close()
            if b"data: [DONE]" in leg["all"] or not is_stream:
                self.reading -= 1
                if leg["mark"] in self.cut:
                    return
                leg.clear()
        writer.close()


async def start_gateway(stack, backends, fleet, policy="aggregated"):
    settings = {"classes": PATIENT, "timeouts": TIMEOUTS, "backend_key": fleet.key}
    await stack.start_gateway(backends, policy=policy, warm_up="off", wait=False, **settings)
    servers, stack.http.timeout = stack.gateway.cluster.servers, 900

    def is_probed():
        return servers and all(s.up and s.facts.continuation.settled for s in servers.values())

    await eventually(is_probed, 300)
    # The first request on an API waits for its samples, which must not queue behind the rest.
    for call in {call.api: call for call in CALLS}.values():
        await ask(stack, call, call.body("Hi", 1) | {"model": fleet.model})


async def ask(stack, call, body, url=None):
    said, error = call.read(await stack.http.post((url or stack.url) + call.path, json=body))
    assert not error, call
    return said


DIRECT = {}


async def direct(stack, fleet):
    """Each call's greedy answer from vLLM's own route."""
    if not DIRECT:
        asked = (ask(stack, call, body_of(call, fleet.model), fleet.urls[0]) for call in CALLS)
        DIRECT.update(zip(CALLS, await asyncio.gather(*asked), strict=True))
        for call, (reasoning, text, calls) in DIRECT.items():
            wanted = reasoning if call.kind == "reasoning" else text
            assert calls if "tools" in call.kind else wanted, call
    return DIRECT


def places_in(call):
    """By the events that surely come. With tools, the later ones are inside the call."""
    events = {"tools": 44, "required tools": 44, "a schema": 18}.get(call.kind, LIMIT - 4)
    events += THINKING * (ABILITY == "reasoning" and call.kind == "a schema")
    return [max(round(share * events), 1) for share in SHARES]


async def ask_with_cuts(stack, fleet, cases):
    """A case is a call, its body and a place. Gives each with its answer and its cut leg."""
    cutter = Cutter()
    await start_gateway(stack, [await cutter.before(stack, url) for url in fleet.urls], fleet)
    marked = [(call, cutter.marked(body, place)) for call, body, place in cases]
    said = await asyncio.gather(*(ask(stack, *each) for each in marked))
    await eventually(lambda: not cutter.reading, 300)
    legs = [cutter.cut.get(body["chat_template_kwargs"]["mark"]) for _, body in marked]
    ways = {way: stack.metric("moves_total", way=way) for way in ("recompute", "redo")}
    print(f"{len(CALLS)} calls, {len(cases)} answers, {len(cutter.cut)} cut; went on by {ways}")
    print(f"{cutter.forced} redos were forced")
    assert 0 < cutter.forced <= ways["redo"]
    return zip([call for call, _ in marked], said, legs, strict=True)


async def test_greedy_answers_are_the_direct_ones(stack, fleet):
    stack.http.timeout = 900
    expected = await direct(stack, fleet)
    cases = [
        (call, body_of(call, fleet.model), place)
        for call in CALLS
        for place in (places_in(call) if call.streamed else places_in(call)[1:2])
    ]
    results = await ask_with_cuts(stack, fleet, cases)
    assert not [
        (c, said, expected[c]) for c, said, leg in results if not leg or said != expected[c]
    ]


async def test_sampled_answers_are_valid_and_keep_what_the_client_had(stack, fleet):
    cases = [
        (call, body_of(call, fleet.model) | {"temperature": 0.5 if "tools" in call.kind else 1}, at)
        for call in CALLS
        for at in places_in(call)[1:] * call.streamed
    ]
    asked = await ask_with_cuts(stack, fleet, cases)
    results = [each for each in asked if each[2] and b"[DONE]" not in each[2]["passed"]]
    print(f"{len(results)} were cut before their end")
    assert len(results) >= len(cases) / 2
    for call, (reasoning, text, calls), leg in results:
        passed = answers.from_stream(leg["passed"] + b'data: {"error": 1}')
        assert reasoning.startswith(passed.reasoning) and text.startswith(passed.text)
        # With a seed, it must be just what the first leg went on to write.
        if b'"seed"' in leg["request"]:
            whole = answers.from_stream(leg["all"])
            assert (reasoning, text, calls) == (whole.reasoning, whole.text, whole.tool_calls)
        if call.kind == "a schema" and text.endswith("}"):
            jsonschema.validate(json.loads(text), SCHEMA)


async def test_each_is_handed_off_unchanged(stack, fleet):
    roles = zip(fleet.urls, ("prefill", "decode"), strict=False)
    listed = [{"url": url, "role": role} for url, role in roles]
    await start_gateway(stack, listed, fleet, "disaggregated")
    calls = [call for call in CALLS if call.api == "chat" and call.kind != "`n` > 1"]
    expected, before = await direct(stack, fleet), fleet.imported_tokens(fleet.urls[1])
    bodies = [body_of(call, fleet.model) | {"cache_salt": os.urandom(8).hex()} for call in calls]
    said = await asyncio.gather(*map(partial(ask, stack), calls, bodies))
    assert said == [expected[call] for call in calls]
    assert stack.metric("handoffs_total", outcome="transferred") >= len(calls)
    print("Imported", moved := fleet.imported_tokens(fleet.urls[1]) - before)
    assert moved > 10 * len(calls)
    fleet.assert_no_block_is_pinned()


async def test_one_true_kill_under_every_call(stack, fleet, kill):
    await start_gateway(stack, fleet.urls, fleet)
    expected, (_, *others) = await direct(stack, fleet), stack.gateway.cluster.servers
    for other in others:
        await stack.admin("POST", f"/backends/{other}/drain")
    # Calls come late in an answer, so those start first.
    early = [call for call in CALLS if "tools" in call.kind]
    asked = {
        call: asyncio.create_task(ask(stack, call, body_of(call, fleet.model))) for call in early
    }
    await eventually(lambda: not early or any(job.generated >= 28 for job in stack.jobs), 300)
    first = set(stack.jobs)
    for call in CALLS:
        asked[call] = asked.get(call) or asyncio.create_task(
            ask(stack, call, body_of(call, fleet.model))
        )
    await eventually(
        lambda: any(j.spec.observed and j.length >= 10 for j in set(stack.jobs) - first), 300
    )
    for other in others:
        await stack.admin("POST", f"/backends/{other}/undrain")
    print("Killed after", [job.generated for job in stack.jobs])
    await asyncio.to_thread(kill, stack.url)
    assert {call: await asking for call, asking in asked.items()} == expected
    assert stack.metric("moves_total", way="redo")

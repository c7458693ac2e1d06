"""A coding agent's turns, on each API, for measuring what one costs a proxy."""

import json
import multiprocessing
import time
from itertools import pairwise
from pathlib import Path
from uuid import uuid4

import httpx

import gateway

APIS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
# Source code, as agents read and write it. A step is a short call and a result of about 3 KB.
SOURCE = "".join(path.read_text() for path in sorted(Path(gateway.__file__).parent.rglob("*.py")))
RESULT, SYSTEM = 2800, SOURCE[:20_000]
TOOL = {"name": "read", "description": SOURCE[20_000:21_000]}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def step(path, number):
    start, name = number * RESULT % (len(SOURCE) - RESULT), f"call_{number}"
    result, said = f"{number}\n{SOURCE[start : start + RESULT]}", "Let me read the next file."
    given = {"path": f"src/file_{number}.py"}
    call = {"name": "read", "arguments": json.dumps(given)}
    if "messages" in path:
        use = {"type": "tool_use", "id": name, "name": "read", "input": given}
        heard = {"type": "tool_result", "tool_use_id": name, "content": result}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
            {"role": "user", "content": [heard]},
        ]
    if "responses" in path:
        return [
            {"role": "assistant", "content": said},
            {"type": "function_call", "call_id": name, **call},
            {"type": "function_call_output", "call_id": name, "output": result},
        ]
    calls = [{"id": name, "type": "function", "function": call}]
    return [
        {"role": "assistant", "content": said, "tool_calls": calls},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


def opening(path):
    """A body up to the end of its first message."""
    body = {"model": "emulated", "stream": True}
    first = [{"role": "user", "content": f"Task {uuid4()}"}]
    if "messages" in path:
        body |= {
            "max_tokens": 8000,
            "system": SYSTEM,
            "tools": [TOOL | {"input_schema": SCHEMA}] * 15,
        }
    elif "responses" in path:
        tools = [TOOL | {"type": "function", "parameters": SCHEMA}] * 15
        body |= {"store": False, "instructions": SYSTEM, "tools": tools}
    else:
        body["tools"] = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}] * 15
        first.insert(0, {"role": "system", "content": SYSTEM})
    return json.dumps(body | {"input" if "responses" in path else "messages": first})[:-2]


class Session:
    def __init__(self, url, path, size):
        self._url, self._path, self._steps = url + path, path, 0
        self._body = bytearray(opening(path).encode())
        while len(self._body) < size:
            self._grow()

    def turn(self, http):
        self._grow()
        headers = {"content-type": "application/json", "x-slo-class": "batch"}
        reply = http.post(self._url, content=bytes(self._body) + b"]}", headers=headers)
        if b"Done" not in reply.content:
            raise RuntimeError(f"{self._url}: {reply.status_code} {reply.text:.300}")

    def _grow(self):
        self._steps += 1
        self._body += f", {json.dumps(step(self._path, self._steps))[1:-1]}".encode()


def cpu_in_rounds(rig, urls, path, size, turns, rounds):
    """Each proxy's milliseconds for a turn, in each round. A session has ten after its first."""

    def cost(url):
        sessions = [Session(url, path, size) for _ in range(turns // 10)]
        for session in sessions:
            session.turn(http)
        before = rig.cpu_seconds(url)
        for session in sessions * 10:
            session.turn(http)
        return 1e3 * (rig.cpu_seconds(url) - before) / turns

    with httpx.Client(timeout=120, trust_env=False) as http:
        return [[cost(url) for url in urls] for _ in range(rounds)]


def longest_hold_up(rig, url, path, size):
    """The longest gap in a quick stream beside six turns: in the loop's CPU, and in all; in ms."""

    def talk():
        with httpx.Client(timeout=120, trust_env=False) as http:
            for _ in range(6):
                session.turn(http)

    session = Session(url, path, size)
    return longest_gap_beside(rig, url, talk)


def longest_gap_beside(rig, url, work):
    stats = Path(f"/proc/{rig.children[url].pid}/schedstat")
    talking = multiprocessing.Process(target=work)
    body = {"model": "neighbour", "prompt": "Hi", "stream": True, "ignore_eos": True}
    body |= {"max_tokens": 100_000, "allowed_token_ids": [270]}
    gaps = []
    while talking.exitcode is None:
        marks = []
        with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as reply:
            reply.raise_for_status()
            if talking.pid is None:
                talking.start()
            for _ in reply.iter_raw():
                marks.append((int(stats.read_text().split()[0]) / 1e6, 1e3 * time.monotonic()))
                if len(marks) > 1 and not talking.is_alive():
                    break
        gaps.append([max(b - a for a, b in pairwise(each)) for each in zip(*marks, strict=True)])
    if talking.exitcode:
        raise RuntimeError("the work beside the stream has failed")
    return [*map(max, zip(*gaps, strict=True))]

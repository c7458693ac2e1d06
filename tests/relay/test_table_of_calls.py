"""Every row of the manual's table of calls is run, and each cell must be what was seen."""

import asyncio
import json
from itertools import count
from math import inf

import pytest

from gateway.lab.emulator.setup import Setup
from gateway.lab.hardware.profile import A100
from gateway.scheduling.policies.taichi.gate import Gate
from tests.support.calls import Call, table
from tests.support.stack import PATIENT

pytestmark = pytest.mark.virtual_time

# What is left of an answer when it is disturbed. With tools, that is inside the call.
TOKENS_LEFT = 14


class Trial:
    def __init__(self, stack, backends, call):
        self.stack, self.backends, self.call = stack, backends, call

    async def ask(self):
        return self.call.read(
            await self.stack.http.post(self.stack.url + self.call.path, json=self.body)
        )

    async def find_an_answer(self):
        """One that is long enough, and has what the row is about. Returns the hand-offs."""
        kind = self.call.kind
        for number in count():
            self.body = self.call.body(
                f"Hi {number}", 80 if "ing" in kind or "tool" in kind else 24
            )
            hand_offs, tokens = self.hand_offs(), self.generated()
            self.expected, error = await self.ask()
            assert not error and number < 50, self.call
            self.tokens = (self.generated() - tokens) // self.body.get("n", 1)
            is_long = self.tokens > TOKENS_LEFT + 1 and len(self.expected[1]) >= 60 * (
                "hid" in kind
            )
            has_call = any(arguments.endswith("}") for _, arguments in self.expected[2])
            if is_long and (has_call or "tools" not in kind):
                return self.hand_offs() - hand_offs

    def generated(self):
        return self.stack.metric("tokens_total", direction="output")

    def hand_offs(self):
        return self.stack.metric("handoffs_total", outcome="transferred")

    async def near_its_end(self):
        asking = asyncio.create_task(self.ask())
        while True:
            await asyncio.sleep(0.1)
            for backend in self.backends:
                for call in backend.core.calls:
                    if len(call.response.choices[0].output) >= self.tokens - TOKENS_LEFT:
                        return asking, backend, call
            assert not asking.done()

    async def guard_and_drain(self):
        guarded, has_left = await self.drain("0")
        if has_left:
            return guarded, "at once"
        _, has_left = await self.drain("10ms")
        return guarded, "by its `wait`" if has_left else "no"

    async def drain(self, wait):
        asking, backend, call = await self.near_its_end()
        (job,), route = self.stack.jobs, f"/backends/{backend.name}"
        booked = self.stack.only_fleet.scheduler.ledger.backends[job.backend]
        now = asyncio.get_running_loop().time()
        is_guarded = Gate(booked, frozenset(), now).affords(1, now) < inf
        guarded = "no" if not is_guarded else "yes" if job.spec.observed else "by prediction"
        await self.stack.admin("POST", f"{route}/drain?wait={wait}")
        assert await asking == (self.expected, None)
        await self.stack.admin("POST", f"{route}/undrain")
        return guarded, not call.response.finished

    async def death(self):
        asking, backend, _ = await self.near_its_end()
        before = {way: self.stack.metric("moves_total", way=way) for way in ("recompute", "redo")}
        for each in self.backends:
            each.legs.clear()
        for connection in list(backend.server.server_state.connections):
            connection.transport.abort()
        said, error = await asking
        if error:
            return "no"
        assert said == self.expected
        ways = [way for way in before if self.stack.metric("moves_total", way=way) > before[way]]
        if ways == ["redo"]:
            is_forced = "structural_tag" in json.dumps([each.legs for each in self.backends])
            return "yes, forced" if is_forced else "yes, replayed"
        return "yes, from its ids" if ways else "yes, from its start"


@pytest.mark.parametrize("reasons", [False, True], ids=["plain", "reasoning"])
async def test_each_cell(stack, reasons):
    options = {"profile": A100.slowed(5), "setup": Setup(reasons)}
    backends = await stack.fleet(
        options=options, classes=PATIENT, timeouts={"probe_interval": "1h"}
    )
    rows = [row for row in table() if ("reasoning" in row["With"]) == reasons]
    assert rows
    for row in rows:
        for call in Call.all_of(row):
            trial = Trial(stack, backends, call)
            seen = {"Handed off": "yes" if await trial.find_an_answer() else "no"}
            seen["Guarded"], seen["Drained"] = await trial.guard_and_drain()
            seen["Survives a death"] = await trial.death()
            assert row | seen == row, call

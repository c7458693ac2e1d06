"""Sends a workload at its own times, whatever has become of earlier requests."""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic, process_time
from typing import Any
from uuid import uuid4

from gateway.lab import goodput
from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.target import Target
from gateway.lab.outcomes import Outcome, percentile
from gateway.lab.workloads.base import Request

_LATE, _BUSY = 0.05, 0.85
_WARMING_AT_ONCE = 4


class Load:
    """Its outcomes so far can be read at any time, as after an interrupt."""

    def __init__(self, target: Target, requests: Sequence[Request]) -> None:
        self.outcomes: list[Outcome] = []
        self._target, self._requests = target, requests
        self._prompts = Prompts(uuid4().hex, target.overhead, target.calling.chat)
        self._next_turn = {r.follows: i for i, r in enumerate(requests) if r.follows is not None}
        self._lateness: list[float] = []
        self._asked = self._counted = self._tokens = 0
        self._started, self._cpu_started = monotonic(), process_time()
        self._seconds = self._cpu_seconds = 0.0

    async def warm_cache(self) -> None:
        firsts = iter([(i, r) for i, r in enumerate(self._requests) if r.follows is None])

        async def worker() -> None:
            for index, request in firsts:
                await self._target.call(self._prompts.fields(index, request), 1)

        await asyncio.gather(*(worker() for _ in range(_WARMING_AT_ONCE)))

    async def run(self, on_outcome: Callable[[], None] = lambda: None) -> None:
        self._started, self._cpu_started = monotonic(), process_time()
        async with asyncio.TaskGroup() as conversations:
            for index, request in enumerate(self._requests):
                if request.follows is None:
                    due = self._started + request.at
                    await asyncio.sleep(due - monotonic())
                    conversations.create_task(self._converse(index, due, on_outcome))

    async def _converse(self, index: int, due: float, on_outcome: Callable[[], None]) -> None:
        while True:
            await self._send(index, due)
            on_outcome()
            if index not in self._next_turn:
                return
            index = self._next_turn[index]
            due = monotonic() + self._requests[index].at
            await asyncio.sleep(self._requests[index].at)

    async def _send(self, index: int, due: float) -> None:
        request = self._requests[index]
        prompt = self._prompts.fields(index, request)
        headers = self._headers(request)
        stream = await self._target.call(prompt, request.output, headers, request.patience)
        self._lateness.append(stream.sent - due)
        self._seconds = monotonic() - self._started
        self._cpu_seconds = process_time() - self._cpu_started
        outcome = Outcome(request, arrived=stream.sent - self._started, ended=self._seconds)
        self.outcomes.append(outcome)
        if stream.error:
            outcome.error = stream.error
            return
        if request.answer_segment is not None:
            self._prompts.answers[request.answer_segment] = "".join(stream.text)
        self._tokens += stream.tokens
        self._asked += request.prompt + request.output
        self._counted += int(stream.usage.get("prompt_tokens") or request.prompt) + stream.tokens
        outcome.ttft, outcome.end_to_end = stream.first - stream.sent, stream.last - stream.sent
        outcome.tpot, outcome.stall = stream.tpot, stream.stall

    def _headers(self, request: Request) -> dict[str, str]:
        slo = request.slo
        if not (self._target.calling.slo_headers and slo.chosen):
            return {}
        if slo.is_batch or slo.name in self._target.calling.classes:
            return {"x-slo-class": "batch" if slo.is_batch else slo.name}
        limits = {"x-slo-ttft-ms": slo.ttft, "x-slo-tpot-ms": slo.tpot}
        return {name: f"{value * 1000:.3f}" for name, value in limits.items() if value < inf}

    def report(self) -> dict[str, Any]:
        warnings = list(self._target.warnings)
        late = percentile(self._lateness, 0.99) or 0.0
        busy = self._cpu_seconds / self._seconds if self._seconds > 1 else 0.0
        if late > _LATE or busy > _BUSY:
            warnings.append(
                f"The load generator is itself a bottleneck: it sent requests {late * 1000:.0f} ms "
                f"late at p99, and used {busy:.0%} of a core. These figures understate the server."
            )
        if abs(self._counted - self._asked) > 0.03 * self._asked:
            warnings.append(
                f"The server counted {self._counted / self._asked:.0%} of the tokens meant."
            )
        return goodput.report(self.outcomes) | {
            "seconds": round(self._seconds, 2),
            "output_tokens_per_s": self._tokens / self._seconds if self._seconds else 0.0,
            "warnings": warnings,
        }

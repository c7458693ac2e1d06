"""Sends the requests of one run at their own times, and times them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic, process_time
from typing import Any
from uuid import uuid4

from gateway.lab.bench.prompts import Prompts
from gateway.lab.bench.stream import TimedStream, TimedWhole
from gateway.lab.bench.target import Target
from gateway.lab.outcomes import UNFINISHED, Outcome, percentile
from gateway.lab.traffic import Script
from gateway.lab.workloads.base import Request

_LATE, _BUSY = 0.05, 0.85
_WARMING_AT_ONCE = 4


class Sender:
    """Its outcomes so far can be read at any time, as after an interrupt."""

    def __init__(self, target: Target, script: Script) -> None:
        self.outcomes: list[Outcome] = []
        self._target, self._script, self._salt = target, script, uuid4().hex
        numbered = list(enumerate(script.requests))
        self._firsts = sorted([p for p in numbered if p[1].follows is None], key=lambda p: p[1].at)
        self._next_turn = {r.follows: (i, r) for i, r in numbered if r.follows is not None}
        self._numbers = count(len(numbered))
        self._prompts = Prompts(
            self._salt, target.overhead, target.calling.chat, target.turn_overhead
        )
        self._lateness: list[float] = []
        self._asked = self._counted = self._tokens = 0
        self._started, self._cpu_started = monotonic(), process_time()
        self._seconds = self._cpu_seconds = 0.0

    @property
    def elapsed(self) -> float:
        return monotonic() - self._started

    async def warm_cache(self) -> None:
        firsts = iter(self._firsts)

        async def worker() -> None:
            for index, request in firsts:
                await self._target.call(self._prompts.fields(index, request), 1)

        await asyncio.gather(*(worker() for _ in range(_WARMING_AT_ONCE)))

    async def run(self, on_outcome: Callable[[], None] = lambda: None) -> None:
        """At the script's end, if it has one, it hangs up on what is under way."""

        async def take(index: int, request: Request, due: float) -> None:
            await asyncio.sleep(due - monotonic())
            await self._send(index, request, due)
            on_outcome()
            following = [(next(self._numbers), turn) for turn in self._script.after(request)]
            following += [self._next_turn[index]] if index in self._next_turn else []
            for number, turn in following:
                going.create_task(take(number, turn, monotonic() + turn.at))

        self._started, self._cpu_started = monotonic(), process_time()
        limit = self._script.until if self._script.until < inf else None
        with suppress(TimeoutError):
            async with asyncio.timeout(limit), asyncio.TaskGroup() as going:
                for index, request in self._firsts:
                    due = self._started + request.at
                    await asyncio.sleep(due - monotonic())
                    going.create_task(take(index, request, due))

    def report(self) -> dict[str, Any]:
        return {
            "seconds": round(self._seconds, 2),
            "output_tokens_per_s": self._tokens / self._seconds if self._seconds else 0.0,
            "warnings": self._warnings(),
        }

    async def _send(self, index: int, request: Request, due: float) -> None:
        prompt = self._prompts.fields(index, request)
        stream = TimedStream() if request.streamed else TimedWhole()
        headers = self._headers(request)
        try:
            await self._target.call(prompt, request.output, headers, request.patience, stream)
        except asyncio.CancelledError:
            stream.fail(UNFINISHED)
            raise
        finally:
            self._lateness.append(stream.sent - due)
            self._seconds, self._cpu_seconds = self.elapsed, process_time() - self._cpu_started
            self.outcomes.append(self._outcome(request, stream))

    def _outcome(self, request: Request, stream: TimedStream) -> Outcome:
        outcome = Outcome(request, arrived=stream.sent - self._started, ended=self._seconds)
        outcome.error, outcome.allowance = stream.error, request.allowance
        outcome.is_timed = request.streamed
        if stream.events:
            decoding = 0.0 if request.streamed else outcome.time_for_later_tokens
            outcome.ttft = max(stream.first - stream.sent - decoding, 0.0)
        if stream.error:
            return outcome
        if request.answer_segment is not None:
            self._prompts.answers[request.answer_segment] = "".join(stream.text)
        prompt_tokens = int(stream.usage.get("prompt_tokens") or request.prompt)
        self._tokens += stream.tokens
        self._asked += request.prompt + request.output
        self._counted += prompt_tokens + stream.tokens
        outcome.end_to_end = stream.last - stream.sent
        outcome.tpot, outcome.stall = stream.tpot, stream.stall
        if stream.cached is not None:
            outcome.cached = stream.cached * request.prompt // prompt_tokens
        return outcome

    def _headers(self, request: Request) -> dict[str, str]:
        calling, slo, headers = self._target.calling, request.slo, {}
        if calling.session_header:
            headers["x-session-id"] = f"{self._salt}-{request.session}"
        if not calling.slo_headers or (slo.auto_ttft and slo.auto_tpot):
            return headers
        if slo.is_batch or slo.name in calling.classes:
            return headers | {"x-slo-class": "batch" if slo.is_batch else slo.name}
        limits = {"x-slo-ttft-ms": slo.ttft + request.allowance, "x-slo-tpot-ms": slo.tpot}
        if slo.is_auto:
            del limits["x-slo-ttft-ms" if slo.auto_ttft else "x-slo-tpot-ms"]
        return headers | {name: f"{s * 1000:.3f}" for name, s in limits.items() if s < inf}

    def _warnings(self) -> list[str]:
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
        return warnings

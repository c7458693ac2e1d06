"""Keeps a number of sessions alive on each URL in turn, and reports what they got."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from time import monotonic
from typing import Any

from gateway.lab import turns
from gateway.lab.bench.load import Sender
from gateway.lab.bench.target import Calling, Target, prepared
from gateway.lab.outcomes import attainment
from gateway.lab.progress import Progress
from gateway.lab.turns import Window
from gateway.lab.workloads.base import Request, Session
from gateway.lab.workloads.sessions import LONGEST_THINK, Loop, cut_warnings, fitted

# A prompt's count can be a little off, and one over the limit would be refused.
_USABLE_CONTEXT = 0.98


@dataclass
class SessionBench:
    sessions: Sequence[Session]
    live: int
    window: Window
    calling: Calling = field(default_factory=Calling)
    seed: int = 0
    longest_think: float = LONGEST_THINK
    # Filled as it goes, so that an interrupted run still has something to show.
    results: list[dict[str, Any]] = field(default_factory=list)

    async def run(self, urls: Sequence[str], progress: Progress) -> None:
        async with prepared(urls, self.calling, for_sessions=True) as targets:
            # Each gets the same sessions, so they have to fit the smallest.
            longest = _USABLE_CONTEXT * min([target.context for target in targets])
            sessions = fitted(self.sessions, longest, self.longest_think)
            for target in targets:
                target.warnings += cut_warnings(self.sessions, longest)
                loop = Loop(sessions, self.live, self.seed, self.window.ramp)
                await self._once(target, loop, progress)

    async def _once(self, target: Target, loop: Loop, progress: Progress) -> None:
        sender, numbers = Sender(target), count()

        async def take(turn: Request) -> None:
            due = monotonic() + turn.at
            await asyncio.sleep(turn.at)
            await sender.send(next(numbers), turn, due)
            for following in loop.after(turn):
                going.create_task(take(following))
            if progress.due:
                passed = f"{sender.elapsed:.0f}/{self.window.end:.0f} s"
                done = f"{len(sender.outcomes)} turns, {attainment(sender.outcomes):.0%} in SLO"
                progress.show(f"{target.url}: {passed}, {done}")

        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.window.end), asyncio.TaskGroup() as going:
                    for turn in loop.start():
                        going.create_task(take(turn))
        finally:
            self.results.append({"name": target.url} | self._report(sender))

    def _report(self, sender: Sender) -> dict[str, Any]:
        window, warnings = self.window, sender.warnings()
        measured = sender.elapsed - window.warm_up
        if measured <= 0:
            window = Window(0.0, sender.elapsed)
            warnings.append("It was stopped in its warm-up, which these figures are of.")
        elif measured < window.seconds:
            window = replace(window, seconds=measured)
        if any(outcome.cached is not None for outcome in sender.outcomes):
            for outcome in sender.outcomes:
                outcome.cached = outcome.cached or 0  # Some servers leave out a count of 0.
        else:
            warnings.append("No cache hits were reported; see --enable-prompt-tokens-details.")
        return turns.report(sender.outcomes, self.live, window) | {"warnings": warnings}

"""One load on each URL in turn, at a fixed rate or at rates that close in on goodput."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gateway.lab import goodput
from gateway.lab.bench.load import Load
from gateway.lab.bench.target import Calling, Target, prepared
from gateway.lab.goodput import GOODPUT_SHARE, LENGTHS, STRICT_SHARE, Verdict, judge
from gateway.lab.outcomes import attainment
from gateway.lab.progress import Progress
from gateway.lab.workloads.base import Request, Workload


@dataclass
class Bench:
    workload: Workload
    rate: float
    count: int
    calling: Calling = field(default_factory=Calling)
    seed: int = 0
    duration: float | None = None
    warm: bool = False
    sweep: bool = False
    # Sent in place of a sample.
    recorded: Sequence[Request] = ()
    # Filled as it goes, so that an interrupted run still has something to show.
    results: list[dict[str, Any]] = field(default_factory=list)

    async def run(self, urls: Sequence[str], progress: Progress) -> None:
        has_turns = bool(self.workload.sample(self.rate, 1, self.seed)[0].session)
        async with prepared(urls, self.calling, has_turns) as targets:
            for target in targets:
                self.results.append({"name": target.url})
                await (self._sweep if self.sweep else self._once)(target, self.rate, progress)

    async def _sweep(self, target: Target, rate: float, progress: Progress) -> None:
        search, curve = goodput.search(rate, precision=0.025, stride=1.3), []
        best: dict[str, Any] = {}
        try:
            rate = next(search)
            while True:
                for length in LENGTHS:
                    verdict = await self._once(target, rate, progress, length)
                    if verdict.is_final():
                        break
                result = verdict.score()
                curve.append((rate, result))
                best = dict(self.results[-1]) if result >= GOODPUT_SHARE else best
                rate = search.send(result)
        except StopIteration as found:
            # A search of its own would take as long again, so this is the best of the rates tried.
            strict = max([r for r, result in curve if result >= STRICT_SHARE], default=None)
            self.results[-1] |= best | {"goodput": found.value, "goodput_99": strict}
        finally:
            self.results[-1]["curve"] = sorted(curve)

    async def _once(
        self, target: Target, rate: float, progress: Progress, length: int = 1
    ) -> Verdict:
        requests = self._requests(rate, length)
        load = Load(target, requests)

        def show() -> None:
            if progress.due:
                done = f"{len(load.outcomes)}/{len(requests)} done"
                progress.show(
                    f"{target.url} at {rate:.3g}/s: {done}, {attainment(load.outcomes):.0%} in SLO"
                )

        try:
            if self.warm:
                progress.show(f"{target.url}: warming the cache")
                await load.warm_cache()
            await load.run(show)
        finally:
            self.results[-1] |= {"rate": rate} | load.report()
        return judge(load.outcomes)

    def _requests(self, rate: float, length: int) -> Sequence[Request]:
        count = max(round(rate * self.duration), 1) if self.duration else self.count
        return self.recorded or self.workload.sample(rate, length * count, self.seed)

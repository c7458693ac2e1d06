"""The same traffic on each URL in turn, at one load or at rates that close in on goodput."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any

from gateway.lab import goodput
from gateway.lab.bench.load import Sender
from gateway.lab.bench.target import Calling, Target, prepared
from gateway.lab.goodput import GOODPUT_SHARE, LENGTHS, STRICT_SHARE, Verdict
from gateway.lab.outcomes import attainment
from gateway.lab.progress import ProgressLine
from gateway.lab.traffic import ClosedLoop, Traffic, Window

# A prompt's count can be a little off, and one over the limit would be refused.
_USABLE_CONTEXT = 0.98


@dataclass
class Bench:
    traffic: Traffic
    load: float
    calling: Calling = field(default_factory=Calling)
    seed: int = 0
    warm: bool = False
    sweep: bool = False
    # Filled as it goes, so that an interrupted run still has something to show.
    results: list[dict[str, Any]] = field(default_factory=list)
    _longest: float = field(default=inf, init=False)

    async def run(self, urls: Sequence[str], progress: ProgressLine) -> None:
        is_closed = isinstance(self.traffic, ClosedLoop)
        has_turns = is_closed or bool(self.traffic.typical(self.seed)[0].session)
        async with prepared(urls, self.calling, has_turns) as targets:
            # Each gets the same sessions, so they have to fit the smallest.
            self._longest = _USABLE_CONTEXT * min([target.context for target in targets])
            for target in targets:
                target.warnings += self.traffic.warnings(self._longest)
                self.results.append({"name": target.url})
                await (self._sweep if self.sweep else self._once)(target, self.load, progress)

    async def _sweep(self, target: Target, rate: float, progress: ProgressLine) -> None:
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
        self, target: Target, load: float, progress: ProgressLine, length: int = 1
    ) -> Verdict:
        script = self.traffic.script(load, self.seed, length, self._longest)
        sender = Sender(target, script)

        def show() -> None:
            if progress.due:
                ended = sender.outcomes
                done = f"{len(ended)}/{len(script.requests)} done"
                if script.until < inf:
                    done = f"{sender.elapsed:.0f}/{script.until:.0f} s, {len(ended)} turns"
                at = f"{target.url} at {load:.4g} {self.traffic.unit}"
                progress.show(f"{at}: {done}, {attainment(ended):.0%} in SLO")

        try:
            if self.warm:
                progress.show(f"{target.url}: warming the cache")
                await sender.warm_cache()
            await sender.run(show)
        finally:
            self.results[-1] |= self._report(sender, load)
        return self.traffic.judge(sender.outcomes)

    def _report(self, sender: Sender, load: float) -> dict[str, Any]:
        traffic, own = self.traffic, sender.report()
        if has_hits := any(outcome.cached is not None for outcome in sender.outcomes):
            for outcome in sender.outcomes:
                outcome.cached = outcome.cached or 0  # Some servers leave out a count of 0.
        if isinstance(traffic, ClosedLoop):
            warm_up, elapsed = traffic.window.warm_up, sender.elapsed
            window = Window(warm_up, min(elapsed - warm_up, traffic.window.seconds))
            if elapsed <= warm_up:
                window = Window(0.0, elapsed)
                own["warnings"] += ["It was stopped in its warm-up, which these figures are of."]
            if not has_hits:
                flag = "--enable-prompt-tokens-details"
                own["warnings"] += [f"No cache hits were reported; see {flag}."]
            traffic = replace(traffic, window=window)
        return own | traffic.report(sender.outcomes, load)

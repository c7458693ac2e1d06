"""Replays one fleet's stretch: as it ran, to see if the simulator is right, and then plainly."""

from collections.abc import Sequence
from dataclasses import asdict
from math import ceil
from statistics import geometric_mean, median
from typing import Any

from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.hardware.profile import Profile
from gateway.lab.log_report.files import Progress
from gateway.lab.log_report.fleets import Given, Hardware, hardware_of
from gateway.lab.log_report.lines import FullLine
from gateway.lab.log_report.minutes import Stretch
from gateway.lab.log_report.script import JUDGED, Script, make_script
from gateway.lab.log_report.totals import LONGEST_NAME
from gateway.lab.outcomes import Outcome
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.simulator import Simulator

PLAIN = "aggregated"
FEWEST_REQUESTS = 100
# A fleet does as well as another if its attainment is no more than this below.
AS_WELL = 0.01
MOST_TIMES_AS_MANY = 4
# The estimate is given again for backends that are this much slower, and this much quicker.
SPEED_MARGIN = 0.03
# How far the replay of what ran may be from the log: in attainment, in time, and in cache hits.
_MOST_POINTS_OFF, _MOST_TIME_OFF, _MOST_HITS_OFF = 0.05, 0.15, 0.1
_MOST_POINTS_BY_HALVES = 0.1
_MOST_BORROWED, _FEWEST_LIFETIMES = 0.1, 5
# With this share of prompt tokens cached, a router that follows prefixes is the fairer rival.
_MANY_HITS = 0.1
# A run is ended once it has taken this many times as long as the logged one.
_MOST_SPANS = 4
_MOST_MODELS = 20


def replay(
    lines: Sequence[FullLine], stretch: Stretch, given: Given, progress: Progress
) -> dict[str, Any]:
    hardware = hardware_of(lines, stretch, given)
    script = make_script(lines, stretch, hardware.backends)
    judged = script.judged
    models = {line.model[:LONGEST_NAME] for line in lines if line.model}
    result: dict[str, Any] = {
        "source": "simulated",
        "models": sorted(models)[:_MOST_MODELS],
        "start": script.stretch.start,
        "end": script.stretch.end,
        "requests": len(judged),
        "backends": hardware.backends,
        "policy": hardware.policy,
    }
    runs = _Runs(script, hardware, progress)
    if runs.judged < FEWEST_REQUESTS:
        return result | {"skipped": f"it has under {FEWEST_REQUESTS} requests that can be replayed"}
    if not hardware.profiles:
        return result | {"skipped": "its times do not show the backends' speed; give --profile"}
    logged = sum([line.outcome == "met" for line in judged]) / len(judged)
    as_it_ran = runs.outcomes(hardware.policy, script.backends)
    replayed, plain = runs.share_met(as_it_ran), runs.attainment(PLAIN, script.backends)
    doubts = hardware.doubts + _doubts(script, as_it_ran, logged, replayed)
    others = []
    if not doubts and hardware.policy != PLAIN:
        others = [runs.attainment(PLAIN, script.backends, kinds) for kinds in hardware.by_halves]
        if any(abs(other - plain) > _MOST_POINTS_BY_HALVES for other in others):
            both = " and ".join([f"{other:.1%}" for other in others])
            doubts.append(f"with the speeds that fit each half of it, plain routing has {both}")
    result |= {
        "skipped": None,
        "simulated_backends": script.backends,
        "chunk_size": hardware.chunk_size,
        "profile": asdict(_of_size(hardware.profiles, 1)[0]),
        "fit_error": hardware.fit_error,
        "batch_requests": sum([line.is_batch for line in lines]),
        "logged_attainment": logged,
        "replayed_attainment": replayed,
        "plain_attainment": plain,
        "assumed": hardware.assumed,
        "trusted": not doubts,
        "doubts": doubts,
    }
    result |= {"plain_range": None, "cache_aware_attainment": None, "plain_needs": []}
    if doubts or hardware.policy == PLAIN:
        return result
    for slowness in 1 - SPEED_MARGIN, 1 + SPEED_MARGIN:
        kinds = [profile.slowed(slowness) for profile in hardware.profiles]
        others.append(runs.attainment(PLAIN, script.backends, kinds))
    result["plain_range"] = [min(plain, *others), max(plain, *others)]
    if _logged_hits(judged) > _MANY_HITS:
        result["cache_aware_attainment"] = runs.attainment("cache-aware", script.backends)
    # The last few points cost the most backends, so the usual goal is priced too.
    as_well = max(min(logged, replayed) - AS_WELL, 0.0)
    for goal in dict.fromkeys([as_well, min(as_well, GOODPUT_SHARE)]):
        needed = runs.fewest_backends(goal)
        more = needed and round(hardware.backends * (needed / script.backends - 1))
        if more not in [need["more_backends"] for need in result["plain_needs"]]:
            result["plain_needs"].append({"attainment": goal, "more_backends": more})
    return result


class _Runs:
    def __init__(self, script: Script, hardware: Hardware, progress: Progress) -> None:
        self._script, self._hardware, self._progress = script, hardware, progress
        self.judged = sum([request.phase == JUDGED for request in script.requests])
        self._known: dict[tuple[str, int, tuple[Profile, ...]], float] = {}

    def outcomes(self, policy: str, backends: int, kinds: Sequence[Profile] = ()) -> list[Outcome]:
        hardware, script = self._hardware, self._script
        # Batch work only filled idle time, which another router cannot do.
        requests = script.requests if policy == hardware.policy else script.without_batch_work
        fleet = _of_size(kinds or hardware.profiles, backends)
        deployment = Deployment(policy, hardware.chunk_size, connector=hardware.transfers)
        simulator = Simulator(fleet, deployment, stretches=True)
        doing, span = f"simulating {policy} on a fleet of {backends}", script.seconds
        for step in range(100):
            simulator.call_at(span * step / 100, lambda now: self._progress(doing, now / span))
        outcomes = simulator.run(requests, until=_MOST_SPANS * span).outcomes
        outcomes = [outcome for outcome in outcomes if outcome.request.phase == JUDGED]
        self._known[policy, backends, tuple(kinds)] = self.share_met(outcomes)
        return outcomes

    def attainment(self, policy: str, backends: int, kinds: Sequence[Profile] = ()) -> float:
        if (policy, backends, tuple(kinds)) not in self._known:
            self.outcomes(policy, backends, kinds)
        return self._known[policy, backends, tuple(kinds)]

    def fewest_backends(self, goal: float) -> int | None:
        """For plain routing, from the fleet's own size on. None if it takes too many."""
        start = self._script.backends
        too_few, enough, most = start - 1, start, MOST_TIMES_AS_MANY * start
        while self.attainment(PLAIN, enough) < goal:
            if enough == most:
                return None
            too_few, enough = enough, min(ceil(1.4 * enough), most)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            holds = self.attainment(PLAIN, middle) >= goal
            too_few, enough = (too_few, middle) if holds else (middle, enough)
        return enough

    def share_met(self, outcomes: Sequence[Outcome]) -> float:
        """One that had not ended when the run did has missed."""
        return sum([outcome.met for outcome in outcomes]) / self.judged


def _of_size(kinds: Sequence[Profile], count: int) -> list[Profile]:
    return [kinds[int((index + 0.5) * len(kinds) / count)] for index in range(count)]


def _doubts(script: Script, outcomes: list[Outcome], logged: float, replayed: float) -> list[str]:
    doubts, judged = [], script.judged
    if abs(replayed - logged) > _MOST_POINTS_OFF:
        doubts.append(f"what ran had {logged:.1%} in SLO, but its replay has {replayed:.1%}")
    if (borrowed := sum([not x.input_tokens for x in judged]) / len(judged)) > _MOST_BORROWED:
        doubts.append(f"{borrowed:.0%} of the requests were not served, so their sizes are unknown")
    if served := [o for o in outcomes if not o.error and o.end_to_end and o.request.took]:
        ratio = geometric_mean([o.end_to_end / o.request.took for o in served])
        if abs(ratio - 1) > _MOST_TIME_OFF:
            doubts.append(f"in the replay of what ran, requests take {ratio:.2f} times as long")
        hits = sum([o.cached or 0 for o in served]) / sum([o.request.prompt for o in served])
        if abs(hits - _logged_hits(judged)) > _MOST_HITS_OFF:
            doubts.append(
                f"{_logged_hits(judged):.0%} of the prompts' tokens were cached, "
                f"but {hits:.0%} are in the replay"
            )
    lifetime = median([line.duration_ms for line in judged]) / 1000
    if script.stretch.end - script.stretch.start < _FEWEST_LIFETIMES * lifetime:
        doubts.append(f"the stretch is short beside a typical request's {lifetime:.3g} s")
    return doubts


def _logged_hits(lines: Sequence[FullLine]) -> float:
    prompts = sum([line.input_tokens for line in lines])
    return sum([line.cached_tokens for line in lines]) / max(prompts, 1)

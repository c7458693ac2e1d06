"""Plays a scenario: each front end at each load and seed, on a fleet of its own."""

import resource
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import iscoroutine
from statistics import fmean
from time import monotonic

import psutil
import uvloop

from gateway.errors import UsageError
from gateway.lab.bench.runs import Bench
from gateway.lab.progress import ProgressLine
from gateway.lab.reports import comparison, table
from gateway.lab.simulation.deployments import Deployment
from gateway.lab.simulation.trial import Trial
from gateway.lab.traffic import OpenLoop, Traffic
from loadtests.live.dilation import dilated, undilated
from loadtests.live.fleets import Emulators, Fleet
from loadtests.live.fronts import FRONTS
from loadtests.live.measures import latency
from loadtests.live.results import found, keep
from loadtests.live.twins import Twin
from loadtests.rig import Rig

FOUR_A100S = Emulators(4)


@dataclass(frozen=True)
class Scenario:
    about: str
    # Or a function of a `Run` that reads it from a file.
    traffic: Traffic | Callable
    loads: Sequence[float] = (1.0,)
    fleet: Fleet = FOUR_A100S
    # Names in `FRONTS`.
    fronts: Sequence[str] = ("taichi",)
    # Sends a run's traffic, and returns its own figures by their labels. It may be async.
    measure: Callable = latency
    seeds: Sequence[int] = (0,)
    # How long a measure lasts that goes by the clock.
    seconds: float = 0.0
    # Keys of each gateway's config. `redis: True` starts one, and `request_log: True` names one.
    settings: dict = field(default_factory=dict)


class Lasting:
    """Keeps a fleet that is slow to start from one run to the next, until another is wanted."""

    def __init__(self):
        self._fleet, self._rig = None, Rig()

    def __enter__(self):
        # Each stream takes a socket.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return self

    def __exit__(self, *raised):
        self._rig.__exit__(*raised)

    def rig_of(self, fleet):
        """It has no process yet if that fleet is to be started."""
        if fleet != self._fleet:
            self.forget()
            self._fleet = fleet
        return self._rig

    def forget(self):
        self.__exit__()
        self._fleet, self._rig = None, Rig()


class Run(Rig):
    """One front end at one load and seed, with all its processes."""

    def __init__(self, scenario, flags, load, seed, lasting):
        super().__init__()
        self.lasting = lasting
        self.scenario, self.flags, self.load, self.seed = scenario, flags, load, seed
        self.traffic = scenario.traffic(self) if callable(scenario.traffic) else scenario.traffic
        if isinstance(self.traffic, OpenLoop):
            if flags.requests:
                self.traffic = replace(self.traffic, count=flags.requests, duration=None)
            elif flags.seconds and self.traffic.duration:
                self.traffic = replace(self.traffic, duration=flags.seconds)
        # The front end's, and the lab's report of the traffic if it was sent by `bench`.
        self.url, self.report = None, {}

    @cached_property
    def backends(self):
        return self.scenario.fleet.start(self)

    @property
    def requests(self):
        return self.traffic.script(1.0, self.seed).requests

    @property
    def is_ours(self):
        return self.url in self.gateways

    def cpu_so_far(self):
        """Of this process, and of those under it that still run."""
        seconds = 0.0
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:2])
        return seconds

    def needs(self, flag):
        if not (value := getattr(self.flags, flag)):
            raise UsageError(f"this scenario needs --{flag}")
        return value

    def bench(self, **changes):
        """Sends its traffic as `taichi-gateway bench` would. The last call's report stands."""
        bench = replace(Bench(self.traffic, self.load, seed=self.seed), **changes)
        bench.traffic = dilated(bench.traffic, self.scenario.fleet.dilation)
        uvloop.run(bench.run([self.url], ProgressLine()))
        self.report = undilated(bench.results[0], self.scenario.fleet.dilation)


def play(scenario, flags, lasting):
    """Prints each load's and seed's results as they come, and returns them all."""
    results = []
    for load in scenario.loads:
        for seed in scenario.seeds:
            side_by_side = [
                kept(scenario, flags, name, load, seed)
                or _new(scenario, flags, name, load, seed, lasting)
                for name in scenario.fronts
            ]
            print(_shown(scenario, side_by_side), end="\n\n", flush=True)
            results += side_by_side
    if len(scenario.seeds) > 1 and "lasting" in results[0]:
        print(_over_seeds([result for result in results if not result["void"]]), end="\n\n")
    return results


def kept(scenario, flags, name, load, seed):
    return found(flags, which(scenario, name, load, seed))


def which(scenario, name, load, seed):
    return {"scenario": scenario.about, "front": name, "load": load, "seed": seed}


def _new(scenario, flags, name, load, seed, lasting):
    kind, figures, void, fleet = "simulated", {}, None, scenario.fleet
    with Run(scenario, flags, load, seed, lasting) as run:
        if isinstance(front := FRONTS[name], Twin):
            run.report = front.trial(run.traffic, fleet, seed).report(front.deployment(fleet), load)
        elif isinstance(front, Deployment):
            run.report = Trial(run.traffic, fleet.profiles(), seed).report(front, load)
        else:
            run.url = front(run)
            psutil.cpu_percent()
            began, cpu = monotonic(), run.cpu_so_far()
            kind, figures = fleet.kind, scenario.measure(run)
            figures = uvloop.run(figures) if iscoroutine(figures) else figures
            figures["this machine's CPUs, % busy"] = round(psutil.cpu_percent())
            figures["cores that this run used"] = (run.cpu_so_far() - cpu) / (monotonic() - began)
            own, void = fleet.review(run, began)
            figures |= own
    about = {"name": name, "seed": seed, "kind": kind, "figures": figures, "void": void}
    return keep(flags, which(scenario, name, load, seed), run.report | about)


def _shown(scenario, results):
    kinds = " and ".join(dict.fromkeys(result["kind"] for result in results))
    parts = [f"{scenario.about}, seed {results[0]['seed']} ({kinds}):"]
    parts += [comparison(results)] if "requests" in results[0] else []
    rows = [["", *(result["name"] for result in results)]]
    for label in dict.fromkeys(label for result in results for label in result["figures"]):
        figures = [result["figures"].get(label) for result in results]
        rows.append([label, *("" if f is None else f"{f:.5g}" for f in figures)])
    parts += [table(rows)] if rows[1:] else []
    parts += [f"The run of {r['name']} is VOID: {r['void']}." for r in results if r["void"]]
    return "\n".join(parts)


def _over_seeds(results):
    """Shares are means, and times the worst."""
    rows = [["", "requests/s", "in SLO, warmed up", "range", "by tokens", "longest tenth"]]
    rows[0] += "TTFT p99, s", "queue grows", "failed"
    for name, rate in dict.fromkeys((result["name"], result["rate"]) for result in results):
        runs = [result for result in results if (result["name"], result["rate"]) == (name, rate)]
        lasting = [run["lasting"]["attainment"] for run in runs]
        cells = [
            f"{fmean(lasting):.1%}",
            f"{min(lasting):.1%} to {max(lasting):.1%}",
            f"{fmean(run['attainment_by_tokens'] for run in runs):.0%}",
            f"{fmean(run['attainment_longest_tenth'] for run in runs):.0%}",
            f"{max(run['ttft_s']['p99'] for run in runs):.1f}",
            f"{sum(run['lasting']['queue_grows'] for run in runs)} of {len(runs)}",
            str(sum(sum(run["errors"].values()) for run in runs)),
        ]
        rows.append([name, f"{rate:g}", *cells])
    return table(rows)

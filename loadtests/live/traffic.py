"""The scenarios' workloads."""

from dataclasses import replace

from gateway.lab.traffic import OpenLoop, Window
from gateway.lab.workloads.base import Adjusted, Recorded, Request, mix
from gateway.lab.workloads.synthetic import BUILT_IN, independent, lognormal, slo
from gateway.lab.workloads.traces import read_trace
from gateway.scheduling.types import BUILT_IN_CLASSES
from loadtests.sessions import CELLS

SESSIONS = CELLS["2x-eighth-a100"]
MIXED, AGENTS = BUILT_IN["mixed"](), BUILT_IN["agents"]()
UNSTREAMED = Adjusted(MIXED, lambda request: replace(request, streamed=False, tool_call_tokens=1))
DEFAULT_SLOS = independent(
    "short", lognormal(500, 1, 16, 4000), lognormal(40, 0.6, 4, 150), BUILT_IN_CLASSES["chat"]
)
LONG_ANSWERS = independent(
    "long", lognormal(300, 0.5, 32, 2000), lognormal(1200, 0.7, 100, 5000), slo("long", 2, 20)
)


def long_and_short(ttft, tpot_ms):
    outputs, target = lognormal(16, 0.4, 8, 40), slo("cpu", ttft, tpot_ms)
    short = independent("short", lognormal(70, 0.3, 45, 150), outputs, target)
    long = independent("long", lognormal(500, 0.3, 300, 900), outputs, target)
    return mix("long and short", [(0.7, short), (0.3, long)])


def of_sizes(prompts, output, times=1):
    rows = [Request(tokens, output, slo=slo("cpu", 6, 350)) for tokens in prompts * times]
    return OpenLoop(Recorded("fixed", rows, real_times=False), len(rows))


def stretch_of_trace(run, **length):
    """Seed 0 plays its start."""
    rows = [replace(row, slo=slo("code", 3, 80)) for row in read_trace(run.needs("trace"))]
    return OpenLoop(Recorded("trace", rows, real_times=True), **length)


def coding_sessions(run):
    window = Window(run.flags.warm_up, run.scenario.seconds)
    return SESSIONS.trial(run.flags.trace, run.seed, window=window).traffic

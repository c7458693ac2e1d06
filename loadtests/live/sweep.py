"""Makes the published runs on timed vLLM, the most important first, and shows them in one table.

python -m loadtests.live.sweep --results FILE --measurements DIR --code-trace FILE --sessions DIR

It goes on where it was stopped. Flags that are not listed here go to `loadtests.live`.
"""

import argparse
import signal
import sys
import traceback
from dataclasses import replace
from time import monotonic

from gateway.lab.goodput import GOODPUT_SHARE, LATEST_FIRST_TOKEN
from gateway.lab.reports import table
from loadtests.live.flags import flag_parser, scenario_of
from loadtests.live.runner import Lasting, kept, play
from loadtests.live.twins import TWINS

# Requests a second. Each search for goodput starts at its front end's. The ratio, the chunk size
# and the queue's backlog of each rival were chosen in the simulator on seeds 1 to 4.
RATES = {"taichi": 5.936, "queue-3p1d": 4.256, "router-3p1d": 4.032, "cache_aware": 2.2}
# The trace's load, and those of unstreamed calls and of the requests beside a flood.
RATES |= {"azure": 3.0, "unstreamed": 4.68, "flood": 2.6}
STRIDE, MOST_RATES = 1.12, 3
RIVALS = ("queue-3p1d", "router-3p1d")
# The simulator has no twin of a run that hides its SLOs, or that a measure acts on.
_SIMULATED = ("timed-mixed", "timed-trace", "timed-sessions", "timed-unstreamed")


class Sweep:
    def __init__(self, flags, others, lasting):
        self.flags, self._others, self._lasting = flags, others, lasting
        self.rates = RATES | dict(flags.rate)
        self.rows, self.missing, self._ends = [], [], monotonic() + 60 * flags.minutes

    def flags_of(self, name, *more):
        return flag_parser().parse_args([name, *self._others, *map(str, more)])

    def run(self, name, front, seed, load=None, *more):
        """Its result. There may be none with --report, or once the time is up."""
        flags = self.flags_of(name, *more)
        scenario = scenario_of(name, flags)
        load = round(load or scenario.loads[0], 2)

        def one(front):
            only = replace(scenario, fronts=[front], loads=[load], seeds=[seed])
            return kept(only, flags, front, load, seed) or play(only, flags, self._lasting)[0]

        may_play = not self.flags.report and monotonic() < self._ends
        result = one(front) if may_play else kept(scenario, flags, front, load, seed)
        if not result or result["void"]:
            self.missing.append(f"{name} of {front} at {load:g} with seed {seed}")
        if not result:
            return None
        self.rows.append(_row(name, load, result))
        if self.flags.report and name in _SIMULATED and front in TWINS:
            self.rows.append(_row(name, load, one(f"{front}-simulated")))
        return result

    def bracket(self, front, seed, *more):
        """Goes up or down until one rate keeps enough in SLO, and the next does not.

        A short run can take a burst for a growing queue, which would end a rival's search early.
        """
        step, verdicts = 0, set()
        for _ in range(MOST_RATES):
            rate = self.rates[front] * STRIDE**step
            if not (result := self.run("timed-mixed", front, seed, rate, *more)):
                return
            verdicts.add(is_enough := result["lasting"]["attainment"] >= GOODPUT_SHARE)
            if len(verdicts) == 2:
                return
            step += 1 if is_enough else -1


def lasts(result):
    """As `Verdict.score` judges a run."""
    lasting, starved = result["lasting"], (result["ttft_s"]["max"] or 0) > LATEST_FIRST_TOKEN
    return lasting["attainment"] >= GOODPUT_SHARE and not (lasting["queue_grows"] or starved)


def goodput(sweep, seed):
    sweep.bracket("taichi", seed)


def rivals(sweep, seed):
    for front in RIVALS:
        sweep.bracket(front, seed)


def plain(sweep, seed):
    sweep.bracket("cache_aware", seed, "--chunk-size", 384)


def azure(sweep, seed):
    """When simulated, vllm-router misses over twice as many as this rival, however it is set up."""
    for front in ("taichi", "queue-3p1d"):
        trace = sweep.flags.code_trace
        sweep.run("timed-trace", front, seed, sweep.rates["azure"], "--trace", trace)


def sessions(sweep, seed):
    for front in ("taichi", "program-scheduling"):
        sweep.run("timed-sessions", front, seed, None, "--trace", sweep.flags.sessions)


def untold(sweep, seed):
    """At the rate at which vllm-router's split begins to fail."""
    sweep.run("timed-no-slo", "taichi", seed, STRIDE * sweep.rates["router-3p1d"], "--seconds", 120)


def kinds(sweep, seed):
    sweep.run("timed-unstreamed", "taichi", seed, sweep.rates["unstreamed"])
    sweep.run("timed-flood", "taichi", seed, sweep.rates["flood"])


def long_runs(sweep, seed):
    """Simulated on the same step times, in runs that are long enough to show a growing queue."""
    scenario = scenario_of("timed-mixed", sweep.flags_of("timed-mixed"))
    fleet, traffic = scenario.fleet, replace(scenario.traffic, count=2000, duration=None)
    for front in ("taichi", *RIVALS):
        twin = TWINS[front]
        trial = twin.trial(traffic, fleet, seed)
        rate = trial.goodput(twin.deployment(fleet), sweep.rates[front], precision=0.02)
        print(f"Simulated, with seed {seed}: {front} keeps up {rate:.2f} a second.", flush=True)


def alone(name):
    return lambda sweep, seed: sweep.run(name, "taichi", seed)


PARTS = {part.__name__: part for part in (goodput, rivals, plain, azure, sessions, untold, kinds)}
PARTS |= {"pause": alone("timed-pause"), "jitter": alone("chunk-size")}
PARTS |= {"drafts": alone("chunk-size-drafts"), "lasting": long_runs}
# Parts that share a fleet are next to each other, since one takes over a minute to start.
EVERY_PART = (
    "goodput:7 rivals:7 azure:7 goodput:8 rivals:8 azure:8 untold:7 kinds:7 pause:9 "
    "plain:7 sessions:7 sessions:8 jitter:7 drafts:7 lasting:7 lasting:8"
)
_TITLES = ["", "", "load", "seed", "in SLO", "warmed up", "lasts", "longest tenth"]
_TITLES += ["turns in SLO/s", "TTFT in SLOs, p99", "worst", "failed", "lag"]


def _row(name, load, result):
    def shown(form, value):
        return "" if value is None else format(value, form)

    lag = next((f for label, f in result["figures"].items() if label.startswith("lag")), None)
    return [
        *(name, result["name"], f"{load:g}", str(result["seed"]), f"{result['attainment']:.1%}"),
        shown(".1%", result.get("lasting", {}).get("attainment")),
        ("yes" if lasts(result) else "no") if "lasting" in result else "",
        shown(".0%", result["attainment_longest_tenth"]),
        shown(".2f", result.get("turns_in_slo_per_s")),
        *(shown(".2f", result["ttft_in_slos"][rank]) for rank in ("p99", "max")),
        str(sum(result["errors"].values())),
        "VOID" if result["void"] else shown(".2%", lag and lag / 100),
    ]


def _rate(text):
    name, _, rate = text.partition("=")
    if name not in RATES:
        raise ValueError(text)
    return name, float(rate)


def _part(text):
    name, _, seed = text.partition(":")
    if name not in PARTS:
        raise ValueError(text)
    return name, int(seed)


def _in_turn(flags, others):
    with Lasting() as lasting:
        sweep = Sweep(flags, others, lasting)
        for name, seed in flags.parts or map(_part, EVERY_PART.split()):
            try:
                PARTS[name](sweep, seed)
            except Exception:
                # The other parts are still worth their time.
                traceback.print_exc()
                sweep.missing.append(f"{name}:{seed}")
                lasting.forget()
    print(table([_TITLES, *sweep.rows]))
    return f"Not made, or void: {', '.join(sweep.missing)}" if sweep.missing else 0


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--results", required=True, metavar="FILE", help="keeps each run")
    add("--code-trace", required=True, metavar="FILE", help="Azure's")
    add("--sessions", required=True, metavar="PATH", help="recorded from Claude Code")
    add("--rate", nargs="+", type=_rate, default=[], metavar="NAME=RATE", help=", ".join(RATES))
    add("--parts", nargs="+", type=_part, metavar="PART:SEED", help=f"only these, of {EVERY_PART}")
    add("--minutes", type=float, default=120, help="no live run begins after this many")
    add("--report", action="store_true", help="run only the simulator, beside each kept result")
    flags, others = parser.parse_known_args(arguments)
    others += "--results", flags.results
    # A wrong flag shows now, and not once in each part.
    flag_parser().parse_args(["timed-mixed", *others])
    return _in_turn(flags, others)


if __name__ == "__main__":
    # So that its processes are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))

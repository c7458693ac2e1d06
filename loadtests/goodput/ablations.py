"""The default policy with one rule taken out at a time, with clients that leave after 45 s."""

from contextlib import contextmanager, nullcontext
from functools import partial
from math import inf
from unittest.mock import patch

from gateway.scheduling import thresholds
from gateway.scheduling.policies.taichi import (
    dispatch,
    flowing,
    gate,
    handoff,
    queue,
    roles,
    slices,
)
from gateway.scheduling.policies.taichi.dispatch import Dispatcher
from loadtests.goodput import overload
from loadtests.goodput.measures import deployment
from loadtests.goodput.store import kept

MIXED, SUMMARIES, NO_CONNECTOR = "mixed classes", "summaries 6/50", "mixed classes, no connector"
QUICK_START, FAST_TOKENS = "summaries 4/70", "Azure conv 5/35"
# In requests a second: about 1.15 times goodput. At goodput itself, one burst can decide a run.
LOADS = {MIXED: 8.0, SUMMARIES: 2.6, NO_CONNECTOR: 6.6, QUICK_START: 2.6, FAST_TOKENS: 14.5}
# These rules act only below goodput, so they are tried at this share of that load.
BELOW_GOODPUT = 0.77
FOR_THE_TAIL = "pausing", "ageing", "caution while there is time", "more risk for the late"


@contextmanager
def _first_come_first_served():
    def doomed(lines, now, backends):
        return [job for job in lines.on_time.jobs if job.wait.latest_start < now]

    with (
        patch.object(queue, "_by_slack", lambda job: (job.arrived, job.id, job.owner)),
        patch.object(queue.PrefillQueue, "doomed", doomed),
    ):
        yield


def _place_only(dispatcher, job, now):
    return dispatcher._place(job, "waited_longest", now)


def _always(owner, name, value):
    return partial(patch.object, owner, name, lambda *_: value)


WITHOUT = {
    "nothing": nullcontext,
    "slack gate": _always(gate.Gate, "admits", True),
    "hand-off": _always(handoff, "why_pin", "decode_heavy"),
    "flowing roles": _always(roles.Roles, "_needed", 2),
    "length-aware order": _first_come_first_served,
    "limit on the floor": partial(patch.object, thresholds, "FEW_LATE", inf),
    "floor": partial(patch.object, thresholds, "FLOOR", 0.0),
    "reserving a backend": partial(patch.object, Dispatcher, "_place_or_reserve", _place_only),
    "moves off a prefiller": _always(flowing, "_clear_the_way", None),
    "pausing": _always(dispatch, "pause_at", None),
    "ageing": partial(patch.object, thresholds, "OVERDUE_SLOS", inf),
    "caution while there is time": partial(patch.object, thresholds, "STRICT_FOR", 0.0),
    "more risk for the late": partial(
        patch.object, thresholds, "LATE_RISK", thresholds.CREDIT_QUANTILE
    ),
    "slices": _always(slices.Slicer, "pays", False),
}
# The rows on which each rule is tried.
ROWS = {rule: (MIXED, SUMMARIES) for rule in WITHOUT if rule != "nothing"}
ROWS |= dict.fromkeys(FOR_THE_TAIL, (MIXED, QUICK_START))
ROWS["moves off a prefiller"] = MIXED, SUMMARIES, FAST_TOKENS
ROWS["slices"] = ROWS["more risk for the late"] = (NO_CONNECTOR,)


@kept
def without(row, seed, rule, share=1):
    trial = overload.impatient(row, seed, shorter=2)
    with WITHOUT[rule]():
        return overload.summary(trial.run(deployment(row), share * LOADS[row.name]))

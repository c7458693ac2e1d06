"""The pauses of a run's hand-offs and moves, as the gateway timed and predicted them."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import cycle
from statistics import median

from loadtests.live.measures import moves
from loadtests.rig import admin

_DRAIN_EVERY, _DRAINED_FOR = 6.0, 1.0


def pauses(run, **changes):
    return moves(run, **changes) | (_figures(_requests(run.url)) if run.is_ours else {})


def pauses_of_drains(run):
    """Few streams move by themselves, so each backend in turn is also drained for a moment."""
    names = [backend["name"] for backend in admin(run.url, "status")["backends"]]
    slower = run.scenario.fleet.dilation
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(pauses, run)
        for name in cycle(names):
            if wait([sending], timeout=slower * _DRAIN_EVERY).done:
                return sending.result()
            admin(run.url, f"backends/{name}/drain", "POST")
            time.sleep(slower * _DRAINED_FOR)
            admin(run.url, f"backends/{name}/undrain", "POST")


def _requests(url):
    """All that the dashboard remembers, a page at a time."""
    rows, after = [], {}
    while page := admin(url, "dashboard", params=after)["recent"]:
        rows += page
        after = {"before": page[-1]["timestamp"], "before_number": page[-1]["number"]}
    return rows


def _figures(rows):
    figures = {"streams over their stall limit": sum(not row["stall_limit_met"] for row in rows)}
    phases = [
        p for row in rows for p in row["phases"] if p.get("predicted_ms") and "with_decode" not in p
    ]
    for label, name in (("moves", "migration"), ("hand-offs", "hand-off")):
        if seams := [p for p in phases if p["name"] == name and p.get("actual_ms")]:
            figures |= {
                f"{label} timed": len(seams),
                f"{label}: median pause over predicted": median(
                    p["actual_ms"] / p["predicted_ms"] for p in seams
                ),
                f"{label}: median whole time over predicted": median(
                    p["ms"] / p["predicted_ms"] for p in seams
                ),
                f"{label}: longest pause, real ms": max(p["actual_ms"] for p in seams),
            }
    return figures

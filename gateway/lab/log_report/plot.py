"""A report as one picture."""

import warnings
from datetime import datetime
from math import ceil, nan
from pathlib import Path
from typing import TYPE_CHECKING

import numpy

from gateway.lab.log_report.minutes import COUNTED, MET, REQUESTS, Minutes
from gateway.lab.log_report.text import group_name, percent, period
from gateway.lab.plots import new_figure, save
from gateway.lab.reports import Result, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS, _MOST_BARS, _LONGEST_LABEL = 400, 14, 36


def plot(path: Path, report: Result, minutes: Minutes) -> None:
    figure = new_figure(13, 8)
    figure.suptitle(f"{report['total']['requests']:,} requests, {period(report)}")
    axes = figure.subplot_mosaic([["time"] * 3, ["groups", "causes", "replay"]])
    _timeline(axes["time"], report, minutes)

    groups = [group for group in report["groups"] if group["attainment"] is not None]
    largest = sorted(groups, key=lambda group: -group["requests"])[:_MOST_BARS]
    shares = [(group_name(g, report["by"]), g["attainment"]) for g in groups if g in largest]
    of = f", the {_MOST_BARS} largest" * (len(groups) > _MOST_BARS)
    _bars(axes["groups"], f"in SLO by {' / '.join(report['by'])}{of}", shares)

    causes = report["total"]["causes"]
    shares = [(cause, count / sum(causes.values())) for cause, count in causes.items()]
    _bars(axes["causes"], "causes of misses", shares[:_MOST_BARS], "C3")
    _replay(axes["replay"], report)
    with warnings.catch_warnings():
        # A name may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        save(figure, path)


def _timeline(axes: "Axes", report: Result, minutes: Minutes) -> None:
    first, last = int(minutes.first // 60), int(minutes.last // 60)
    width = ceil((last - first + 1) / _MOST_POINTS)
    sums = numpy.zeros(((last - first) // width + 1, 4))
    for midnight, rows in minutes.days():
        (used,) = rows[:, REQUESTS].nonzero()
        numpy.add.at(sums, (midnight + used - first) // width, rows[used])
    edges = _dates([60 * (first + width * index) for index in range(len(sums) + 1)])
    load = axes.twinx()
    load.stairs(sums[:, REQUESTS] / width / 60, edges, fill=True, color="grey", alpha=0.2)
    load.set_ylabel("requests/s")
    met = [100 * row[MET] / row[COUNTED] if row[COUNTED] else nan for row in sums]
    axes.stairs(met, edges, baseline=None, linewidth=1.8, label="in SLO")
    for replay in report["replays"][:1]:
        start, end = _dates([replay["start"], replay["end"]])
        axes.axvspan(start, end, color="C1", alpha=0.25, label="the busiest stretch")
    axes.set(ylabel="% of requests in SLO", ylim=(0, 102))
    axes.legend(loc="lower left")


def _dates(times: list[float]) -> numpy.ndarray:
    return numpy.array([datetime.fromtimestamp(time) for time in times], "datetime64[s]")


def _replay(axes: "Axes", report: Result) -> None:
    replay = next(iter(report["replays"]), None)
    if not replay or replay["skipped"]:
        return axes.set_axis_off()
    shares = [
        (f"{replay['policy']}, logged", replay["logged_attainment"]),
        (f"{replay['policy']}, simulated", replay["replayed_attainment"]),
        ("plain routing, simulated", replay["plain_attainment"]),
    ]
    title = "in SLO in the busiest stretch" + "\n(cannot be trusted)" * (not replay["trusted"])
    _bars(axes, title, shares, "C1")


def _bars(axes: "Axes", title: str, shares: list[tuple[str, float]], colour: str = "C0") -> None:
    places = range(len(shares))
    bars = axes.barh(places, [100 * share for _, share in shares], color=colour)
    axes.bar_label(bars, [percent(share) for _, share in shares], padding=2)
    names = [printable(name, _LONGEST_LABEL) for name, _ in shares]
    axes.set_yticks(places, names, parse_math=False)
    axes.set(title=title, xlim=(0, 135), xticks=[], ylim=(max(len(shares), 5) - 0.5, -0.5))

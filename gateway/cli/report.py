"""Say what request logs show of a period, and what plain routing would have needed.

examples:
  taichi-gateway report requests.jsonl*
  taichi-gateway report logs/*/requests.jsonl* --since 7d --by day,model --plot week.png
"""

import argparse
import re
from datetime import date, datetime, timedelta
from math import inf
from pathlib import Path
from time import time

from gateway.cli import lab_flags, values
from gateway.errors import UsageError

GROUPINGS = ("day", "hour", "model", "tenant", "class", "policy")
_AGO = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BAR = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", nargs="+", type=Path, metavar="LOG", help="of every replica; they may be gzipped")
    add(
        "--since",
        type=_moment,
        metavar="TIME",
        help="2026-01-31, 2026-01-31T14:00, or 7d ago as 7d",
    )
    add("--until", type=_end, metavar="TIME", help="the same; a day is included")
    add(
        "--by",
        type=_groupings,
        action="extend",
        metavar="NAMES",
        help=f"{', '.join(GROUPINGS)}, or several, as in day,model; default day",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as .png, .svg or .pdf")
    add("--no-replay", action="store_true", help="do not simulate the busiest stretch")
    add("--profile", action="append", metavar="NAME", help="the backends'; fitted by default")
    add("--chunk-size", type=values.count, metavar="N", help="the backends'; logged by default")


def run(arguments: argparse.Namespace) -> None:
    from gateway.lab.hardware.store import load_profile
    from gateway.lab.log_report.fleets import Given
    from gateway.lab.log_report.report import make_report
    from gateway.lab.log_report.text import describe
    from gateway.lab.progress import ProgressLine

    lab_flags.refuse_beside(arguments, "--no-replay", "--profile", "--chunk-size")
    since = -inf if arguments.since is None else arguments.since
    until = inf if arguments.until is None else arguments.until
    if since >= until:
        raise UsageError("argument --until: must be later than --since")
    if arguments.plot:
        from gateway.lab.log_report.plot import plot

        lab_flags.require_writable(arguments.plot)
        if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise UsageError("argument --plot: the file's name must end in .png, .svg or .pdf")
    given = Given([load_profile(name) for name in arguments.profile or ()], arguments.chunk_size)
    by, line = list(dict.fromkeys(arguments.by or ["day"])), ProgressLine()

    def show(doing: str, done: float) -> None:
        done = min(done, 1.0)
        line.show(f"[{'#' * round(_BAR * done):.<{_BAR}}] {done:4.0%} {doing}")

    try:
        report, minutes = make_report(
            arguments.logs, by, since, until, None if arguments.no_replay else given, show
        )
    finally:
        line.clear()
    lab_flags.print_json(report) if arguments.json else print(describe(report))
    if arguments.plot:
        plot(arguments.plot, report, minutes)


def _groupings(text: str) -> list[str]:
    names = [name.strip() for name in text.lower().split(",")]
    if not set(names) <= set(GROUPINGS):
        raise argparse.ArgumentTypeError(f"must be of {', '.join(GROUPINGS)}, not {text!r:.40}")
    return names


def _moment(text: str) -> float:
    """A time with no zone is in the shell's."""
    text = text.strip()
    if ago := re.fullmatch(r"(\d{1,6}) ?([mhdw])", text.lower()):
        return time() - int(ago[1]) * _AGO[ago[2]]
    if re.fullmatch(r"\d{10}(\.\d+)?", text):
        return float(text)
    try:
        return datetime.fromisoformat(text.upper()).timestamp()
    except (ValueError, OverflowError):
        forms = "2026-01-31, 2026-01-31T14:00, a Unix time, or a time ago such as 12h or 7d"
        raise argparse.ArgumentTypeError(f"must be like {forms}, not {text!r:.40}") from None


def _end(text: str) -> float:
    try:
        return _moment((date.fromisoformat(text.strip()) + timedelta(days=1)).isoformat())
    except (ValueError, OverflowError):
        return _moment(text)

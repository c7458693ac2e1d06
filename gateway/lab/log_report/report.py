"""Reads the logs, and puts the report together."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any

from gateway.errors import UsageError
from gateway.lab.log_report.files import OUTSIDE, LogFiles, Progress
from gateway.lab.log_report.fleets import Given, by_fleet
from gateway.lab.log_report.lines import NEWER
from gateway.lab.log_report.minutes import Minutes
from gateway.lab.log_report.replay import replay
from gateway.lab.log_report.text import moment
from gateway.lab.log_report.totals import PERCENTILE_ERROR, Groups
from gateway.lab.reports import printable

MOST_FLEETS = 4
# The busiest stretch is shortened to about this many lines, which are all held in memory.
_STRETCH_LINES = 20_000
_MOST_LINES = 3 * _STRETCH_LINES


def make_report(
    paths: Sequence[Path],
    by: Sequence[str] = ("day",),
    since: float = -inf,
    until: float = inf,
    given: Given | None = None,
    progress: Progress = lambda doing, done: None,
) -> tuple[dict[str, Any], Minutes]:
    """Without `given`, which may be empty, nothing is replayed."""
    groups, minutes = Groups(by), Minutes()
    with LogFiles(paths, progress) as logs:
        for lines in logs.read(since, until):
            groups.add(lines)
            minutes.add(lines)
        left_out = sum([file.left_out for file in logs.files], Counter[str]())
        if minutes.first == inf:
            raise UsageError(_why_empty(logs, left_out))
        report = {"version": 1, "source": "logged", "start": minutes.first, "end": minutes.last}
        report |= groups.figures() | {
            "percentile_error": PERCENTILE_ERROR,
            "files": len(logs.files),
            "files_named_again": logs.named_again,
            "files_read_in_part": {str(f.path): f.problem for f in logs.files if f.problem},
            "files_without_requests": [str(file.path) for file in logs.without_requests()],
            "lines_left_out": dict(sorted(left_out.items())),
            "first_not_understood": logs.first_fault,
            "replays": [],
            "not_replayed": None,
        }
        if given:
            report |= _replays(logs, minutes, given, progress)
    return report, minutes


def _replays(logs: LogFiles, minutes: Minutes, given: Given, progress: Progress) -> dict[str, Any]:
    stretch = minutes.busiest(_STRETCH_LINES)
    lines = list(islice(logs.running_in(stretch.first, stretch.last), _MOST_LINES + 1))
    if len(lines) > _MOST_LINES:
        return {"not_replayed": f"the busiest stretch, which has over {_MOST_LINES:,} requests"}
    # The order of the files must not matter.
    fleets = by_fleet(sorted(lines, key=lambda line: (line.timestamp, line.request_id)))
    if not fleets:
        return {"not_replayed": "the busiest stretch, in which no request reached a backend"}
    rest = len(fleets[MOST_FLEETS:])
    return {
        "replays": [replay(fleet, stretch, given, progress) for fleet in fleets[:MOST_FLEETS]],
        "not_replayed": f"the {rest} least busy of {len(fleets)} fleets" if rest else None,
    }


def _why_empty(logs: LogFiles, left_out: Counter[str]) -> str:
    if left_out[OUTSIDE]:
        spans = [span for file in logs.files for span in file.spans.values()]
        first, last = min([start for start, _ in spans]), max([end for _, end in spans])
        return f"no request is in that period; the logs go from {moment(first)} to {moment(last)}"
    if left_out[NEWER]:
        return "these logs are of a later version, which needs a newer gateway"
    if broken := next((file for file in logs.files if file.problem), None):
        return f"cannot read {printable(str(broken.path), 300)}: {broken.problem}"
    if logs.first_fault:
        form = "one JSON object on each line, as --request-log writes it"
        return f"{printable(logs.first_fault, 600)}; a request log has {form}"
    return "the logs have no requests"

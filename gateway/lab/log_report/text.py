"""A report as text for a terminal."""

from collections.abc import Iterator
from textwrap import fill
from time import localtime, strftime
from typing import Any

from gateway.lab.log_report.files import OUTSIDE, REPEATED
from gateway.lab.log_report.lines import ADMIN, CUT, FOREIGN, NEWER
from gateway.lab.log_report.replay import MOST_TIMES_AS_MANY, PLAIN, SPEED_MARGIN
from gateway.lab.log_report.totals import LATENCIES, MOST_GROUPS, RANKS
from gateway.lab.reports import Result, printable, table

_LEFT_OUT = {
    OUTSIDE: "outside the period",
    REPEATED: "read before",
    ADMIN: "of admin actions",
    CUT: "cut short",
    NEWER: "of a later version",
    FOREIGN: "not understood",
}
_LATENCY_NAMES = ("TTFT", "TPOT", "stall", "in the queue", "end to end")
_MOST_NAMED = 5


def describe(report: Result) -> str:
    total = report["total"]
    parts = [_headline(report), _latencies(report), _causes(total), _groups(report)]
    parts += ["\n".join(_replay(each)) for each in report["replays"]]
    parts.append("\n".join(map(_wrapped, _omissions(report))))
    return "\n\n".join(filter(None, parts))


def moment(time: float) -> str:
    return strftime("%Y-%m-%d %H:%M:%S", localtime(time))


def period(of: Result) -> str:
    return f"{moment(of['start'])} to {moment(of['end'])} {localtime(of['end']).tm_zone}"


def group_name(group: Result, by: list[str]) -> str:
    return " / ".join([printable(group[key], 60) or "(none)" for key in by])


def percent(share: float | None) -> str:
    """Only all is 100%."""
    return "-" if share is None else f"{share if share == 1 else min(share, 0.999):.1%}"


def _headline(report: Result) -> str:
    total = report["total"]
    outcomes, tokens = total["outcomes"], total["tokens"]
    counted = ", ".join([f"{outcomes[name]:,} {name}" for name in ("met", "missed", "failed")])
    files = _many(report["files"], "file")
    lines = [
        f"{_many(total['requests'], 'request')} in {files}, {period(report)}",
        f"In SLO: {percent(total['attainment'])} ({counted}). "
        f"Not counted: {outcomes['left']:,} left, {outcomes['batch']:,} batch.",
        f"Tokens: {tokens['input']:,} in, of which {tokens['cached']:,} cached; "
        f"{tokens['output']:,} out.",
    ]
    if total["described"]:
        lines.append(
            f"Guarded: {percent(total['guarded'])}, and resumable: {percent(total['resumable'])}, "
            f"of the {total['described']:,} whose lines say."
        )
    else:
        lines.append("These lines do not say which requests were guarded or resumable.")
    return "\n".join(lines)


def _latencies(report: Result) -> str:
    rows = [[f"ms, to within {report['percentile_error']:.0%}", *RANKS]]
    for name, key in zip(_LATENCY_NAMES, LATENCIES, strict=True):
        rows.append([name, *map(_ms, report["total"][key].values())])
    return table(rows)


def _causes(total: Result) -> str:
    causes, misses = total["causes"], sum(total["causes"].values())
    rows = [[printable(cause, 40), f"{n:,}", percent(n / misses)] for cause, n in causes.items()]
    return table([["cause of a miss", "requests", "share"], *rows]) if rows else ""


def _groups(report: Result) -> str:
    named = [(group_name(group, report["by"]), group) for group in report["groups"]]
    if report["other_groups"]:
        named.append((f"(all after the first {MOST_GROUPS:,})", report["other_groups"]))
    rows = [[" / ".join(report["by"]), "requests", "in SLO", "TTFT p50", "p99", "TPOT p50", "p99"]]
    rows[0] += "tokens in", "out", "guarded", "resumable", "main cause"
    for name, group in named:
        cells = [name, f"{group['requests']:,}", percent(group["attainment"])]
        cells += [_ms(group[key][rank]) for key in LATENCIES[:2] for rank in ("p50", "p99")]
        cells += [f"{group['tokens'][kind]:,}" for kind in ("input", "output")]
        cells += percent(group["guarded"]), percent(group["resumable"])
        rows.append([*cells, printable(next(iter(group["causes"]), "-"), 40)])
    return table(rows)


def _replay(replay: Result) -> Iterator[str]:
    backends, policy = replay["backends"], replay["policy"]
    yield f"The busiest stretch: {period(replay)}"
    yield _wrapped(
        f"{_many(replay['requests'], 'request')} for {_named(replay['models'])}, "
        f"on {_many(backends, 'backend')}"
    )
    if replay["skipped"]:
        yield f"It was not replayed, because {replay['skipped']}."
        return
    rows = [["", "in SLO"], [f"{policy}, as logged", percent(replay["logged_attainment"])]]
    rows.append([f"{policy}, simulated", percent(replay["replayed_attainment"])])
    if policy != PLAIN:
        rows.append([f"plain routing ({PLAIN}), simulated", percent(replay["plain_attainment"])])
    if replay["cache_aware_attainment"] is not None:
        rows.append(["cache-aware routing, simulated", percent(replay["cache_aware_attainment"])])
    yield table(rows)
    if replay["trusted"]:
        yield _wrapped(_verdict(replay))
    else:
        yield "These simulated figures CANNOT BE TRUSTED, so no backends are counted from them:"
        yield from (_wrapped(f"- {doubt}") for doubt in replay["doubts"])
    yield _wrapped(" ".join(_method(replay)))


def _verdict(replay: Result) -> str:
    if replay["policy"] == PLAIN:
        return "Plain routing is what ran."
    backends, needs = replay["backends"], []
    for need in replay["plain_needs"]:
        if (more := need["more_backends"]) is None:
            count = f"over {MOST_TIMES_AS_MANY * backends} backends"
        else:
            count = f"{_many(more, 'more backend')} ({backends + more} in all)"
        needs.append(
            f"{'no more backends' if more == 0 else count} for {percent(need['attainment'])} in SLO"
        )
    return f"Simulated: plain routing would have needed {', or '.join(needs)}."


def _method(replay: Result) -> Iterator[str]:
    if replay["fit_error"] is None:
        yield "The backends' speed is from --profile."
    else:
        yield "The backends' speed is fitted to the log, and is"
        yield f"{replay['fit_error']:.1%} off a typical time in it."
    if replay["plain_range"]:
        low, high = map(percent, replay["plain_range"])
        halves = ", or fitted to half of the stretch" * (replay["fit_error"] is not None)
        yield f"With speeds {SPEED_MARGIN:.0%} off{halves}, plain routing has {low} to {high}."
    if replay["simulated_backends"] < replay["backends"]:
        yield f"The replay is of {replay['simulated_backends']} backends,"
        yield "with their share of the load."
    if replay["batch_requests"] and replay["policy"] != PLAIN:
        yield "Plain routing was spared the batch work."
    if replay["assumed"]:
        yield f"As the log does not say, it is assumed that {'; '.join(replay['assumed'])}."


def _omissions(report: Result) -> Iterator[str]:
    if left_out := report["lines_left_out"]:
        counts = [f"{left_out[key]:,} {why}" for key, why in _LEFT_OUT.items() if key in left_out]
        yield f"Lines left out: {', '.join(counts)}."
    if fault := report["first_not_understood"]:
        yield f"The first not understood is {printable(fault, 600)}."
    if again := report["files_named_again"]:
        yield f"Read only once: {_many(again, 'file')} named again."
    if paths := report["files_without_requests"]:
        yield f"Not request logs: {_named(paths)}."
    for path, problem in report["files_read_in_part"].items():
        yield f"Read only in part: {printable(path, 300)} ({printable(problem)})."
    if report["not_replayed"]:
        yield f"Not replayed: {report['not_replayed']}."


def _named(names: list[str]) -> str:
    shown = ", ".join([printable(name, 300) for name in names[:_MOST_NAMED]])
    return shown + " and others" * (len(names) > _MOST_NAMED)


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _ms(value: Any) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _wrapped(text: str) -> str:
    return fill(text, 100, break_long_words=False, break_on_hyphens=False)

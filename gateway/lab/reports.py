"""Results as tables for a terminal."""

from collections.abc import Sequence
from typing import Any

Result = dict[str, Any]


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )


def printable(text: str, longest: int = 80) -> str:
    """A name from a file or a server must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)[:longest]


def comparison(results: Sequence[Result]) -> str:
    """One column for each policy or URL. A row that none of them has a figure for is left out."""
    results = [result for result in results if "requests" in result]
    rows = [["", *(printable(result["name"]) for result in results)]]

    def add(label: str, form: str, key: str, part: str | None = None, times: int = 1) -> None:
        figures = [r.get(key) if part is None else r.get(key, {}).get(part) for r in results]
        if any(figure is not None for figure in figures):
            rows.append([label, *("" if f is None else format(times * f, form) for f in figures)])

    add("goodput, requests/s", ".3g", "goodput")
    add("  with 99% in SLO", ".3g", "goodput_99")
    add("at requests/s", ".3g", "rate")
    add("turns/s", ".3g", "turns_per_s")
    add("  in both SLOs", ".3g", "turns_in_slo_per_s")
    add("requests", ".0f", "requests")
    add("in both SLOs", ".1%", "attainment")
    classes = sorted({name for r in results for name in r["attainment_by_class"]})
    for name in classes if len(classes) > 1 else ():
        add(f"  {printable(name)}", ".1%", "attainment_by_class", name)
    add("  longest tenth of prompts", ".1%", "attainment_longest_tenth")
    add("  weighted by tokens", ".1%", "attainment_by_tokens")
    add("  once warmed up", ".1%", "lasting", "attainment")
    if all("lasting" in r for r in results):
        rows.append(["the queue", *(_queue(r["lasting"]) for r in results)])
    add("cache hits", ".1%", "cache_hits")
    add("contexts / KV", ".1f", "contexts_over_kv")
    add("time lost, min/h", ".1f", "lost_minutes_per_hour")
    add("new session's median wait, s", ",.1f", "new_session_wait_s")
    add("still waiting at the end", ".0f", "still_waiting")
    add("longest wait, s", ",.1f", "ttft_s", "max")
    add("worst lateness, s", ",.1f", "worst_lateness_s")
    add("TTFT p99, in SLOs", ",.2f", "ttft_in_slos", "p99")
    add("worst TTFT, in SLOs", ",.2f", "ttft_in_slos", "max")
    for label, key in (("TTFT", "ttft_s"), ("TPOT", "tpot_s"), ("stall", "stall_s")):
        for rank in ("p50", "p90", "p99"):
            add(f"{label} {rank}, ms", ",.1f", key, rank, times=1000)
    for error in sorted({error for r in results for error in r["errors"]}):
        rows.append([f"failed: {error}", *(f"{r['errors'].get(error, 0):g}" for r in results)])
    notes = [f"{printable(r['name'])}: {note}" for r in results for note in r.get("warnings", ())]
    return "\n".join([table(rows), *notes])


def _queue(lasting: dict[str, Any]) -> str:
    if lasting["queue_grows"]:
        return "grows so far" if lasting["too_short"] else "grows"
    return "settled" if lasting["settled"] else "too soon to say"

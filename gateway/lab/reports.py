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
    """One column for each policy or URL."""
    results = [result for result in results if "requests" in result]
    rows = [["", *(printable(result["name"]) for result in results)]]

    def add(label: str, cells: Sequence[str]) -> None:
        if any(cells):
            rows.append([label, *cells])

    add("goodput, requests/s", [f"{r['goodput']:.3g}" if "goodput" in r else "" for r in results])
    add(
        "  with 99% in SLO",
        [f"{r['goodput_99']:.3g}" if r.get("goodput_99") else "" for r in results],
    )
    add("at requests/s", [f"{r['rate']:.3g}" for r in results])
    add("requests", [str(r["requests"]) for r in results])
    add("in both SLOs", [f"{r['attainment']:.1%}" for r in results])
    classes = sorted({name for r in results for name in r["attainment_by_class"]})
    for name in classes if len(classes) > 1 else ():
        shares = [r["attainment_by_class"].get(name) for r in results]
        add(f"  {printable(name)}", ["" if share is None else f"{share:.1%}" for share in shares])
    add("  longest tenth of prompts", [f"{r['attainment_longest_tenth']:.1%}" for r in results])
    add("  weighted by tokens", [f"{r['attainment_by_tokens']:.1%}" for r in results])
    add("  once warmed up", [f"{r['lasting']['attainment']:.1%}" for r in results])
    add("the queue", [_queue(r["lasting"]) for r in results])
    add("worst lateness, s", [f"{r['worst_lateness_s']:,.1f}" for r in results])
    for label, key in (("TTFT", "ttft_s"), ("TPOT", "tpot_s"), ("stall", "stall_s")):
        for rank in ("p50", "p90", "p99"):
            times = [r[key][rank] for r in results]
            add(f"{label} {rank}, ms", ["" if t is None else f"{t * 1000:,.1f}" for t in times])
    for error in sorted({error for r in results for error in r["errors"]}):
        add(f"failed: {error}", [str(r["errors"].get(error, 0)) for r in results])
    notes = [f"{printable(r['name'])}: {note}" for r in results for note in r.get("warnings", ())]
    return "\n".join([table(rows), *notes])


def session_comparison(results: Sequence[Result]) -> str:
    """One column for each policy or URL that served a closed loop."""
    results = [result for result in results if "turns" in result]
    rows = [["", *(printable(result["name"]) for result in results)]]

    def add(label: str, form: str, figures: Sequence[float | None]) -> None:
        if any(figure is not None for figure in figures):
            rows.append([label, *("" if f is None else format(f, form) for f in figures)])

    for label, form, key in _SESSION_ROWS:
        add(label, form, [r.get(key) for r in results])
    for label, rank in (("TTFT p50", "p50"), ("TTFT p99", "p99"), ("longest wait", "max")):
        add(f"{label}, s", ",.1f", [r["ttft_s"][rank] for r in results])
    add("new session's median wait, s", ",.1f", [r["new_session_wait_s"] for r in results])
    add("still waiting at the end", "d", [r["still_waiting"] for r in results])
    for rank in ("p50", "p99"):
        times = [r["tpot_s"][rank] for r in results]
        add(f"TPOT {rank}, ms", ",.1f", [t and 1000 * t for t in times])
    for error in sorted({error for r in results for error in r["errors"]}):
        add(f"failed: {error}", "d", [r["errors"].get(error, 0) for r in results])
    notes = [f"{printable(r['name'])}: {note}" for r in results for note in r.get("warnings", ())]
    return "\n".join([table(rows), *notes])


_SESSION_ROWS = (
    ("turns/s", ".3g", "turns_per_s"),
    ("turns in SLO", ".1%", "attainment"),
    ("  each second", ".3g", "turns_in_slo_per_s"),
    ("cache hits", ".1%", "cache_hits"),
    ("time lost, min/h", ".1f", "lost_minutes_per_hour"),
    ("turns", "d", "turns"),
    ("contexts / KV", ".1f", "contexts_over_kv"),
)


def _queue(lasting: dict[str, Any]) -> str:
    return (
        "grows"
        if lasting["queue_grows"]
        else "settled"
        if lasting["settled"]
        else "too soon to say"
    )

"""The suite's results as the tables of docs/goodput.md."""

from statistics import fmean, geometric_mean

BASELINES = {
    "stock": "Stock",
    "aggregated": "Aggregated",
    "disaggregated": "Disaggregated",
    "predicted-latency": "Predicted latency",
    "taichi-paper": "`taichi-paper`",
    "taichi-in-engine": "TaiChi in the engine",
}


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return (
        f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""
    )


def best(row):
    return max(row["baselines"].values())


def planned(row):
    if "planned" not in row:
        return ""
    rate, chunk = row["planned"]
    return f"{rate / best(row):.2f} (chunk {chunk})"


def twelve(rows):
    lines = [
        [
            row["name"],
            *(f"{row['baselines'][name]:.3g}" for name in BASELINES),
            f"**{row['taichi']:.3g}**",
            f"{row['taichi'] / best(row):.2f}",
            f"{row['bound']:.3g}",
        ]
        for row in rows
    ]
    header = ["Workload (TTFT s / TPOT ms)", *BASELINES.values(), "`taichi`", "÷ best", "Bound"]
    text = table("Goodput, requests/s", header, lines)
    if steady := [row for row in rows if row["group"] == "steady"]:
        over_stock = geometric_mean(row["taichi"] / row["baselines"]["stock"] for row in rows)
        text += (
            f"\nThe geometric mean is {over_stock:.2f} times stock. The first {len(steady)} rows "
            f"reach {fmean(row['taichi'] / row['bound'] for row in steady):.0%} of the bound on "
            f"average, and at 1.5 times their goodput `--shed` keeps "
            f"{fmean(row['shedding'] for row in steady):.0%} of all requests in SLO.\n"
        )
    return text


def fairness(rows):
    lines = [
        [
            row["name"],
            f"{found['stall_s']['p99']:.2f}",
            f"{min(found['attainment_by_class'].values()):.0%}",
            f"{found['attainment_longest_tenth']:.0%}",
            f"{found['ttft_s']['p99']:.1f}",
        ]
        for row in rows
        for found in [row["at_goodput"]]
    ]
    header = ["Workload", "p99 stall, s", "Worst class", "Longest tenth of prompts", "p99 TTFT, s"]
    return table("Fairness at goodput", header, lines)


def variants(rows):
    groups = ("slow link", "scarce KV", "unequal GPUs")
    cells = {}
    for row in rows:
        if row["group"] in groups:
            cell = f"{row['taichi'] / best(row):.2f}" + (
                f"; {planned(row)}" if "planned" in row else ""
            )
            cells.setdefault(row["name"].rpartition(",")[0], {})[row["group"]] = cell
    lines = [[name, *(found.get(group, "") for group in groups)] for name, found in cells.items()]
    return table("Other fleets: goodput over the best baseline's", ["Workload", *groups], lines)


def others(rows):
    lines = [
        [
            row["name"],
            f"{row['baselines']['stock']:.3g}",
            f"{best(row):.3g} ({max(row['baselines'], key=row['baselines'].get)})",
            f"**{row['taichi']:.3g}**",
            f"{row['taichi'] / best(row):.2f}",
            planned(row),
        ]
        for row in rows
        if row["group"] in ("prefix", "limits")
    ]
    header = ["Workload", "Stock", "Best baseline", "`taichi`", "÷ best", "With a smaller chunk"]
    return table("Prefixes and limits, requests/s", header, lines)


def ablations(rows):
    rows = [row for row in rows if "without" in row]
    rules = rows[0]["without"] if rows else ()
    lines = [[rule, *(f"{100 * row['without'][rule]:.0f}" for row in rows)] for rule in rules]
    header = ["Left out", *(row["name"] for row in rows)]
    return table("What each rule is worth: % in SLO at goodput", header, lines)


def tables(results):
    rows = [result for result in results if "group" in result]
    main = [row for row in rows if "at_goodput" in row]
    harm = [
        [r["harm"], str(r["refused"]), f"{r['throughput']:.2f}", f"{r['p99']:.2f}"]
        for r in results
        if "harm" in r
    ]
    sizes = [[str(r["backends"]), f"{r['each']:.3f}"] for r in results if "each" in r]
    harm_header = ["Chat with", "Refused", "Throughput ÷ stock", "p99 end to end ÷ stock"]
    parts = [twelve(main), fairness(main), variants(rows), others(rows), ablations(rows)]
    parts.append(table("SLOs that cannot be met", harm_header, harm))
    parts.append(
        table("Larger fleets, on `summaries`", ["Backends", "Goodput each, requests/s"], sizes)
    )
    return "\n".join(filter(None, parts))

"""The tables of docs/results.md. Each takes rows and seeds, and its cells are means over seeds."""

from statistics import fmean, geometric_mean

from loadtests.goodput import ablations, measures, overload

SHARED = ("Azure code 3/80", "mixed classes")
UNTOLD = ("Azure conv 1/100", "Azure conv 5/35", "mixed classes")
HARMS = {"TPOT 10 ms": (1, 0.01), "TPOT 25 ms": (1, 0.025), "TTFT 20 ms": (0.02, 0.1)}


def goodput(rows, seeds):
    rows = _twelve(rows)
    over_stock = [_goodput(row, seeds) / _goodput(row, seeds, "stock") for row in rows]
    lines = [
        [
            row.name,
            f"{_goodput(row, seeds, 'stock'):.3g}",
            *_against_best(row, seeds),
            f"{fmean(row.trial(seed).bound for seed in seeds):.3g}",
        ]
        for row in rows
    ]
    header = ["Workload", "Stock", "Best baseline", "`taichi`", "÷ best", "Bound"]
    return _table(header, lines) + _times_stock(over_stock)


def past_goodput(rows, seeds):
    def line(row):
        shares = [_at_load(row, seeds, load, "attainment") for load in overload.LOADS]
        keys = "attainment_by_tokens", "attainment_longest_tenth", "unserved"
        last = [shares[-1], *(_at_load(row, seeds, 2, key) for key in keys)]
        return [row.name, *_in_slo_each_second(shares), *(f"{share:.0%}" for share in last)]

    header = ["Workload", *_LOADS, "In SLO", "By tokens", "Longest tenth", "Unserved"]
    return _table(header, [line(row) for row in _twelve(rows) if row.name != "shifting"])


def price(rows, seeds):
    def strict(row, policy):
        return _mean(measures.strict_goodput, row, seeds, policy)

    rows = _twelve(rows)
    over_stock = [strict(row, "taichi") / strict(row, "stock") for row in rows]
    lines = [
        [
            row.name,
            f"{strict(row, 'taichi'):.3g}",
            f"{ratio:.1f}",
            f"{_at_load(row, seeds, 1, 'attainment_by_tokens'):.0%}",
            f"{_at_load(row, seeds, 1, 'attainment_longest_tenth'):.0%}",
            f"{_at_load(row, seeds, 1, 'worst_lateness_s'):.0f}",
            f"{_at_load(row, seeds, 0.85, 'p99_ttft_in_slos'):.1f}",
        ]
        for row, ratio in zip(rows, over_stock, strict=True)
    ]
    header = ["Workload", "Goodput at 99%", "÷ stock's", "By tokens", "Longest tenth"]
    header += ["Worst lateness, s", "p99 TTFT ÷ SLO at 0.85x"]
    return _table(header, lines) + _times_stock(over_stock)


def sharing(rows, seeds):
    cases = {
        "eight replicas": overload.with_replicas,
        "one of four tenants floods": overload.with_a_flood,
    }
    lines, notes = [], []
    for row in (row for row in rows if row.name in SHARED):
        for case, measure in cases.items():
            shares = [_mean(measure, row, seeds, x, key="attainment") for x in overload.LOADS]
            lines.append([row.name, case, f"{shares[0]:.0%}", *_in_slo_each_second(shares)])
        floods = (overload.with_a_flood(row, seed, x) for seed in seeds for x in overload.LOADS)
        after = (_mean(overload.recovery, row, seeds, key=half_minute) for half_minute in range(4))
        notes.append(
            f"\n{row.name}: the other tenants keep at least {min(f['others'] for f in floods):.0%}."
            f" The half minutes after a surge keep {', '.join(f'{a:.0%}' for a in after)}.\n"
        )
    return _table(["Workload", "With", "In SLO at goodput", *_LOADS], lines) + "".join(notes)


def limits(rows, seeds):
    lines = [[row.name, *_against_best(row, seeds)] for row in rows if not row.connector]
    return _table(["Workload", "Best baseline", "`taichi`", "÷ best"], lines)


def untold(rows, seeds):
    def share(row):
        return _mean(measures.goodput_on_h100_defaults, row, seeds) / _goodput(row, seeds)

    lines = [[row.name, f"{share(row):.2f}"] for row in rows if row.name in UNTOLD]
    return _table(["Workload", "Goodput on H100 defaults ÷ the usual"], lines)


def harm(_, seeds):
    def line(label, load):
        found = [measures.harm(*HARMS[label], load, seed) for seed in seeds]
        ratios = (f"{fmean(each[key] for each in found):.2f}" for key in ("throughput", "p99"))
        return [f"{label}, {load:.0%} load", str(sum(each["refused"] for each in found)), *ratios]

    header = ["Chat with", "Refused", "Throughput ÷ stock", "p99 end to end ÷ stock"]
    return _table(header, [line(label, load) for label in HARMS for load in (0.5, 1)])


def rules(rows, seeds):
    """A cell has the mean change, and its range over the seeds."""

    def share(row, seed, rule):
        return 100 * ablations.without(row, seed, rule)["attainment"]

    def cell(row, rule):
        if row.name not in ablations.ROWS[rule]:
            return ""
        changes = [share(row, seed, rule) - share(row, seed, "nothing") for seed in seeds]
        return f"{fmean(changes):+.1f} ({min(changes):+.1f} to {max(changes):+.1f})"

    rows = [row for row in rows if row.name in ablations.LOADS]
    lines = [["% in SLO", *(f"{fmean(share(r, s, 'nothing') for s in seeds):.0f}" for r in rows)]]
    lines += [[f"without {rule}", *(cell(row, rule) for row in rows)] for rule in ablations.ROWS]
    return _table(["Policy", *(row.name for row in rows)], lines)


_LOADS = [f"{load}x" for load in overload.LOADS[1:]]


def _twelve(rows):
    return [row for row in rows if row.connector]


def _mean(measure, row, seeds, *arguments, key=None):
    found = [measure(row, seed, *arguments) for seed in seeds]
    return fmean(found if key is None else [each[key] for each in found])


def _goodput(row, seeds, policy="taichi"):
    return _mean(measures.goodput, row, seeds, policy)


def _at_load(row, seeds, load, key):
    return _mean(overload.at_load, row, seeds, load, "taichi", key=key)


def _in_slo_each_second(shares):
    """As a multiple of those at goodput."""
    pairs = zip(overload.LOADS[1:], shares[1:], strict=True)
    return [f"{load * share / shares[0]:.2f}" for load, share in pairs]


def _against_best(row, seeds):
    rates, names = zip(*(measures.best_baseline(row, seed) for seed in seeds), strict=True)
    best, ours = fmean(rates), _goodput(row, seeds)
    return [f"{best:.3g} ({', '.join(sorted({*names}))})", f"**{ours:.3g}**", f"{ours / best:.2f}"]


def _times_stock(ratios):
    return (
        f"\nThe geometric mean is {geometric_mean(ratios):.2f} times stock's.\n" if ratios else ""
    )


def _table(header, lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])

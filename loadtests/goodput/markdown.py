"""The tables of docs/results.md. Each takes rows and seeds, and its cells are means over seeds."""

from statistics import fmean, geometric_mean

from loadtests.goodput import ablations, hard, kinds, measures, overload

SHARED = ("Azure code 3/80", "mixed classes")
UNTOLD = ("Azure conv 1/100", "Azure conv 5/35", "mixed classes")
NO_SLO_LOADS = (0.5, 0.85, 1, 2)
_AGAINST_STOCK = "attainment", "p99_end_to_end_s", "worst_ttft_s"
_OF_A_FLOOD = "batch_alone", "batch", "others", "attainment_before", "attainment"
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
        ]
        for row, ratio in zip(rows, over_stock, strict=True)
    ]
    header = ["Workload", "Goodput at 99%", "÷ stock's", "By tokens", "Longest tenth"]
    header += ["Worst lateness, s"]
    return _table(header, lines) + _times_stock(over_stock)


def tails(rows, seeds):
    """At 0.85 times goodput. A cell has the share in SLO, and the p99 and worst TTFT in SLOs."""

    def cell(row, policy):
        found = [overload.at_load(row, seed, 0.85, policy) for seed in seeds]
        share, p99 = (fmean(f[key] for f in found) for key in ("attainment", "p99_ttft_in_slos"))
        return f"{share:.1%}; {p99:.2f}; {max(f['worst_ttft_in_slos'] for f in found):.1f}"

    def line(row):
        bounded = cell(row, "longest-wait") if row.name.endswith("real times") else ""
        return [row.name, cell(row, "stock"), cell(row, "taichi"), bounded]

    return _table(["Workload", "Stock", "`taichi`", "With `longest_wait: 3x`"], map(line, rows))


def no_slos(rows, seeds):
    """A cell has our share in SLO and stock's; and our p99 time and worst TTFT over stock's."""

    def cell(row, load):
        ours, stock = (
            [_mean(overload.at_load, row, seeds, load, policy, key=key) for key in _AGAINST_STOCK]
            for policy in ("no-slos", "stock")
        )
        ratios = "; ".join(f"{a / b:.2f}" for a, b in zip(ours[1:], stock[1:], strict=True))
        return f"{ours[0]:.1%} / {stock[0]:.1%}; {ratios}"

    lines = [[row.name, *(cell(row, load) for load in NO_SLO_LOADS)] for row in _twelve(rows)]
    return _table(["Workload", *(f"{load}x" for load in NO_SLO_LOADS)], lines)


def other_kinds(rows, seeds):
    lines = []
    for row in (row for row in rows if row.name == "mixed classes"):
        ratio = _mean(kinds.unstreamed_goodput, row, seeds) / _goodput(row, seeds)
        lines.append([f"{row.name}, unstreamed and with tools", f"{ratio:.2f} of its goodput"])
        found = {key: _mean(kinds.beside_batch_work, row, seeds, key=key) for key in _OF_A_FLOOD}
        lines.append(["batch work beside it", ", ".join(f"{k} {v:.1%}" for k, v in found.items())])
    rates = (fmean(kinds.small_sessions_goodput(s, on) for s in seeds) for on in (True, False))
    said = "{:.3g} a second, and {:.3g} without the rules for sessions".format(*rates)
    return _table(["Traffic", "Result"], [*lines, [kinds.TOOL_AGENTS.name, said]])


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


def hard_cases(rows, seeds):
    def line(row):
        ours = _mean(hard.against_its_rival, row, seeds, key="ours")
        theirs = _mean(hard.against_its_rival, row, seeds, key="theirs")
        rival = f"{theirs:.3g} ({hard.RIVALS[row.name].policy})"
        return [row.name, rival, f"{ours:.3g}", f"{ours / theirs:.2f}"]

    return _table(["Case", "Baseline", "`taichi`", "÷ baseline"], map(line, rows))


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
    """A cell has the change in the share in SLO, in points, and in the worst TTFT, in SLOs."""

    def cell(row, rule):
        if row.name not in ablations.ROWS[rule]:
            return ""
        load = ablations.BELOW_GOODPUT if rule in ablations.FOR_THE_TAIL else 1
        share, worst = (
            _mean(ablations.without, row, seeds, rule, load, key=key)
            - _mean(ablations.without, row, seeds, "nothing", load, key=key)
            for key in ("attainment", "worst_ttft_in_slos")
        )
        return f"{100 * share:+.1f}; {worst:+.1f}"

    rows = [row for row in rows if row.name in ablations.LOADS]
    lines = [[f"without {rule}", *(cell(row, rule) for row in rows)] for rule in ablations.ROWS]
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

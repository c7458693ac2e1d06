"""The manual's plot: what stays in SLO out to twice goodput."""

from matplotlib.figure import Figure

from loadtests.goodput import measures, overload

ROW = "mixed classes"
LOADS = (0.5, 0.85, *overload.LOADS)


def draw(rows, seed, path):
    for row in (row for row in rows if row.name == ROW):
        figure = Figure(figsize=(11, 4.2), layout="constrained")
        figure.suptitle(f"{ROW} on four backends, with clients that leave after 45 s (simulated)")
        left, right = figure.subplots(1, 2, sharex=True)
        rates = [load * measures.goodput(row, seed, "taichi") for load in LOADS]
        best = measures.best_baseline(row, seed)[1]
        for policy in ("taichi", best, "stock"):
            found = [overload.at_load(row, seed, load, policy) for load in LOADS]
            label = f"{policy}, tuned" if policy == best else policy
            left.plot(rates, [100 * each["attainment"] for each in found], "o-", ms=3, label=label)
            in_slo = [rate * each["attainment"] for rate, each in zip(rates, found, strict=True)]
            right.plot(rates, in_slo, "o-", ms=3)
        ours = [overload.at_load(row, seed, load, "taichi") for load in LOADS]
        for key, label, style in (
            ("attainment_by_tokens", "taichi, by tokens", "--"),
            ("attainment_longest_tenth", "taichi, longest tenth", ":"),
        ):
            left.plot(rates, [100 * each[key] for each in ours], style, c="C0", label=label)
        left.set(xlabel="requests/s", ylabel="% in both SLOs", ylim=(-2, 102))
        right.set(xlabel="requests/s", ylabel="requests/s in both SLOs")
        figure.legend(loc="outside lower center", ncols=5)
        for axes in (left, right):
            axes.grid(alpha=0.25)
        figure.savefig(path, dpi=100)

"""Attainment against rate, and each request against its SLO box."""

from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path

from gateway.errors import UsageError
from gateway.lab.goodput import GOODPUT_SHARE
from gateway.lab.outcomes import Outcome

try:
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError:
    raise UsageError("--plot needs matplotlib, which the Docker image leaves out") from None

Curve = Sequence[tuple[float, float]]
_MOST_POINTS = 1500


def plot(
    path: Path,
    title: str,
    curves: Mapping[str, Curve],
    scatters: Mapping[str, Sequence[Outcome]],
    rate: float,
) -> None:
    """The scatters are all at `rate`, in multiples of each request's own SLOs."""
    figure = new_figure(12, 4.8)
    figure.suptitle(title, parse_math=False)
    left, right = figure.subplots(1, 2)
    colours = {name: f"C{index}" for index, name in enumerate(curves)}
    for name, curve in curves.items():
        rates, shares = zip(*sorted(curve), strict=True)
        width = 2.6 if name == "taichi" else 1.3
        left.plot(
            rates, [100 * s for s in shares], "o-", label=name, lw=width, ms=3, c=colours[name]
        )
    left.axhline(100 * GOODPUT_SHARE, color="black", linestyle=":", linewidth=1)
    left.set(xlabel="requests/s", ylabel="% of requests in both SLOs", ylim=(0, 102))
    left.legend(loc="lower left")
    left.grid(alpha=0.25)

    for name, outcomes in reversed(list(scatters.items())):
        timed = [o for o in outcomes if not o.error and o.tpot]
        timed = [o for o in timed if max(o.request.slo.ttft, o.request.slo.tpot) < inf]
        timed = timed[:: len(timed) // _MOST_POINTS + 1]
        ttft = [o.ttft / o.ttft_slo for o in timed]
        tpot = [o.tpot / o.request.slo.tpot for o in timed]
        right.scatter(ttft, tpot, s=7, alpha=0.45, label=name, linewidths=0, c=colours[name])
    right.set(xscale="log", yscale="log", title=f"at {rate:.3g} requests/s")
    right.set(xlabel="TTFT / its SLO", ylabel="TPOT / its SLO")
    (x, right_end), (y, top) = right.get_xlim(), right.get_ylim()
    x, y = min(x, 0.5), min(y, 0.5)
    right.add_patch(Rectangle((x, y), 1 - x, 1 - y, fill=False, lw=1.5, label="both SLOs"))
    right.set(xlim=(x, max(right_end, 2)), ylim=(y, max(top, 2)))
    right.legend(loc="upper left", markerscale=2.5)
    save(figure, path)


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {error}") from None

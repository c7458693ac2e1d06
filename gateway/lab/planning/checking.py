"""Long runs at the very load: the fewest backends that hold, and how much more they would take."""

from dataclasses import dataclass, replace
from math import ceil, inf, sqrt

from gateway.lab.planning.demand import Check, Demand
from gateway.lab.planning.sizing import Option

# The search ends at about this many times what the short runs gave.
_MOST_OVER = 4
# With runs of more requests than this, the first margin that holds is taken.
_CHEAP = 3000
_MARGIN_PRECISION = 1.04


@dataclass(frozen=True)
class Checked:
    held: Check
    # With a backend fewer, unless that leaves none.
    failed: Check | None
    # The whole fleet is this many times the one that was simulated.
    scale: float
    # The share by which the load rose in a run that still held.
    headroom: float = 0.0

    @property
    def backends(self) -> int:
        return ceil(round(self.held.backends * self.scale, 6))

    @property
    def each(self) -> float:
        return self.held.load * (1 + self.headroom) / self.held.backends

    def nearest(self, each: float) -> float:
        """An estimate of a backend's goodput, brought within what the checks have shown."""
        fails = self.failed.load / self.failed.backends if self.failed else inf
        return max(min(each, 0.99 * fails), self.each)


def check_fleet(demand: Demand, option: Option) -> Checked | None:
    needed, most = demand.load / option.each, demand.most_backends(option.each)
    scale = max(needed / most, 1.0)
    backends = first = min(ceil(needed), most)
    held: Check | None = None
    failed: Check | None = None
    step = 1
    while not held or held.backends > (failed.backends if failed else 0) + 1:
        if backends > _MOST_OVER * (first + 1):
            return None
        check = demand.check(option.deployment, backends, demand.load / scale)
        held, failed = (held, check) if check.fault else (check, failed)
        if held and failed:
            backends = (held.backends + failed.backends) // 2
        else:
            backends = max(backends - step, 1) if held else backends + step
            step *= 2
    return Checked(held, failed, scale)


def with_margin(demand: Demand, option: Option, checked: Checked) -> Checked:
    """More load than would fill another backend is known to fail, as one fewer has."""
    held = checked.held
    backends, low = held.backends, held.load
    expected = 0.95 * option.each * backends
    high = low * backends / (backends - 1) if backends > 1 else max(1.2 * expected, 1.5 * low)
    for _ in range(2):
        if high < _MARGIN_PRECISION * low or (low > held.load and held.requests > _CHEAP):
            break
        load = expected if _MARGIN_PRECISION * low < expected < high else sqrt(low * high)
        check = demand.check(option.deployment, backends, load)
        low, high = (low, load) if check.fault else (check.load, high)
        expected *= 0.8
    return replace(checked, headroom=low / held.load - 1)

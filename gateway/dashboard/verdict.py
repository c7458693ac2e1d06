"""Says in plain words what limited each model's goodput in the last minute."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import ceil
from typing import Any, TypeVar

from gateway.dashboard.entries import Result
from gateway.dashboard.minute import Ending
from gateway.scheduling.snapshot import Unmeetable

MOST_LINES = 6
# Fair shares explain a tenant's misses only if the others took this much of what was served.
_CONTESTED = 0.2
# By the log's `cause`. More backends do not mend these.
_NOT_THE_LOAD = {
    "no_backend": "Outage: most misses came while no backend could serve. One can now.",
    "backend_fault": "Failures: most misses are due to a backend that failed.",
    "gateway": "The gateway itself: it was out of open files, was stopping, or failed.",
    "intake": "Intake: uploading prompts, or counting their tokens, takes the time.",
    "slow_reader": "Slow clients: they do not read their answers as fast as they come.",
    "long_prompt": "Long prompts: even an idle backend would be late with them. Set ttft_per_1k.",
}
_THE_LOAD = {
    "cold_cache": "Cold caches: sessions come back to find that their context is not cached.",
    "warm_contexts": "KV memory: requests wait so as not to evict sessions about to return.",
    "move": "Moves: most misses lost their time in going from one backend to another.",
    "gate": "Prefill: prompts wait, because more of them would make running streams too slow.",
}
_REFUSED = "Capacity: requests are refused, because no backend could take them in time."

_Value = TypeVar("_Value", bound=Hashable)


@dataclass
class Model:
    """One model's last minute. Its backends and fleets are as /admin/status shows them."""

    backends: list[dict[str, Any]] = field(default_factory=list)
    fleets: list[dict[str, Any]] = field(default_factory=list)
    endings: Counter[Ending] = field(default_factory=Counter)
    # The tokens that were served, by tenant.
    served: Counter[str] = field(default_factory=Counter)
    # By class, an example of an SLO that an idle backend would miss.
    unmeetable: dict[str, Unmeetable] = field(default_factory=dict)
    # Its requests that wait or run now, and those that wait past their TTFT SLO.
    live: int = 0
    late: int = 0

    @property
    def usable(self) -> list[dict[str, Any]]:
        return [b for b in self.backends if b["up"] and not b["draining"]]

    def attainment(self) -> dict[str, dict[str, int]]:
        by_class = defaultdict[str, dict[str, int]](lambda: {"met": 0, "requests": 0})
        for ending, count in self.endings.items():
            by_class[ending.slo_class]["requests"] += count
            by_class[ending.slo_class]["met"] += count * (ending.result is Result.MET)
        return by_class

    def poor_classes(self) -> list[str]:
        return sorted(c for c, n in self.attainment().items() if 10 * n["met"] < 9 * n["requests"])

    @property
    def is_backed_up(self) -> bool:
        """These will miss, but may wait for minutes before they count."""
        needed, has = self.size()
        return 9 * self.late > self.endings.total() or bool(self.late and needed > has)

    def size(self) -> tuple[float, int]:
        """The backends that its load needs, and those that it has."""
        needed = sum(fleet["backends_needed"] for fleet in self.fleets)
        # The scheduler's figure knows nothing of those that a full queue turned away.
        endings = self.endings.items()
        unseen = sum(n for e, n in endings if e.cause == "capacity" and not e.was_queued)
        needed *= 1 + unseen / max(self.endings.total() - unseen + self.live, 1)
        return needed, sum(fleet["backends_usable"] for fleet in self.fleets)


def verdict(models: dict[str, Model], policy: str) -> str:
    """A line for each model, the worst first. The one with no name has what is no model's."""
    if len(models) == 1:
        return _judge(next(iter(models.values())), policy)

    def place(name: str) -> tuple[bool, int, int, str]:
        model = models[name]
        is_well = bool(model.usable) and not (model.poor_classes() or model.is_backed_up)
        misses = sum(n for ending, n in model.endings.items() if ending.result is not Result.MET)
        return is_well, -misses - model.late, -model.endings.total(), name

    order = sorted(filter(None, models), key=place)
    lines = [f"{name} — {_judge(models[name], policy)}" for name in order[:MOST_LINES]]
    if rest := order[MOST_LINES:]:
        unwell = sum(not place(name)[0] for name in rest)
        lines.append(f"Other models: {len(rest)}, of which {unwell or 'none'} in trouble.")
    return "\n".join(lines + _of_no_model(models.get("", Model())))


def _of_no_model(rest: Model) -> list[str]:
    reasons = {
        "capacity": "because the queue was full at limits.queue_bytes",
        "no_backend": "because no backend had answered",
    }
    lines = []
    if rest.endings:
        why = reasons.get(_main_cause(rest.endings), "by the gateway itself")
        lines.append(f"Refused before their model was known, {why}: {rest.endings.total()}.")
    if rest.backends:
        lines.append(f"Backends that have not yet said what they serve: {len(rest.backends)}.")
    return lines


def _judge(model: Model, policy: str) -> str:
    """The first cause that applies is given."""
    if not model.usable:
        return "No backend can serve: all are down or drained."
    out = len(model.backends) - len(model.usable)
    absent = f" Backends down or drained: {out} of {len(model.backends)}." if out else ""
    if poor := model.poor_classes():
        endings = model.endings.items()
        missed = Counter(
            {e: n for e, n in endings if e.slo_class in poor and e.result is not Result.MET}
        )
        cause = _other_than_load(model, missed) or _load(model, missed, policy)
        backend = _of_most(missed, lambda miss: miss.backend) if len(model.backends) > 1 else None
        where = f" Most were slow or failed on {backend}." if backend else ""
        return f"{cause}{where} Under 90% in SLO: {', '.join(poor)}.{absent}"
    if model.is_backed_up:
        return f"Overload: requests wait in the queue past their TTFT SLO.{_need(model)}{absent}"
    if not model.endings:
        waiting = "Requests are running, and none has ended in the last minute."
        return (waiting if model.live else "Nothing: no request has counted for a minute.") + absent
    needed, has = model.size()
    nothing = "Nothing yet" if needed > has else "Nothing"
    well = f"{nothing}: in each class, nine requests in ten or more are in SLO."
    return f"{well}{_need(model, even_if_met=True)}{absent}"


def _need(model: Model, even_if_met: bool = False) -> str:
    needed, has = model.size()
    if needed > has:
        return f" The load needs about {ceil(needed)} backends, and has {has}."
    on_average = f" On average the load needs {needed:.1f} backends, and has {has}."
    return on_average if even_if_met else ""


def _of_most(missed: Counter[Ending], value: Callable[[Ending], _Value]) -> _Value | None:
    """The value that over half of them have, if there is one."""
    counts = Counter[_Value]()
    for miss, count in missed.items():
        counts[value(miss)] += count
    return next((each for each, count in counts.items() if 2 * count > missed.total()), None)


def _main_cause(missed: Counter[Ending]) -> str:
    return _of_most(missed, lambda miss: miss.cause or "") or ""


def _other_than_load(model: Model, missed: Counter[Ending]) -> str | None:
    cause = _main_cause(missed)
    if cause == "tight_slo":
        name = next(miss.slo_class for miss, _ in missed.most_common() if miss.cause == cause)
        found = model.unmeetable[name]
        return (
            f"The SLO itself: requests of class {name} ask for a {found.slo.upper()} of "
            f"{found.wanted * 1e3:g} ms, and an idle backend takes {found.possible * 1e3:.0f} ms."
        )
    return _NOT_THE_LOAD.get(cause)


def _load(model: Model, missed: Counter[Ending], policy: str) -> str:
    are_refused = bool(_of_most(missed, lambda miss: miss.result is Result.REFUSED))
    cause = _fair_shares(model, missed) or (
        _REFUSED if are_refused else _what_is_short(model.usable, missed, policy)
    )
    return cause + _need(model, even_if_met=are_refused)


def _fair_shares(model: Model, missed: Counter[Ending]) -> str | None:
    hogs = sorted({tenant for fleet in model.fleets for tenant in fleet["tenants_over_share"]})
    to_others = sum(tokens for tenant, tokens in model.served.items() if tenant not in hogs)
    is_contested = to_others > _CONTESTED * model.served.total()
    if is_contested and _of_most(missed, lambda miss: miss.tenant in hogs):
        return f"Fair shares: most misses are of tenants over their share ({', '.join(hogs)})."
    return None


def _what_is_short(usable: list[dict[str, Any]], missed: Counter[Ending], policy: str) -> str:
    if sum(b["foreign_requests"] - b["prefills"] - b["decodes"] for b in usable) > 0:
        return "Other traffic: most of the backends' load does not come through this gateway."
    if cause := _THE_LOAD.get(_main_cause(missed)):
        return cause
    if all((backend["kv_usage"] or 0) > 0.85 for backend in usable):
        return "KV memory: every backend's cache is nearly full, so new requests wait."
    if all(b["sequences"] >= b["max_sequences"] for b in usable):
        return "Slots: every backend runs as many requests as it can, so new ones wait."
    if _main_cause(missed) == "room":
        return "Room: requests waited because no backend had the KV or a sequence free."
    if _of_most(missed, lambda miss: miss.result is not Result.MISSED or miss.began_late):
        return "Prefill: prompts come faster than they can be computed within their TTFT."
    if policy != "taichi":
        return "Decode: streams fall behind their TPOT. Prefills run beside them and stall them."
    return "Decode: streams fall behind their TPOT. Steps are too slow with this many streams."

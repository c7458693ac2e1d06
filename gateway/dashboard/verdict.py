"""Says in plain words what limited goodput in the last minute."""

from collections import Counter
from collections.abc import Callable
from math import ceil
from typing import Any

from gateway.dashboard.entries import Result
from gateway.dashboard.minute import Miss

# By the log's `cause`. More backends do not mend these.
_NOT_THE_LOAD = {
    "backend_fault": "Failures: most misses lost their time on a backend that failed.",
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


def verdict(state: dict[str, Any], ended: Counter[str], misses: Counter[Miss]) -> str:
    """`ended` is by class. The first cause that applies is given."""
    usable = [b for b in state["backends"] if b["up"] and not b["draining"]]
    if not usable:
        return "No backend can serve: all are down or drained."
    out = len(state["backends"]) - len(usable)
    absent = f" Backends down or drained: {out} of {len(state['backends'])}." if out else ""
    needed = sum(fleet["backends_needed"] for fleet in state["fleets"])
    more = f" The load needs about {ceil(needed)} backends." if needed > len(usable) else ""
    poor = {name for name, n in state["attainment"].items() if 10 * n["met"] < 9 * n["requests"]}
    if missed := Counter({miss: n for miss, n in misses.items() if miss.slo_class in poor}):
        cause = _other_than_load(state, missed) or _load(state, usable, missed) + more
        return f"{cause} Under 90% in SLO: {', '.join(sorted(poor))}.{absent}"
    # These will miss, but may wait for minutes before they count.
    if 9 * state["late"] > ended.total():
        return f"Overload: requests wait in the queue past their TTFT SLO.{more}{absent}"
    if not ended:
        waiting = "Requests are running, and none has ended in the last minute."
        busy = state["queue"] or any(b["prefills"] or b["decodes"] for b in usable)
        return (waiting if busy else "Nothing: no request has counted for a minute.") + absent
    room = f"The load needs about {needed:.1f} backends, and has {len(usable)}."
    return f"Nothing: in each class, nine requests in ten or more are in SLO. {room}{absent}"


def _most(missed: Counter[Miss], test: Callable[[Miss], object]) -> bool:
    return 2 * sum(count for miss, count in missed.items() if test(miss)) > missed.total()


def _by_cause(missed: Counter[Miss], words: dict[str, str]) -> str | None:
    causes = Counter[str | None]()
    for miss, count in missed.items():
        causes[miss.cause] += count
    return next((words[cause] for cause in words if 2 * causes[cause] > missed.total()), None)


def _other_than_load(state: dict[str, Any], missed: Counter[Miss]) -> str | None:
    if _most(missed, lambda miss: miss.result is Result.FAILED):
        return "Failures: most misses are errors from backends, not slow answers."
    if _most(missed, lambda miss: miss.unmeetable):
        found = next(miss.unmeetable for miss, _ in missed.most_common() if miss.unmeetable)
        return (
            f"The SLO itself: class {found.slo_class} asks for a {found.slo.upper()} of "
            f"{found.wanted * 1e3:g} ms, and an idle backend takes {found.possible * 1e3:.0f} ms."
        )
    hogs = [tenant for fleet in state["fleets"] for tenant in fleet["tenants_over_share"]]
    if _most(missed, lambda miss: miss.tenant in hogs):
        return f"Fair shares: {', '.join(hogs)} asks for more than its share, and has to wait."
    return _by_cause(missed, _NOT_THE_LOAD)


def _load(state: dict[str, Any], usable: list[dict[str, Any]], missed: Counter[Miss]) -> str:
    if _most(missed, lambda miss: miss.result is Result.REFUSED):
        return "Capacity: requests are refused, because no backend could take them in time."
    if sum(b["foreign_requests"] - b["prefills"] - b["decodes"] for b in usable) > 0:
        return "Other traffic: most of the backends' load does not come through this gateway."
    if cause := _by_cause(missed, _THE_LOAD):
        return cause
    if all((backend["kv_usage"] or 0) > 0.85 for backend in usable):
        return "KV memory: every backend's cache is nearly full, so new requests wait."
    if all(b["sequences"] >= b["max_sequences"] for b in usable):
        return "Slots: every backend runs as many requests as it can, so new ones wait."
    if _most(missed, lambda miss: miss.began_late):
        return "Prefill: prompts come faster than they can be computed within their TTFT."
    if state["policy"] != "taichi":
        return "Decode: streams fall behind their TPOT. Prefills run beside them and stall them."
    return "Decode: streams fall behind their TPOT. Steps are too slow with this many streams."

"""The gateway's state as Prometheus gauges, read at each scrape."""

from collections.abc import Iterator
from math import inf
from time import monotonic

from gateway.live.status import Status
from gateway.scheduling.types import Role
from gateway.telemetry.metrics import Metrics, Reading


def note_own_load(status: Status, metrics: Metrics) -> None:
    """What only this worker knows, for a scrape that may come to another."""
    states = [fleet.scheduler.snapshot(monotonic()) for fleet in status.fleets]
    queued, live = status.load()
    metrics.queued.set(queued)
    metrics.live.set(live)
    metrics.late.set(sum(state.late for state in states))
    metrics.oldest_wait.set(max((state.oldest_wait for state in states), default=0))
    metrics.flush()


def read_gauges(status: Status) -> Iterator[Reading]:
    state = status.describe()
    yield "state_degraded", (), state["state_degraded"]
    yield "replicas", (), len(state["other_replicas"]) + 1
    yield "kv_in_transfer_tokens", (), state["kv_in_transfer_tokens"]
    for fleet in state["fleets"]:
        for name in ("backends_needed", "backends_usable", "idle_backends", "sessions"):
            yield name, (fleet["name"],), fleet[name]
        yield "fleet_queued_requests", (fleet["name"],), fleet["queued_requests"]
        for slider, value in fleet["sliders"].items():
            yield "slider", (fleet["name"], slider), inf if value is None else value
        for tenant in fleet["tenants_over_share"]:
            yield "tenant_over_share", (fleet["name"], tenant), 1
    for backend in state["backends"]:
        name = backend["name"]
        yield "backend_up", (name,), backend["up"]
        yield "backend_draining", (name,), backend["draining"]
        yield "backend_requests", (name, "prefill"), backend["prefills"]
        yield "backend_requests", (name, "decode"), backend["decodes"]
        yield "backend_foreign_requests", (name,), backend["foreign_requests"]
        for role in Role:
            yield "backend_role", (name, role), backend["role"] is role
        if backend["kv_usage"] is not None:
            yield "backend_kv_usage", (name,), backend["kv_usage"]
    for link in state["broken_links"]:
        yield "link_broken", (link["source"], link["target"]), 1
    for each in status.fleets:
        for found in each.unmeetable():
            yield "slo_unmeetable", (each.name, found.slo_class, found.slo), found.possible

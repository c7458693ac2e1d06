"""Every Prometheus metric, by name."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric, Sample
from prometheus_client.multiprocess import MultiProcessCollector

from gateway.telemetry.record import RequestRecord

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 30, 60)
_STEPS = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1)
_RATIOS = (0.25, 0.5, 0.7, 0.85, 0.9, 1, 1.1, 1.15, 1.3, 2, 4)
# A backend's own error codes are not ours to bound, so only these become labels.
_REFUSALS = frozenset(
    ("overloaded", "queue_timeout", "rate_limit_exceeded", "no_backend", "shutting_down")
)

# The labels that hold a team's or a person's name.
_NAMES = frozenset(("tenant", "key"))

# Workers count in files, which any of them can add up.
_IN_A_WORKER = "PROMETHEUS_MULTIPROC_DIR" in os.environ

# What is read at each scrape: its help, then its labels. Every replica sees the same fleet.
GAUGES = {
    "slider": ("The three sliders.", "fleet", "slider"),
    "backends_needed": ("The backends that the present load needs.", "fleet"),
    "backends_usable": ("Its backends that are up and not drained.", "fleet"),
    "idle_backends": ("Usable backends with no request from anywhere.", "fleet"),
    "fleet_queued_requests": ("Requests waiting, on any replica.", "fleet"),
    "sessions": ("Sessions that have lately had a turn.", "fleet"),
    "tenant_over_share": ("1 while it is held to its share.", "fleet", "tenant"),
    "slo_unmeetable": ("The best seconds possible, if over the SLO.", "fleet", "slo_class", "slo"),
    "kv_in_transfer_tokens": ("KV on its way between backends.",),
    "backend_up": ("1 if it passes its probes.", "backend"),
    "backend_draining": ("1 while it is drained.", "backend"),
    "backend_role": ("1 for its current role.", "backend", "role"),
    "backend_requests": ("Booked requests, of all replicas.", "backend", "stage"),
    "backend_foreign_requests": ("Requests that came through no gateway.", "backend"),
    "backend_kv_usage": ("Share of its KV in use.", "backend"),
    "link_broken": ("1 while a pair is pinning.", "source", "target"),
    "batches": ("Batches that have not ended.", "tenant", "status"),
    "batch_requests": ("Their requests: completed, failed or left.", "tenant", "state"),
    "batch_store_failing": ("1 if the batch store has just failed, or is full.",),
    "replicas": ("The replicas that this one hears, and itself.",),
    "state_degraded": ("1 while Redis cannot be used.",),
}
# A gauge's name, its labels' values, and its value.
Reading = tuple[str, tuple[str, ...], float]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        # Finding a series by its labels costs more than counting in it.
        self._series = lru_cache(maxsize=8192)(_series)
        # Counts that wait for `flush`, by their counter and labels. This is ten times as cheap.
        self.tally: defaultdict[tuple[Any, ...], int] = defaultdict(int)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"taichi_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"taichi_{name}", about, labels, buckets=buckets, registry=registry)

        def gauge(name: str, about: str, of: Literal["livesum", "livemax"] = "livesum") -> Gauge:
            return Gauge(f"taichi_{name}", about, registry=registry, multiprocess_mode=of)

        by = "slo_class", "model"
        self.requests = counter(
            "requests", "Requests, by how they ended.", "route", "code", "model"
        )
        self.slo = counter("slo_requests", "Requests against both SLOs.", *by, "outcome")
        self.stalls = counter("stall_limit_misses", "Streams over their stall limit.", *by)
        self.tokens = counter("tokens", "Tokens of ended requests.", "tenant", "direction")
        self.tenant_requests = counter("tenant_requests", "By tenant.", "tenant", "outcome")
        self.model_tokens = counter(
            "model_tokens", "Tokens, cached or not.", "tenant", "model", "kind"
        )
        self.key_calls = counter("key_calls", "Calls with a known key.", "tenant", "key", "status")
        self.refusals = counter("refusals", "Requests that the gateway turned away.", "cause")
        self.misses = counter("slo_misses", "Missed or failed, by cause.", *by, "cause")
        self.cold_turns = counter("cold_turns", "Requests with a cold context.", "model", "reason")
        self.pulls = counter("pulls", "Prefixes fetched from another backend.", "outcome")
        self.reloads = counter("config_reloads", "Reloads of the config.", "outcome")
        self.placements = counter("placements", "Pins and hand-offs.", "placement", "reason")
        self.handoffs = counter("handoffs", "Hand-offs, by how they ended.", "outcome")
        self.slices = counter("slices", "Parts in which prefills were sent.")
        self.moves = counter("moves", "Streams moved in mid-answer.", "reason", "way")
        self.faults = counter("leg_faults", "Legs that failed.", "backend", "fault")
        self.leases_freed = counter("leases_freed", "Unused leases given back.", "outcome")
        self.counts = counter("prompt_counts", "Prompts sized.", "method")
        self.batches_ended = counter("batches_ended", "Batches, by how they ended.", "status")
        self.dropped_log_lines = counter("request_log_dropped", "Lines that were not written.")

        self.ttft = histogram("ttft_seconds", "Arrival to first token.", _WAITS, *by)
        self.tpot = histogram("tpot_seconds", "Mean time per later token.", _STEPS, *by)
        self.stall = histogram("stall_seconds", "A stream's longest gap.", _WAITS, *by)
        self.queue_time = histogram("queue_seconds", "Time in our queue.", _WAITS, *by)
        self.pause = histogram("seam_pause_seconds", "The wait at a seam.", _WAITS, "reason")
        self.prediction = histogram("prefill_prediction_ratio", "Actual over predicted.", _RATIOS)

        self.queued = gauge("queued_requests", "Requests waiting at the gateway.")
        self.live = gauge("live_requests", "Requests waiting or running.")
        self.late = gauge("late_requests", "Requests that wait, and are past their TTFT SLO.")
        self.oldest_wait = gauge("oldest_wait_seconds", "Of those that wait now.", "livemax")
        self.config_behind = gauge("config_behind", "Processes whose last reload has failed.")
        # A series that first appears at 1 shows no increase.
        for outcome in ("applied", "failed"):
            self.reloads.labels(outcome)
        for status in ("completed", "failed", "expired", "cancelled"):
            self.batches_ended.labels(status)
        for cause in _REFUSALS:
            self.refusals.labels(cause)

    def count(self, counter: Counter, *labels: str) -> None:
        self.tally[counter, *labels] += 1

    def flush(self) -> None:
        """To be called each second, since another worker may be the one that is scraped."""
        while self.tally:
            series, amount = self.tally.popitem()
            self._series(*series).inc(amount)

    def forget_backend(self, name: str) -> None:
        if not _IN_A_WORKER:
            self.faults.remove_by_labels({"backend": name})

    def request_ended(self, record: RequestRecord) -> None:
        self._count_request(record)
        if _IN_A_WORKER:
            self.flush()  # So that a scrape of any worker shows it at once.

    def _count_request(self, record: RequestRecord) -> None:
        series, tenant, tally = self._series, record.tenant, self.tally
        name, model = record.slo_class, record.model
        tally[self.requests, record.route, record.status, model] += 1
        if tenant:
            outcome = record.outcome if record.outcome != "left" else record.status
            tally[self.tenant_requests, tenant, outcome] += 1
        if record.legs:
            tally[self.tokens, tenant, "input"] += record.input_tokens
            tally[self.tokens, tenant, "output"] += record.output_tokens
            tokens = self.model_tokens
            tally[tokens, tenant, model, "cached"] += record.cached_tokens
            tally[tokens, tenant, model, "uncached"] += record.input_tokens - record.cached_tokens
            tally[tokens, tenant, model, "output"] += record.output_tokens
            if record.cold:
                tally[self.cold_turns, model, record.cold] += 1
        if record.error_code in _REFUSALS:
            self.tally[self.refusals, record.error_code] += 1
        if record.cause:
            self.tally[self.misses, name, model, record.cause] += 1
        if record.outcome == "left":
            return
        tally[self.slo, name, model, record.outcome] += 1
        if record.outcome == "failed":
            return
        series(self.queue_time, name, model).observe(record.queue_ms / 1000)
        if record.ttft_ms is not None:
            series(self.ttft, name, model).observe(record.ttft_ms / 1000)
        if record.tpot_ms is not None:
            series(self.tpot, name, model).observe(record.tpot_ms / 1000)
            series(self.stall, name, model).observe(record.stall_ms / 1000)
        if not record.stall_limit_met:
            series(self.stalls, name, model).inc()

    def render(self, readings: Iterable[Reading], shows_names: bool = True) -> bytes:
        self.flush()
        gauges = {
            name: GaugeMetricFamily(f"taichi_{name}", about, labels=labels)
            for name, (about, *labels) in GAUGES.items()
        }
        for name, values, value in readings:
            gauges[name].add_metric(values, float(value))
        registry = self._registry
        if _IN_A_WORKER:
            registry = CollectorRegistry()
            MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        families = [*registry.collect(), *gauges.values()]
        for family in () if shows_names else families:
            _add_up_over_names(family)
        return generate_latest(SimpleNamespace(collect=lambda: families))


def _add_up_over_names(family: Metric) -> None:
    if not any(_NAMES & sample.labels.keys() for sample in family.samples[:1]):
        return
    totals: defaultdict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
    for sample in family.samples:
        if not sample.name.endswith("_created"):
            others = frozenset(pair for pair in sample.labels.items() if pair[0] not in _NAMES)
            totals[sample.name, others] += sample.value
    family.samples = [Sample(name, dict(labels), total) for (name, labels), total in totals.items()]


def _series(metric: Any, *labels: str | int) -> Any:
    return metric.labels(*labels)

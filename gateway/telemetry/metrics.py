"""Every Prometheus metric, by name."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from gateway.telemetry.record import RequestRecord

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 30, 60)
_STEPS = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1)
_RATIOS = (0.25, 0.5, 0.7, 0.85, 0.9, 1, 1.1, 1.15, 1.3, 2, 4)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._gauges: list[Gauge] = []

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"taichi_{name}", about, labels, registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"taichi_{name}", about, labels, buckets=buckets, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            made = Gauge(f"taichi_{name}", about, labels, registry=registry)
            self._gauges += [made] if labels else []
            return made

        self.requests = counter("requests", "Requests, by how they ended.", "route", "code")
        self.slo = counter("slo_requests", "Requests against both SLOs.", "slo_class", "outcome")
        self.stalls = counter("stall_limit_misses", "Streams over their stall limit.", "slo_class")
        self.tokens = counter("tokens", "Tokens of finished requests.", "direction")
        self.placements = counter("placements", "Pins and hand-offs.", "placement", "reason")
        self.handoffs = counter("handoffs", "Hand-offs, by how they ended.", "outcome")
        self.moves = counter("moves", "Streams moved in mid-answer.", "reason", "way")
        self.faults = counter("leg_faults", "Legs that failed.", "backend", "fault")
        self.leases_freed = counter("leases_freed", "Unused leases given back.", "outcome")
        self.counts = counter("prompt_counts", "Prompts sized.", "method")
        self.dropped_log_lines = counter("request_log_dropped", "Lines that were not written.")

        self.ttft = histogram("ttft_seconds", "Arrival to first token.", _WAITS, "slo_class")
        self.tpot = histogram("tpot_seconds", "Mean time per later token.", _STEPS, "slo_class")
        self.stall = histogram("stall_seconds", "A stream's longest gap.", _WAITS, "slo_class")
        self.queue_time = histogram("queue_seconds", "Time in our queue.", _WAITS, "slo_class")
        self.pause = histogram("seam_pause_seconds", "The wait at a seam.", _WAITS, "reason")
        self.prediction = histogram("prefill_prediction_ratio", "Actual over predicted.", _RATIOS)

        self.queued = gauge("queued_requests", "Requests waiting at the gateway.")
        self.live = gauge("live_requests", "Requests waiting or running.")
        self.slider = gauge("slider", "The three sliders.", "slider")
        self.kv_in_transfer = gauge("kv_in_transfer_tokens", "KV on its way between backends.")
        self.backend_up = gauge("backend_up", "1 if it passes its probes.", "backend")
        self.backend_draining = gauge("backend_draining", "1 while it is drained.", "backend")
        self.backend_role = gauge("backend_role", "1 for its current role.", "backend", "role")
        self.backend_requests = gauge("backend_requests", "Booked requests.", "backend", "stage")
        self.backend_kv = gauge("backend_kv_usage", "Share of its KV in use.", "backend")
        self.link_broken = gauge("link_broken", "1 while a pair is pinning.", "source", "target")
        self.unmeetable = gauge(
            "slo_unmeetable", "The best seconds possible, if over the SLO.", "slo_class", "slo"
        )
        self.state_degraded = gauge("state_degraded", "1 while Redis cannot be written.")

    def clear_labelled_gauges(self) -> None:
        for gauge in self._gauges:
            gauge.clear()

    def request_ended(self, record: RequestRecord) -> None:
        name = record.slo_class
        if record.outcome == "left":
            return
        self.slo.labels(name, record.outcome).inc()
        if record.outcome == "failed":
            return
        self.tokens.labels("input").inc(record.input_tokens)
        self.tokens.labels("output").inc(record.output_tokens)
        self.queue_time.labels(name).observe(record.queue_ms / 1000)
        if record.ttft_ms is not None:
            self.ttft.labels(name).observe(record.ttft_ms / 1000)
        if record.tpot_ms is not None:
            self.tpot.labels(name).observe(record.tpot_ms / 1000)
            self.stall.labels(name).observe(record.stall_ms / 1000)
        if not record.stall_limit_met:
            self.stalls.labels(name).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

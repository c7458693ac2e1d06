"""The OTLP endpoint takes a span."""

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from gateway.doctor.findings import Finding
from gateway.telemetry.spans import otlp_exporter, otlp_protocol

_VARIABLE = "OTEL_EXPORTER_OTLP_ENDPOINT"


def check() -> Finding:
    """This blocks."""
    if (exporter := otlp_exporter(timeout=3)) is None:
        return Finding("skipped", "traces", _VARIABLE, "not set, so there are no traces")
    provider = TracerProvider(ALWAYS_ON, Resource.create({"service.name": "taichi-gateway"}))
    provider.add_span_processor(SimpleSpanProcessor(kept := InMemorySpanExporter()))
    provider.get_tracer("taichi-gateway").start_span("doctor").end()
    result = exporter.export(kept.get_finished_spans())
    exporter.shutdown()
    if result is SpanExportResult.SUCCESS:
        return Finding("ok", "traces", _VARIABLE, f"it took a span over {otlp_protocol()}")
    fix = "Check the address: a collector takes http/protobuf on port 4318, and grpc on 4317."
    return Finding("failed", "traces", _VARIABLE, f"it took no span over {otlp_protocol()}", fix)

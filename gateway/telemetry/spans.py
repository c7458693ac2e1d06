"""One trace per request: a root span, and under it one span for each phase, end to end."""

import logging
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway import __version__
from gateway.errors import UsageError
from gateway.telemetry.record import RequestRecord

Value = str | int | float | bool | None

_PROPAGATOR = TraceContextTextMapPropagator()
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE = re.compile(r"[ -~]{1,512}")
_WORD = re.compile(r"[!-~]{1,256}")
_ALWAYS_SHOWN = ("key", "user", "error_code")
_LAST_EXPORT_SECONDS = 2.0

log = logging.getLogger(__name__)


def otlp_setting(name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def otlp_protocol() -> str | None:
    """Tracing is on when an OTLP endpoint is set."""
    endpoint = otlp_setting("ENDPOINT")
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none" or not endpoint:
        return None
    protocol = otlp_setting("PROTOCOL") or ("grpc" if ":4317" in endpoint else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise UsageError("OTEL_EXPORTER_OTLP_PROTOCOL: must be grpc or http/protobuf")
    return protocol


def otlp_exporter(timeout: float | None = None) -> SpanExporter | None:
    protocol = otlp_protocol()
    # Imported here because each takes a noticeable part of a second.
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(timeout=timeout)
    if protocol:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(timeout=timeout)
    return None


def provider_from_environment() -> TracerProvider | None:
    if (exporter := otlp_exporter()) is None:
        return None
    defaults = {"service.version": __version__}
    if str(Resource.create().attributes["service.name"]).startswith("unknown_service"):
        defaults["service.name"] = "taichi-gateway"
    provider = TracerProvider(resource=Resource.create(defaults), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def stop_tracing(provider: TracerProvider) -> None:
    """In a thread, because the SDK waits 30 s for a dead collector and takes no other limit."""
    stopping = threading.Thread(target=provider.shutdown, daemon=True)
    stopping.start()
    stopping.join(_LAST_EXPORT_SECONDS)
    if stopping.is_alive():
        log.warning("The last spans are dropped, because the collector does not take them")


@dataclass(slots=True)
class Phase:
    name: str
    began: float
    ended: float
    attributes: dict[str, Value]
    # If its leg failed: the last moment at which that leg was of use.
    failed: float | None = None


class RequestTrace:
    """With no tracer it keeps only its phases, and passes the client's trace context on."""

    def __init__(self, tracer: trace.Tracer | None, headers: Mapping[str, str], route: str) -> None:
        self.phases: list[Phase] = []
        self.trace_id: str | None = None
        self.provider, self._is_streamed = "vllm", False
        self._tracer, self._operation = tracer, _OPERATIONS.get(route, route)
        self._context: dict[str, str] = {}
        if _TRACEPARENT.fullmatch(parent := headers.get("traceparent", "")):
            self._context["traceparent"] = parent
            if _TRACESTATE.fullmatch(state := headers.get("tracestate", "")):
                self._context["tracestate"] = state
        self._root: trace.Span | None = None
        self._phase: trace.Span | None = None
        if tracer:
            context = _PROPAGATOR.extract(self._context)
            self._root = tracer.start_span(self._operation, context, trace.SpanKind.SERVER)
            if self._root.is_recording():
                self.trace_id = f"{self._root.get_span_context().trace_id:032x}"

    def phase(self, name: str, **attributes: Value) -> None:
        now = self._end_phase()
        self.phases.append(Phase(name, now, now, attributes))
        if self._tracer and self._root:
            self._phase = self._tracer.start_span(name, trace.set_span_in_context(self._root))

    def note(self, **attributes: Value) -> None:
        self.phases[-1].attributes.update(attributes)

    def _end_phase(self) -> float:
        now = monotonic()
        if self.phases:
            self.phases[-1].ended = now
        if self._phase:
            attributes = self.phases[-1].attributes.items()
            self._phase.set_attributes({f"taichi.{k}": v for k, v in attributes if v is not None})
            self._phase.end()
        return now

    def fault(self, kind: str, last_token: float) -> None:
        self.note(fault=kind)
        self.phases[-1].failed = max(last_token, self.phases[-1].began)
        if self._phase:
            self._phase.set_attribute("error.type", kind)
            self._phase.set_status(trace.StatusCode.ERROR)

    def headers(self) -> dict[str, str]:
        """For a leg, whose parent is the phase that opened it."""
        if not self._phase:
            return self._context
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(self._phase))
        return carrier

    def answered(
        self, answer_id: object, finish_reasons: Sequence[object], limit: int | None, streamed: bool
    ) -> None:
        """The first two are a backend's words, which could be any text."""
        self._is_streamed = streamed
        if not self._root:
            return
        if isinstance(answer_id, str) and _WORD.fullmatch(answer_id):
            self._root.set_attribute("gen_ai.response.id", answer_id)
        if reasons := [each for each in map(str, finish_reasons) if _WORD.fullmatch(each)]:
            self._root.set_attribute("gen_ai.response.finish_reasons", reasons)
        if limit:
            self._root.set_attribute("gen_ai.request.max_tokens", limit)

    def end(self, record: RequestRecord) -> None:
        self._end_phase()
        if not self._root:
            return
        status = record.status
        attributes: dict[str, Value] = {"http.response.status_code": status}
        if status >= 500:
            attributes["error.type"] = str(status)
            self._root.set_status(trace.StatusCode.ERROR)
        if record.model:
            self._root.update_name(f"{self._operation} {record.model}")
            ttft = record.ttft_ms and record.ttft_ms / 1000
            attributes |= {
                "gen_ai.operation.name": self._operation,
                "gen_ai.provider.name": self.provider,
                "gen_ai.request.model": record.model,
                "gen_ai.response.model": record.model if record.legs else None,
                "gen_ai.response.time_to_first_chunk": ttft if self._is_streamed else None,
                "gen_ai.conversation.id": record.session,
                "gen_ai.usage.cache_read.input_tokens": (
                    record.cached_tokens if record.cached_is_reported else None
                ),
                "gen_ai.usage.input_tokens": record.input_tokens,
                "gen_ai.usage.output_tokens": record.output_tokens,
                "gen_ai.server.time_to_first_token": ttft,
                "gen_ai.server.time_per_output_token": record.tpot_ms and record.tpot_ms / 1000,
                "taichi.request_id": record.request_id,
                "taichi.tenant": record.tenant,
                "taichi.slo_class": record.slo_class,
                "taichi.ttft_slo_ms": record.ttft_slo_ms,
                "taichi.tpot_slo_ms": record.tpot_slo_ms,
                "taichi.stall_ms": record.stall_ms,
                "taichi.outcome": record.outcome,
                "taichi.cached_is_reported": record.cached_is_reported,
                "taichi.cached_tokens": record.cached_tokens,
                "taichi.added_tokens": record.added_tokens,
                "taichi.session": record.session,
                "taichi.cold": record.cold,
                "taichi.cause": record.cause,
            }
        attributes |= {f"taichi.{name}": getattr(record, name) for name in _ALWAYS_SHOWN}
        attributes |= {f"taichi.spent_ms.{k}": ms for k, ms in (record.spent_ms or {}).items()}
        self._root.set_attributes({key: v for key, v in attributes.items() if v is not None})
        self._root.end()
        self._root = self._phase = None

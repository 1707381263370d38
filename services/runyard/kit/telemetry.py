"""Traces, metrics and JSON logs. Nothing is exported unless the standard OTEL_* variables say where."""

import json
import logging
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from opentelemetry import context, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue
from prometheus_client import CollectorRegistry

_PROPAGATOR = TraceContextTextMapPropagator()
_STANDARD_LOG_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}
CHATTY_LIBRARIES = ("alembic", "httpx", "httpx2", "httpcore", "httpcore2", "mcp", "openai", "anthropic", "uvicorn")


def _exporter(signal: str) -> Any:
    """The OTLP exporter for TRACES or METRICS, if one is asked for."""

    def setting(name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    if os.environ.get(f"OTEL_{signal}_EXPORTER", "otlp" if setting("ENDPOINT") else "none") != "otlp":
        return None
    transport = "http" if (setting("PROTOCOL") or "grpc").startswith("http") else "grpc"
    module, name = ("trace", "OTLPSpanExporter") if signal == "TRACES" else ("metric", "OTLPMetricExporter")
    package = f"opentelemetry.exporter.otlp.proto.{transport}.{module}_exporter"
    # A short timeout keeps a dead collector from holding up a shutdown.
    return getattr(__import__(package, fromlist=[name]), name)(timeout=None if setting("TIMEOUT") else 2)


class Telemetry:
    """One for each process. Every service has its own `service.name`, and all share the exporters."""

    def __init__(self) -> None:
        exporter = _exporter("TRACES")
        self._spans = BatchSpanProcessor(exporter) if exporter else None
        self.registry = CollectorRegistry()
        readers: list[MetricReader] = [PrometheusMetricReader(registry=self.registry)]
        if exporter := _exporter("METRICS"):
            readers.append(PeriodicExportingMetricReader(exporter))
        self._meters = MeterProvider(readers, Resource.create({"service.name": "runyard"}), shutdown_on_exit=False)
        self.meter = self._meters.get_meter("runyard")

    def tracer(self, service: str) -> "Tracer":
        if self._spans is None:
            return Tracer(None)
        provider = TracerProvider(
            resource=Resource.create({"service.name": f"runyard-{service}"}), shutdown_on_exit=False
        )
        provider.add_span_processor(self._spans)
        return Tracer(provider.get_tracer("runyard"))

    def close(self) -> None:
        if self._spans:
            self._spans.shutdown()
        self._meters.shutdown(timeout_millis=2000)


class Tracer:
    def __init__(self, tracer: trace.Tracer | None) -> None:
        self._tracer = tracer

    @contextmanager
    def span(
        self,
        name: str,
        attributes: Mapping[str, AttributeValue] | None = None,
        *,
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
        parent: str | None = None,
    ) -> Iterator[trace.Span]:
        """A child of the current span, or of the `parent` traceparent.

        A failure is recorded by its reason alone, since messages can quote prompts. With tracing off the span
        records nothing, but a trace id still reaches logs and peers.
        """
        if self._tracer is None and parent is None:
            yield trace.INVALID_SPAN
            return
        above = None if parent is None else _context_of(parent)
        span = self._tracer.start_span(name, above, kind, attributes) if self._tracer else _unrecorded(above)
        token = context.attach(trace.set_span_in_context(span))
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", getattr(error, "reason", type(error).__name__))
            span.set_status(trace.StatusCode.ERROR)
            raise
        finally:
            span.end()
            context.detach(token)


@lru_cache(maxsize=1024)
def _context_of(traceparent: str) -> context.Context:
    """With tracing off, every hop of a run brings the same header."""
    return _PROPAGATOR.extract({"traceparent": traceparent})


def _unrecorded(above: context.Context | None) -> trace.Span:
    span = trace.get_current_span(above)
    if span.get_span_context().is_valid:
        return span
    # Marked as sampled, or a peer that does trace would drop its spans.
    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED)
    return trace.NonRecordingSpan(trace.SpanContext(random.getrandbits(128), random.getrandbits(64), False, flags))


def traceparent() -> str:
    """The current span as a W3C header, or nothing."""
    span = trace.get_current_span().get_span_context()
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else ""


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_LOG_FIELDS},
        }
        if header := traceparent():
            line["trace_id"] = header.split("-")[1]
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_json(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Below warnings these log URLs and request bodies.
    for library in CHATTY_LIBRARIES:
        logging.getLogger(library).setLevel(logging.WARNING)

"""OpenTelemetry spans, if the `otel` extra is installed and the environment names a collector.

The provider is not made the global one. Libraries' spans stay off, since they record the messages
of exceptions, which may quote a task.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from routebook.schemas.dispatch import Assignment

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

logger = logging.getLogger("routebook")

_tracer: "Tracer | None" = None


@contextmanager
def exporting() -> Iterator[None]:
    global _tracer
    wanted = any(map(os.environ.get, _ENDPOINTS))
    if not wanted or os.environ.get("OTEL_TRACES_EXPORTER", "otlp") == "none":
        yield
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        logger.warning("no spans are exported; for those, install Routebook's `otel` extra")
        provider = None
    else:
        named = Resource.create({"service.name": "routebook"})
        provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        _tracer = provider.get_tracer("routebook")
    try:
        yield
    finally:
        _tracer = None
        if provider:
            provider.shutdown()


class Span:
    """`headers` holds the parent's trace context, and is changed to hold this span's."""

    def __init__(
        self, tracer: "Tracer", name: str, kind: str, headers: dict[str, str], start_ms: int | None
    ) -> None:
        from opentelemetry.trace import SpanKind, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        w3c = TraceContextTextMapPropagator()
        start_ns = start_ms and start_ms * 10**6
        self._span = tracer.start_span(
            name, w3c.extract(headers), SpanKind[kind], start_time=start_ns
        )
        w3c.inject(headers, set_span_in_context(self._span))

    def note(self, **attributes: str | int | None) -> None:
        """Takes only ids, names and codes. An `error` marks the span as failed."""
        from opentelemetry.trace import StatusCode

        self._span.set_attributes({f"routebook.{k}": v for k, v in attributes.items() if v})
        if attributes.get("error"):
            self._span.set_status(StatusCode.ERROR)

    def end(self, time_ms: int | None = None) -> None:
        self._span.end(time_ms and time_ms * 10**6)


def start_request_span(headers: dict[str, str]) -> Span | None:
    return Span(_tracer, "routebook front door", "SERVER", headers, None) if _tracer else None


def start_attempt_span(order: Assignment, headers: dict[str, str]) -> Span | None:
    """The call to the agent, under a span for the time that the task took to get this far."""
    if not _tracer:
        return None
    routing = Span(_tracer, "routebook route", "CONSUMER", headers, order.received_at)
    calling = Span(_tracer, "routebook deliver", "CLIENT", headers, None)
    for span in (routing, calling):
        span.note(
            task_id=order.task_id, route=order.route, agent=order.agent, attempt=order.attempt
        )
    routing.end(max(order.started_at, order.received_at))
    return calling

"""OpenTelemetry spans, if the `otel` extra is installed and the environment names a collector.

The spans follow its conventions for HTTP, messaging and GenAI.
The provider is not made the global one. Libraries' spans stay off, since they record the messages
of exceptions, which may quote a task.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from routebook.schemas.dispatch import Assignment
from routebook.schemas.subjects import Names

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from routebook.client.llm.tiebreaker import LlmCall

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_PROVIDERS = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai"}  # as the conventions name them

logger = logging.getLogger("routebook")


class _Exporter(NamedTuple):
    tracer: "Tracer"
    names: Names


_exporter: _Exporter | None = None


@contextmanager
def exporting(names: Names) -> Iterator[None]:
    """Export spans while the block runs."""
    global _exporter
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
        _exporter = _Exporter(provider.get_tracer("routebook"), names)
    try:
        yield
    finally:
        _exporter = None
        if provider:
            provider.shutdown()


def is_exporting() -> bool:
    return _exporter is not None


class Span:
    """One span. `headers` holds the parent's trace context, and is changed to hold this span's.

    Attributes are only ids, names, counts and codes.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        headers: dict[str, str],
        attributes: Mapping[str, str | int],
        start_ms: int | None = None,
    ) -> None:
        from opentelemetry.trace import SpanKind, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        assert _exporter
        w3c = TraceContextTextMapPropagator()
        self._span = _exporter.tracer.start_span(
            name,
            w3c.extract(headers),
            SpanKind[kind],
            attributes,
            start_time=start_ms and start_ms * 10**6,
        )
        w3c.inject(headers, set_span_in_context(self._span))

    def set(self, attributes: Mapping[str, str | int]) -> None:
        self._span.set_attributes(attributes)

    def note(self, **attributes: str | int | None) -> None:
        """Set Routebook's own attributes. An `error` code marks the span as failed."""
        from opentelemetry.trace import StatusCode

        self.set({f"routebook.{name}": value for name, value in attributes.items() if value})
        if error := attributes.get("error"):
            self.set({"error.type": error})
            self._span.set_status(StatusCode.ERROR)

    def end(self, time_ms: int | None = None) -> None:
        self._span.end(time_ms and time_ms * 10**6)


def start_request_span(scope: Mapping[str, Any], headers: dict[str, str]) -> Span | None:
    """Start the span of an HTTP request. It names the route's template, since a path holds ids."""
    if not _exporter:
        return None
    method, route = scope["method"], scope["route"].path
    attributes = {"http.request.method": method, "http.route": route, "url.scheme": scope["scheme"]}
    return Span(f"{method} {route}", "SERVER", headers, attributes)


def start_attempt_span(assignment: Assignment, headers: dict[str, str]) -> Span | None:
    """Start the span of a call to an agent, under one for the task's time in Routebook so far."""
    if not _exporter:
        return None
    subject = _exporter.names.tasks(assignment.route)
    messaging = {
        "messaging.system": "nats",
        "messaging.operation.type": "process",
        "messaging.operation.name": "process",
        "messaging.destination.name": subject,
        "messaging.message.id": assignment.task_id,
    }
    gen_ai = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "a2a",
        "gen_ai.agent.name": assignment.agent,
    }
    routing = Span(f"process {subject}", "CONSUMER", headers, messaging, assignment.received_at)
    calling = Span(f"invoke_agent {assignment.agent}", "CLIENT", headers, gen_ai)
    for span in (routing, calling):
        span.note(
            task_id=assignment.task_id,
            route=assignment.route,
            agent=assignment.agent,
            attempt=assignment.attempt,
        )
    routing.end(max(assignment.started_at, assignment.received_at))
    return calling


def record_llm_call(task_id: str, headers: dict[str, str], call: "LlmCall") -> None:
    """Record the span of a request to an LLM that has just ended."""
    if not _exporter:
        return
    attributes: dict[str, str | int] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(call.provider, call.provider),
        "gen_ai.request.model": call.model,
    }
    if call.tokens:
        attributes["gen_ai.usage.input_tokens"] = call.tokens.input
        attributes["gen_ai.usage.output_tokens"] = call.tokens.output
    span = Span(f"chat {call.model}", "CLIENT", dict(headers), attributes, call.started_at)
    span.note(task_id=task_id, error=call.failure)
    span.end()

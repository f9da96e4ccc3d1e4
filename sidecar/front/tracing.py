"""OpenTelemetry spans of inference. Only a sidecar that has a collector imports this."""

from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mesh.owners import Caller
from mesh.traffic.routing import Holder
from sidecar.protocols.calls.envelope import Envelope, Metadata
from sidecar.protocols.calls.errors import first_line

_HEADERS = TraceContextTextMapPropagator()
_FIELDS = _HEADERS.fields
_EXPORT_S = 2.0  # A collector that is away must not hold up the exit.


class Tracing:
    def __init__(self, endpoint: str, ratio: float, node: str) -> None:
        """`ratio` is the share of requests without a trace for which one is started."""
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        resource = Resource.create({SERVICE_NAME: "triton-mesh", SERVICE_INSTANCE_ID: node})
        self._provider = TracerProvider(ParentBasedTraceIdRatio(ratio), resource, False)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("triton-mesh")

    def begin(self, envelope: Envelope, caller: Caller) -> "_Span | None":
        headers = {name: str(value) for name, value in envelope.metadata if name in _FIELDS}
        if envelope.hop and not headers:
            return None  # Its entry node has chosen not to trace it.
        name = "hop" if envelope.hop else envelope.method
        span = self._tracer.start_span(name, _HEADERS.extract(headers, Context()), SpanKind.SERVER)
        if any(caller):
            span.set_attribute("triton_mesh.caller", caller.name)
        return _Span(self._tracer, span) if span.is_recording() else None

    def close(self) -> None:
        """Send the last spans. This blocks."""
        self._provider.shutdown()


class _Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._context = trace.set_span_in_context(span, Context())

    def child(self, name: str, holder: Holder | None = None) -> "_Span":
        kind = SpanKind.CLIENT if holder else SpanKind.INTERNAL
        span = self._tracer.start_span(name, self._context, kind)
        if holder:
            span.set_attribute("triton_mesh.node", holder.node)
            span.set_attribute("triton_mesh.revision", holder.revision)
        return _Span(self._tracer, span)

    def carried_by(self, metadata: Metadata) -> Metadata:
        headers: dict[str, str] = {}
        _HEADERS.inject(headers, self._context)
        return (*(pair for pair in metadata if pair[0] not in _FIELDS), *headers.items())

    def end(self, model: str, code: str, error: BaseException | None) -> None:
        self._span.set_attribute("triton_mesh.model", model)
        self._span.set_attribute("triton_mesh.code", code)
        if error:
            self._span.set_status(StatusCode.ERROR, first_line(error))
        self._span.end()

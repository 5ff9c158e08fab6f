"""OpenTelemetry spans for each request that reaches the pool, under vLLM's names where it has them.

They are made once the request has ended, from its timing, so a token costs nothing more.
"""

import os
import time
from collections.abc import Mapping
from typing import Any

from samplepool.cluster.server.context import RequestContext
from samplepool.cluster.server.timing import RequestTiming
from samplepool.sampling.errors import InvalidParameterError

_LATENCY_NAMES = {
    "queue": "time_in_queue",
    "prefill": "time_in_model_prefill",
    "decode": "time_in_model_decode",
}
_EXPORT_SECONDS = 5  # A collector that is down may hold up the server's exit for this long.


class RequestTracer:
    """A thread sends the spans, and drops them if the collector is behind. No text is in them.

    Raises InvalidParameterError if OpenTelemetry is not installed.
    """

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            exporter = _exporter(endpoint)
        except ImportError:
            raise InvalidParameterError("otlp_traces_endpoint", "needs the extra `otel`") from None
        name = os.environ.get("OTEL_SERVICE_NAME", "samplepool")
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("samplepool")

    def record(self, context: RequestContext, headers: Mapping[str, str]) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if context.timing is None:
            return
        end = time.time_ns()
        start = end - int((time.perf_counter() - context.arrived) * 1e9)
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            _attributes(context, context.timing),
            start_time=start,
        )
        if context.error_code:
            span.set_status(trace.StatusCode.ERROR)
        for phase, seconds in context.timing.phases.items():
            child = self._tracer.start_span(
                phase, trace.set_span_in_context(span), start_time=start
            )
            start += int(seconds * 1e9)
            child.end(start)
        span.end(end)

    def close(self) -> None:
        """Send what is waiting."""
        self._provider.shutdown()


def _exporter(endpoint: str) -> Any:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        is_plain = not endpoint.startswith("https://")
        return grpc.OTLPSpanExporter(endpoint, insecure=is_plain, timeout=_EXPORT_SECONDS)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
    problem = "should be grpc or http/protobuf"
    raise InvalidParameterError("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", problem)


def _attributes(context: RequestContext, timing: RequestTiming) -> dict[str, Any]:
    phases = timing.phases
    tenant = context.access and context.access.tenant
    attributes = {
        "gen_ai.request.id": context.request_id,
        "gen_ai.request.n": timing.params.n,
        "gen_ai.request.max_tokens": timing.params.max_tokens,
        "gen_ai.request.temperature": timing.params.temperature,
        "gen_ai.request.top_p": timing.params.top_p,
        "gen_ai.response.model": timing.model,
        "gen_ai.usage.prompt_tokens": timing.prompt_tokens,
        "gen_ai.usage.completion_tokens": timing.generated_tokens,
        "gen_ai.latency.e2e": sum(phases.values()),
        **{f"gen_ai.latency.{_LATENCY_NAMES[phase]}": seconds for phase, seconds in phases.items()},
        "http.response.status_code": context.status,
        "error.type": context.error_code,
        "samplepool.cached_tokens": timing.cached_tokens,
        "samplepool.replica": timing.replica,
        "samplepool.migrations": timing.migrations,
        "samplepool.tenant": tenant.name if tenant else None,
    }
    if "decode" in phases:
        attributes["gen_ai.latency.time_to_first_token"] = phases["queue"] + phases["prefill"]
    return {name: value for name, value in attributes.items() if value is not None}

"""OpenTelemetry spans, for programs that have imported it. Others pay one dictionary lookup."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any


def is_active() -> bool:
    return "opentelemetry.trace" in sys.modules


def start_client_span(name: str, carrier: MutableMapping[str, str]) -> Any:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    span = trace.get_tracer("packcall").start_span(name, kind=trace.SpanKind.CLIENT, attributes=_attributes(name))
    TraceContextTextMapPropagator().inject(carrier, trace.set_span_in_context(span))
    return span


def end_span(span: Any, error: BaseException | None) -> None:
    from opentelemetry import trace

    if error is not None:
        span.set_status(trace.StatusCode.ERROR, type(error).__name__)
    span.end()


@contextlib.contextmanager
def server_span(name: str, carrier: Mapping[str, str]) -> Iterator[None]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract(dict(carrier))
    with trace.get_tracer("packcall").start_as_current_span(name, parent, trace.SpanKind.SERVER, _attributes(name)):
        yield


def _attributes(name: str) -> dict[str, str]:
    return {"rpc.system": "packcall", "rpc.method": name}

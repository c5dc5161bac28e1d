"""OpenTelemetry spans, for programs that have imported it. Others pay one dictionary lookup."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from packcall import _addresses
from packcall._errors import PackcallError, RemoteError
from packcall._protocol import failures
from packcall.v1.error_pb2 import ErrorCode

# There are spans once the program has imported this.
MODULE = "opentelemetry.context"


def is_active() -> bool:
    return MODULE in sys.modules


def start_client_span(name: str, carrier: MutableMapping[str, str]) -> Any:
    from opentelemetry import propagate, trace

    span = trace.get_tracer("packcall").start_span(name, kind=trace.SpanKind.CLIENT, attributes=_attributes(name))
    propagate.inject(carrier, trace.set_span_in_context(span))
    return span


def end_span(span: Any, error: BaseException | None, address: str = "") -> None:
    """`address` is that of the server which a client's call went to."""
    if _addresses.is_unix(address):
        span.set_attribute("server.address", address.partition(":")[2])
    elif address:
        host, port = _addresses.split(address.removeprefix("dns:///"))
        span.set_attributes({"server.address": host, "server.port": port})
    _record_outcome(span, error)
    span.end()


def context_in(headers: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """The headers that a propagator may want. Some look for a prefix, so their `fields` do not tell which."""
    if not is_active():
        return {}
    return {name: value for name, value in headers if isinstance(value, str) and name != "authorization"}


@contextlib.contextmanager
def server_span(name: str, carrier: Mapping[str, str]) -> Iterator[None]:
    """Make the caller's context current, baggage included, with a span of the server's under the caller's."""
    from opentelemetry import context, propagate, trace

    token = context.attach(propagate.extract(_Headers(carrier), context.Context()))
    try:
        with trace.get_tracer("packcall").start_as_current_span(
            name, kind=trace.SpanKind.SERVER, attributes=_attributes(name), set_status_on_exception=False
        ) as span:
            try:
                yield
            except BaseException as error:
                _record_outcome(span, error)
                raise
            _record_outcome(span, None)
    finally:
        context.detach(token)


class _Headers(dict[str, str]):
    """gRPC puts names in lower case, and a propagator may ask for X-Amzn-Trace-Id."""

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(name, super().get(name.lower(), default))


def _attributes(name: str) -> dict[str, str]:
    attributes = {"rpc.system.name": "packcall", "rpc.method": name}
    # The conventions ask that the former name stay until the user opts out of it.
    choices = os.environ.get("OTEL_SEMCONV_STABILITY_OPT_IN", "").replace(" ", "").split(",")
    return attributes if "rpc" in choices and "rpc/dup" not in choices else {**attributes, "rpc.system": "packcall"}


def _record_outcome(span: Any, error: BaseException | None) -> None:
    from opentelemetry import trace

    if error is None:
        span.set_attribute("rpc.status_code", "OK")
        return
    if isinstance(error, PackcallError):
        span.set_attribute("rpc.status_code", ErrorCode.Name(failures.code_of(error)).removeprefix("ERROR_CODE_"))
    kind = error.kind if isinstance(error, RemoteError) else type(error).__name__
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR, kind)

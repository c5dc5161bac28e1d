"""How our handlers meet gRPC, and the one place where an error becomes its status."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from packcall._errors import PackcallError, RemoteError
from packcall._protocol import failures, names
from packcall.v1 import error_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]

_STATUS = {
    pb.ERROR_CODE_UNSUPPORTED_VALUE: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_BAD_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    pb.ERROR_CODE_FUNCTION_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_CODE_STALE_REF: grpc.StatusCode.FAILED_PRECONDITION,
    pb.ERROR_CODE_LIMIT_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.ERROR_CODE_UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    pb.ERROR_CODE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.ERROR_CODE_REMOTE_ERROR: grpc.StatusCode.UNKNOWN,
    pb.ERROR_CODE_OUTCOME_UNKNOWN: grpc.StatusCode.ABORTED,
    pb.ERROR_CODE_WORKER_CRASHED: grpc.StatusCode.ABORTED,
    pb.ERROR_CODE_DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    pb.ERROR_CODE_CANCELLED: grpc.StatusCode.CANCELLED,
    pb.ERROR_CODE_PROTOCOL_ERROR: grpc.StatusCode.INTERNAL,
    pb.ERROR_CODE_PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    pb.ERROR_CODE_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    pb.ERROR_CODE_SUPERSEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

# Clients refuse trailers past 8 KiB, and encoding can triple a status message.
_DETAIL_TEXT_BYTES = 1200
_MESSAGE_BYTES = 600


def rpc_handler(handle: Callable[[Context], Awaitable[None]], **options: Any) -> grpc.RpcMethodHandler[Any, Any]:
    """A streaming handler, whatever the method. The wire is the same, but it can refuse before gRPC reads a message.

    `handle` reads and writes by its context. Interceptors, such as OpenTelemetry's, expect a generator all the same.
    """

    async def generate(requests: object, context: Context) -> AsyncIterator[bytes]:
        await handle(context)
        return
        yield

    return grpc.stream_stream_rpc_method_handler(generate, **options)


def set_status(context: Context, error: PackcallError, tracebacks: bool = False) -> None:
    """Make the RPC fail with `error` when its handler returns."""
    detail = pb.Error()
    failures.write_error(error, detail, _DETAIL_TEXT_BYTES, tracebacks)
    message = f"{detail.kind}: {detail.message}" if isinstance(error, RemoteError) else detail.message
    context.set_code(_STATUS[detail.code])
    context.set_details(message.encode()[:_MESSAGE_BYTES].decode(errors="ignore"))
    context.set_trailing_metadata(((names.ERROR_TRAILER, detail.SerializeToString()),))

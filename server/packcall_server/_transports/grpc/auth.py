"""The token check, ahead of every gRPC handler."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from packcall._errors import PackcallError, Unauthenticated, copy_error
from packcall_server._access.tokens import Access
from packcall_server._transports.grpc.anonymous_health import AnonymousHealth
from packcall_server._transports.grpc.status import Context, rpc_handler, set_status

_HEALTH_METHODS = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
# These never read their request.
_OPEN_METHODS = "/inference.GRPCInferenceService/ServerLive", "/inference.GRPCInferenceService/ServerReady"


def header(metadata: Iterable[tuple[str, Any]] | None, name: str) -> str | None:
    return next((str(value) for key, value in metadata or () if key == name), None)


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access, on_refusal: Callable[[str], None]) -> None:
        self._access = access
        self._on_refusal = on_refusal
        self._anonymous = AnonymousHealth()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            if handler_call_details.method not in _OPEN_METHODS:
                self._access.identify(header(handler_call_details.invocation_metadata, "authorization"))
        except Unauthenticated as error:
            refusal = copy_error(error)
        else:
            return await continuation(handler_call_details)
        if handler_call_details.method in _HEALTH_METHODS:
            return self._anonymous.guard(await continuation(handler_call_details))
        self._on_refusal("unauthenticated")
        return rpc_handler(functools.partial(_refuse, refusal))


async def _refuse(error: PackcallError, context: Context) -> None:
    set_status(context, error)

"""Bearer tokens and TLS."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import grpc

from packcall._errors import Unauthenticated
from packcall._io.credentials import check_authority, check_identity, checked_token, read_pem
from packcall_server._listeners.grpc.anonymous_health import AnonymousHealth
from packcall_server._listeners.grpc.status import Context, set_status
from packcall_server._settings import Settings

_HEALTH_METHODS = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
# These never read their request.
_OPEN_METHODS = "/inference.GRPCInferenceService/ServerLive", "/inference.GRPCInferenceService/ServerReady"


def read_token_file(path: str | Path) -> str:
    try:
        return checked_token(Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace"))
    except ValueError as error:
        raise ValueError(f"{path} must hold one token, as plain text: {error}") from None


def interceptors(settings: Settings, on_refusal: Callable[[str], None]) -> list[Any]:
    token = settings.token if settings.token_file is None else read_token_file(settings.token_file)
    return [] if token is None else [_TokenCheck(checked_token(token), on_refusal)]


def credentials(settings: Settings) -> grpc.ServerCredentials | None:
    key, chain, authority = map(read_pem, (settings.tls_key, settings.tls_cert, settings.tls_client_ca))
    if key is None or chain is None:
        return None
    check_identity(settings.tls_cert or "", settings.tls_key or "", "--tls-cert and --tls-key")
    if authority is not None:
        check_authority(authority, "--tls-client-ca")
    return grpc.ssl_server_credentials([(key, chain)], authority, require_client_auth=authority is not None)


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str, on_refusal: Callable[[str], None]) -> None:
        self._expected = _digest(token)
        self._on_refusal = on_refusal
        self._anonymous = AnonymousHealth()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        if handler_call_details.method in _OPEN_METHODS or self._has_token(handler_call_details.invocation_metadata):
            return await continuation(handler_call_details)
        if handler_call_details.method in _HEALTH_METHODS:
            return self._anonymous.guard(await continuation(handler_call_details))
        self._on_refusal("unauthenticated")
        return _REFUSAL

    def _has_token(self, metadata: Iterable[tuple[str, str]]) -> bool:
        scheme, _, token = next((value for key, value in metadata if key == "authorization"), "").partition(" ")
        return hmac.compare_digest(_digest(token.strip()), self._expected) and scheme.lower() == "bearer"


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of the token's."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


async def _refuse(requests: object, context: Context) -> None:
    set_status(
        context,
        Unauthenticated(
            "the token is missing or wrong; pass token= to connect, or set PACKCALL_TOKEN for the command line"
        ),
    )


# A streaming handler, whatever the method: gRPC reads a unary one's whole message before calling it.
_REFUSAL: Any = grpc.stream_stream_rpc_method_handler(_refuse)

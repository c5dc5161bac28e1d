"""One address and its gRPC channel. grpc's exceptions end here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from packcall import _addresses
from packcall._errors import FunctionNotFound, PackcallError, ProtocolError, Unauthenticated, Unavailable, fresh
from packcall._io.credentials import Access
from packcall._io.waiter import Mailbox, Wait, seconds_until, timed_out
from packcall._protocol import failures, framing, names
from packcall._protocol.framing import M
from packcall.v1.error_pb2 import Error

# Pings come from gRPC's own threads, so they go on while Python is busy. A silent peer is given up within a minute.
KEEPALIVE_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    # Also bounds the pings of flow control, which on a slow link wait behind megabytes in the kernel's buffers.
    ("grpc.http2.ping_timeout_ms", 45_000),
    ("grpc.http2.max_pings_without_data", 0),
)
SHARED_OPTIONS = (
    *KEEPALIVE_OPTIONS,
    # No compression: a small message must not be able to take much memory.
    ("grpc.compression_enabled_algorithms_bitset", 1),
)

_CHANNEL_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A new client must not inherit another's backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # Only we know what never ran, and gRPC would buffer what it might send again.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
)


# Freeing one block this large makes glibc keep smaller ones for reuse. Otherwise it hands each of gRPC's copies of a
# chunk back to the kernel, and faulting them in again is a third of a transfer's time. The pages are never touched.
np.empty(16 << 20, np.uint8)


class Endpoint:
    def __init__(self, address: str, access: Access, authority: str | None = None) -> None:
        self.address = address
        self._metadata = access.metadata
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS)
        # What we resolved ourselves is no longer a name that no_proxy could match.
        if authority is not None or _addresses.is_loopback(address):
            options.append(("grpc.enable_http_proxy", 0))
        if authority is not None:
            options += [("grpc.default_authority", authority), ("grpc.ssl_target_name_override", authority)]
        elif _addresses.is_unix(address) and access.credentials is not None:
            options.append(("grpc.ssl_target_name_override", "localhost"))
        target = address if _addresses.is_unix(address) else f"dns:///{address}"
        if access.credentials is None:
            self._channel = grpc.insecure_channel(target, options)
        else:
            self._channel = grpc.secure_channel(target, access.credentials, options)
        self._exchange: Any = self._channel.stream_stream(f"/{names.SERVICE}/Exchange")

    def open_exchange(self, requests: Iterator[bytes], route: str) -> Any:
        try:
            return self._exchange(requests, metadata=(*self._metadata, (names.ROUTE_HEADER, route)))
        except ValueError:
            raise Unavailable(f"the channel to {self.address} is closed") from None

    def start_unary(
        self,
        method: str,
        request: Message,
        response_class: type[M],
        route: str,
        timeout: float | None,
        on_done: Callable[[M | PackcallError], None],
    ) -> None:
        """Make an RPC that is safe to repeat. `method` is one of ours, or a full path."""

        def deliver(future: Any) -> None:
            try:
                failed = future.code() != grpc.StatusCode.OK
                outcome = self.refusal(future) if failed else framing.parse(response_class, future.result())
            except ProtocolError as error:
                outcome = error
            on_done(outcome)

        path = method if method.startswith("/") else f"/{names.SERVICE}/{method}"
        metadata = (*self._metadata, (names.ROUTE_HEADER, route))
        try:
            rpc: Any = self._channel.unary_unary(path)
            rpc.future(request.SerializeToString(), timeout=timeout, metadata=metadata).add_done_callback(deliver)
        except ValueError:
            on_done(Unavailable(f"the channel to {self.address} is closed"))

    async def unary(
        self,
        method: str,
        request: Message,
        response_class: type[M],
        route: str,
        wait: Wait,
        deadline: float | None,
    ) -> M:
        mailbox = Mailbox()
        timeout = seconds_until(deadline)
        self.start_unary(method, request, response_class, route, timeout, mailbox.put)
        outcome: M | PackcallError = await wait(mailbox, deadline)
        if isinstance(outcome, PackcallError):
            raise fresh(outcome)
        return outcome

    def refusal(self, rpc: Any) -> PackcallError:
        """The error for a finished RPC that has run no function."""
        if (stated := stated_error(rpc)) is not None:
            return stated
        code, details = rpc.code(), rpc.details()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return timed_out()
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return Unauthenticated(f"{self.address} refused the credentials: {details}")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return ProtocolError(f"{self.address} is not a packcall server: {details}")
        if code == grpc.StatusCode.NOT_FOUND:
            return FunctionNotFound(f"{self.address} has no service of that name")
        # A server that wants TLS, or another certificate, only hangs up.
        hint = "; if it is up, it may want TLS or a client certificate" if _is_hang_up(details or "") else ""
        return Unavailable(f"cannot reach a server at {self.address}: {details or code.name}{hint}")

    def close(self) -> None:
        self._channel.close()


def _is_hang_up(details: str) -> bool:
    return "failed to connect" in details and ("Socket closed" in details or "reset by peer" in details)


def stated_error(rpc: Any) -> PackcallError | None:
    """The error that a packcall server put in a finished RPC's trailers."""
    for key, value in rpc.trailing_metadata() or ():
        if key == names.ERROR_TRAILER:
            try:
                return failures.read_error(framing.parse(Error, value))
            except ProtocolError as error:
                return error
    return None

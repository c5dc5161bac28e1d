"""A gRPC channel and its streams. This is the client's only `import grpc`, and grpc's exceptions end here.

No thread of the user's enters gRPC. A stream has two of its own: gRPC's, which pulls its messages, and our reader.
"""

from __future__ import annotations

import functools
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import grpc
import numpy as np

from packcall import _addresses
from packcall._errors import FunctionNotFound, PackcallError, ProtocolError, Unauthenticated, Unavailable
from packcall._io.credentials import Credentials
from packcall._io.keeper import KEEPER
from packcall._io.link import Link
from packcall._io.waiter import Mailbox, timed_out
from packcall._protocol import failures, framing, names
from packcall._protocol.client import GREETING, ClientConnection
from packcall._protocol.framing import GrpcFraming
from packcall.v1.error_pb2 import Error

Metadata = tuple[tuple[str, str], ...]
Bytes = TypeVar("Bytes", bound=bytes | memoryview)

# Pings come from gRPC's own threads, so they go on while Python is busy. A silent peer is given up within a minute.
SHARED_OPTIONS = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    # Also bounds the pings of flow control, which on a slow link wait behind megabytes in the kernel's buffers.
    ("grpc.http2.ping_timeout_ms", 45_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # No compression: a small message must not be able to take much memory.
    ("grpc.compression_enabled_algorithms_bitset", 1),
)

_CHANNEL_OPTIONS = (
    *SHARED_OPTIONS,
    # An idle channel stays connected: a TLS server cannot shake hands while a function holds the global lock.
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    # A new channel must not inherit another's backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # Only we know what never ran, and gRPC would buffer what it might send again.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
)

# From this size, glibc at first gives each block pages of its own.
_LARGE_MESSAGE_BYTES = 128 << 10


def passing(message: Bytes) -> Bytes:
    """Each message of a stream goes through here, at either end."""
    if len(message) >= _LARGE_MESSAGE_BYTES:
        _free_one_large_block()
    return message


@functools.cache
def _free_one_large_block() -> None:
    """After any such array glibc keeps smaller blocks for reuse, and gRPC's copies of chunks cost a fifth less."""
    np.empty(16 << 20, np.uint8)


class Channel:
    """Only the keeper uses one. `authority` is the name that `address` was resolved from."""

    def __init__(self, address: str, credentials: Credentials, authority: str | None) -> None:
        self.address = address
        # When a message last came, or 0 if none has.
        self.heard_at = 0.0
        # gRPC would now fail every RPC until its backoff has passed, so another channel takes its place.
        self.has_failed = False
        self.links: set[GrpcLink] = set()
        self._unary_rpcs = 0
        self._is_retired = False
        self._metadata = credentials.metadata
        options: list[tuple[str, Any]] = list(_CHANNEL_OPTIONS)
        # What we resolved ourselves is no longer a name that no_proxy could match.
        if authority is not None or _addresses.is_loopback(address):
            options.append(("grpc.enable_http_proxy", 0))
        if authority is not None:
            options.append(("grpc.default_authority", credentials.server_name or authority))
        name = credentials.server_name or authority or ("localhost" if _addresses.is_unix(address) else None)
        if name is not None and credentials.uses_tls:
            options.append(("grpc.ssl_target_name_override", name))
        target = address if _addresses.is_unix(address) else f"dns:///{address}"
        if credentials.uses_tls:
            secrets = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.cert)
            self._channel: Any = grpc.secure_channel(target, secrets, options)
        else:
            self._channel = grpc.insecure_channel(target, options)

    def start_unary(self, method: str, request: bytes, metadata: Metadata, timeout: float | None) -> Mailbox:
        """Make an RPC that is safe to repeat. `method` is ours or a full path. The mailbox gets bytes or an error."""
        answer = Mailbox()

        def deliver(rpc: Any) -> None:
            answer.put(rpc.result() if rpc.code() == grpc.StatusCode.OK else self._refusal(rpc))
            KEEPER.later(self._end_unary)

        unary = self._channel.unary_unary(method if method.startswith("/") else f"/{names.SERVICE}/{method}")
        unary.future(request, timeout=timeout, metadata=(*self._metadata, *metadata)).add_done_callback(deliver)
        self._unary_rpcs += 1
        return answer

    def close(self) -> None:
        self._channel.close()

    def retire(self) -> None:
        """Close it once its calls have ended."""
        self._is_retired = True
        for link in self.links:
            link.close_if_idle()
        self._close_if_unused()

    def _end_unary(self) -> None:
        self._unary_rpcs -= 1
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._is_retired and not (self.links or self._unary_rpcs):
            self.close()

    def _exchange(self, requests: Iterator[bytes], metadata: Metadata) -> Any:
        exchange = self._channel.stream_stream(f"/{names.SERVICE}/Exchange")
        return exchange(requests, metadata=(*self._metadata, *metadata))

    def _refusal(self, rpc: Any) -> PackcallError:
        """The error for a finished RPC that has run no function."""
        if (stated := _stated_error(rpc)) is not None:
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
        self.has_failed = True
        return Unavailable(f"cannot reach a server at {self.address}: {details or code.name}{_hint(details or '')}")


class GrpcLink(Link):
    transport = names.GRPC

    def __init__(self, channel: Channel, metadata: Metadata) -> None:
        self._framing = GrpcFraming()
        super().__init__(ClientConnection(self._framing, channel.address))
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._channel = channel
        self._rpc = channel._exchange(self._requests(), metadata)
        channel.links.add(self)
        try:
            threading.Thread(target=self._read, name="packcall-stream", daemon=True).start()
        except RuntimeError:
            self.close()
            raise

    @property
    def is_downloading(self) -> bool:
        """On a slow network, a chunk may be long in coming."""
        return self._connection.sink is not None

    def sever(self) -> None:
        with self._lock:
            self._end(self._connection.lost("its connection has gone silent"))

    def _send_more(self) -> None:
        self._doorbell.put(None)

    def _hang_up(self) -> None:
        # gRPC's thread waits at the doorbell, and would never end without this.
        self._doorbell.put(None)
        KEEPER.later(self._leave_channel)

    def _leave_channel(self) -> None:
        self._rpc.cancel()
        self._channel.links.discard(self)
        self._channel._close_if_unused()

    def _requests(self) -> Iterator[Any]:
        while self.is_open:
            with self._lock:
                try:
                    message = self._connection.outgoing()
                    while self._connection.gone:
                        self._connection.gone.popleft()()
                    if self._connection.progress:
                        self._report_progress()
                except Exception as error:
                    self._fail(error)
                    return
            if message is None:
                self._doorbell.get()
            else:
                yield passing(message.pop())

    def _read(self) -> None:
        try:
            for message in self._rpc:
                self._channel.heard_at = time.monotonic()
                self._receive(passing(message))
                del message
        except grpc.RpcError as status:
            # It is the RPC object itself, and its traceback would tie it into a cycle.
            status.__traceback__ = None
        if not self.is_open:
            return
        refusal, why = self._channel._refusal(self._rpc), self._rpc.details() or "the stream ended"
        self.was_refused = _stated_error(self._rpc) is not None
        with self._lock:
            self._end(refusal if self._connection.state is GREETING else self._connection.lost(why))

    def _receive(self, message: bytes) -> None:
        with self._lock:
            try:
                self._framing.receive(message)
                self._deliver()
            except Exception as error:
                self._fail(error)
            if self._connection.has_output:
                self._send_more()


def _hint(details: str) -> str:
    if "Hostname Verification" in details:
        return " Its certificate has another name; give that as TLS(server_name=) or --tls-server-name"
    # A server that wants TLS, or another certificate, only hangs up.
    is_hang_up = "failed to connect" in details and ("Socket closed" in details or "reset by peer" in details)
    return "; if it is up, it may want TLS or a client certificate" if is_hang_up else ""


def _stated_error(rpc: Any) -> PackcallError | None:
    """The error that a packcall server put in a finished RPC's trailers."""
    for key, value in rpc.trailing_metadata() or ():
        if key == names.ERROR_TRAILER:
            try:
                return failures.read_error(framing.parse(Error, value))
            except ProtocolError as error:
                return error
    return None

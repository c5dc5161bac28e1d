"""One Exchange stream, which carries one call after another.

Two threads serve it: gRPC's, which pulls frames from `_requests`, and our reader, which fills bodies and posts what
is complete to the current call's mailbox. The caller only ever waits on that mailbox, so a frozen server cannot hold
it past its deadline.
"""

from __future__ import annotations

import collections
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import grpc

from packcall import _resources
from packcall._errors import LimitExceeded, OutcomeUnknown, PackcallError, ProtocolError, Unavailable, undeliverable
from packcall._io.endpoint import Endpoint, stated_error
from packcall._io.waiter import Mailbox
from packcall._protocol import framing, names
from packcall._protocol.receiver import Receiver, payload_of
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots, SlotsInFlight
from packcall._protocol.source import Source
from packcall._values.elements import Array
from packcall.v1.error_pb2 import ERROR_CODE_PROTOCOL_ERROR
from packcall.v1.exchange_pb2 import ExchangeResponse, Hello, Payload

# A proxy also times out a request that has gone quiet.
_QUIET_SECONDS = 2.0

# What an event in a mailbox costs beside its payload.
EVENT_BYTES = 2048

_ACKNOWLEDGED = object()
_END = object()


def max_backlog_bytes() -> int:
    return _resources.memory_bytes() // 2


class Exchange:
    """One call on one stream. Its mailbox gets (kind, message, sink): a frame, "progress" or "broken"."""

    __slots__ = (
        "bytes_received", "bytes_sent", "consumed", "destination", "ended_at", "is_sent",
        "mailbox", "posted", "reports_progress",
    )  # fmt: skip

    def __init__(
        self, mailbox: Mailbox, reports_progress: bool, destination: Callable[[Payload], Array | None] | None
    ) -> None:
        self.mailbox = mailbox
        self.reports_progress = reports_progress
        self.destination = destination
        self.is_sent = False
        self.ended_at = 0.0
        self.bytes_sent = self.bytes_received = 0
        # Each of these has one writer: their difference is the memory that waits in the mailbox.
        self.posted = self.consumed = 0


class Owner(Protocol):
    def stream_opened(self, stream: Stream, hello: Hello) -> None: ...

    def heartbeat_came(self) -> None: ...

    def stream_ended(self, stream: Stream, error: PackcallError, answered: bool) -> None:
        """The server or the network ended it. `answered` if it was a packcall server that said why."""


class Stream:
    def __init__(self, endpoint: Endpoint, route: str, owner: Owner) -> None:
        self.endpoint = endpoint
        self.route = route
        self.is_open = True
        self.last_sent = self.idle_since = time.monotonic()
        self._owner = owner
        # Held while a frame is handled, so that nothing is written for a call once it has been taken off.
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._receiver = Receiver(ExchangeResponse)
        self._exchange: Exchange | None = None
        self._arriving: tuple[str, Any] = ("", None)
        self._calls_sent = 0
        self._is_inherited = False
        self._is_spent = False
        self._joins_first_chunk = False
        self._why_lost = "the stream ended"
        self._rpc = endpoint.open_exchange(self._requests(), route)

    def start(self) -> None:
        threading.Thread(target=self._read, name="packcall-stream", daemon=True).start()

    def begin(self, exchange: Exchange, frame: bytes, source: Source, slots: Slots | None) -> bool:
        """Send a call, unless the stream has just ended."""
        with self._lock:
            if not self.is_open:
                return False
            self._exchange = exchange
            self._receiver.slots = slots
            self._calls_sent += 1
        self._outbox.put((frame, source, exchange))
        return True

    def send(self, frame: bytes, source: Source | None = None) -> None:
        """Send a later frame of the current call. One with no source may pass a body."""
        self._outbox.put(frame if source is None else (frame, source, self._exchange))

    def finish(self) -> bool:
        """Take the call off. Return whether the stream can carry another; if not, it has been cancelled."""
        with self._lock:
            exchange, self._exchange = self._exchange, None
            if exchange is not None and exchange.ended_at and exchange.is_sent and not self._is_spent:
                return self.is_open
        self.close()
        return False

    def close(self, reason: PackcallError | None = None) -> None:
        """Cancel the stream, and tell its call `reason`."""
        with self._lock:
            self.is_open = False
            exchange, self._exchange = self._exchange, None
            self._receiver.sink = self._receiver.slots = None
        if not self._is_inherited:
            self._rpc.cancel()
        # gRPC's thread waits on the outbox, and would never end without this.
        self._outbox.put(_END)
        if exchange is not None and reason is not None and not exchange.ended_at:
            # Read only after the cancellation, when no more bytes can leave.
            if isinstance(reason, OutcomeUnknown) and not exchange.is_sent:
                lost = f"lost {self.endpoint.address} while sending, so the function did not run"
                reason = Unavailable(f"{lost}: {self._why_lost}")
            exchange.mailbox.put(("broken", reason, None))

    def disown(self, reason: PackcallError) -> None:
        """In a forked child: fail the call here, and leave the connection to the parent."""
        self._lock, self._is_inherited = threading.Lock(), True
        self.close(reason)

    def _requests(self) -> Iterator[bytes]:
        window = SlotsInFlight()
        messages: collections.deque[Iterator[bytes | None]] = collections.deque()
        stalled = False
        try:
            while True:
                if stalled or not messages or not self._outbox.empty():
                    item, stalled = self._outbox.get(), False
                    if item is _END:
                        return
                    self.last_sent = time.monotonic()
                    if item is _ACKNOWLEDGED:
                        window.acknowledge()
                    elif type(item) is bytes:
                        yield item
                    elif item[2] is not None:
                        messages.append(self._frames(item[0], item[1], item[2], window))
                    del item
                elif (frame := next(messages[0], b"")) is None:
                    stalled = True
                elif frame:
                    yield frame
                else:
                    messages.popleft()
        finally:
            window.close()

    def _frames(
        self, frame: bytes, source: Source, exchange: Exchange, window: SlotsInFlight
    ) -> Iterator[bytes | None]:
        exchange.bytes_sent += len(frame) + source.size
        for step in source.frames(frame, self._receiver.slots, window, self._joins_first_chunk):
            if step is not None and step[1] == source.size:
                exchange.is_sent = True
            if step is not None and step[1] and exchange.reports_progress:
                exchange.mailbox.put(("progress", ("send", step[1], source.size), None))
            yield step and step[0]

    def _read(self) -> None:
        error: PackcallError | None = None
        greeted = False
        try:
            for data in self._rpc:
                if not greeted:
                    self._greet(data)
                    greeted = True
                    continue
                with self._lock:
                    error = self._handle(data) if self.is_open else None
                if error is not None:
                    break
        except grpc.RpcError as status:
            # It is the RPC object itself, and its traceback would tie it into a cycle.
            status.__traceback__ = None
        except ProtocolError as fault:
            error = ProtocolError(f"{self.endpoint.address} sent {fault}")
        except MemoryError:
            error = undeliverable(LimitExceeded("this client has no memory for the result"))
        answered = error is None and stated_error(self._rpc) is not None
        if error is None and not greeted:
            error = self.endpoint.refusal(self._rpc)
        elif error is None:
            why = self._why_lost = self._rpc.details() or self._why_lost
            error = OutcomeUnknown(f"lost {self.endpoint.address} during the call, which may have run: {why}")
        if self.is_open:
            self._owner.stream_ended(self, error, answered)
        self.close(error)
        # The owner refers to us too, and the pair would have to wait for the collector.
        del self._owner

    def _greet(self, data: bytes) -> None:
        kind, hello = self._receiver.feed(data)
        if kind != "hello":
            raise ProtocolError(f"a {kind} frame before Hello")
        self._joins_first_chunk = names.FIRST_CHUNK in hello.features
        self._owner.stream_opened(self, hello)

    def _handle(self, data: bytes) -> PackcallError | None:
        """Act on one frame. An error ends the stream."""
        kind, message = self._receiver.feed(data)
        exchange = self._exchange
        if kind == "shared_ack":
            self._outbox.put(_ACKNOWLEDGED)
        elif kind == "heartbeat":
            self._owner.heartbeat_came()
            if time.monotonic() - self.last_sent > _QUIET_SECONDS:
                self._outbox.put(framing.HEARTBEAT)
        elif kind == "goodbye":
            if message.calls_started < self._calls_sent or exchange is None:
                return Unavailable(f"{self.endpoint.address} is shutting down; the function did not run")
            return OutcomeUnknown(f"{self.endpoint.address} shut down during the call, which may have run")
        elif exchange is None or exchange.ended_at or kind == "hello":
            raise ProtocolError(f"a {kind} frame that no call is waiting for")
        elif kind == "chunk" or kind == "shared_chunk":
            if kind == "shared_chunk":
                self._outbox.put(framing.SHARED_ACK)
            self._advance(exchange, message)
        else:
            frame_size = self._receiver.frame_size
            sink = self._receiver.expect(Payload() if kind == "iteration" else payload_of(kind, message), frame_size)
            exchange.bytes_received += frame_size + sink.size
            exchange.posted += sink.decoded_size + EVENT_BYTES
            if exchange.posted - exchange.consumed > max_backlog_bytes():
                limit = f"this client takes at most {max_backlog_bytes()} bytes, half of its memory"
                return undeliverable(LimitExceeded(f"a result of {sink.size} bytes; {limit}"))
            self._arriving = kind, message
            self._advance(exchange, sink)
            if self._receiver.first_chunk is not None:
                self._advance(exchange, self._receiver.feed_first_chunk())
        return None

    def _advance(self, exchange: Exchange, sink: Sink) -> None:
        kind, message = self._arriving
        if exchange.reports_progress and sink.missing < sink.size:
            exchange.mailbox.put(("progress", ("receive", sink.size - sink.missing, sink.size), None))
        if sink.unplanned:
            sink.plan(exchange.destination(sink.payload) if exchange.destination and kind == "result" else None)
        if not sink.missing:
            if kind == "result" or kind == "failure":
                exchange.ended_at = time.perf_counter()
            # The server's Goodbye follows, and would fail the next call.
            self._is_spent = kind == "failure" and message.error.code == ERROR_CODE_PROTOCOL_ERROR
            self._arriving = ("", None)
            exchange.mailbox.put((kind, message, sink))

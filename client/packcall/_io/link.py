"""A client's link to a server, which carries one call after another: what gRPC's stream and the lane share."""

from __future__ import annotations

import abc
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from packcall import _resources
from packcall._errors import LimitExceeded, OutcomeUnknown, PackcallError, ProtocolError, undeliverable
from packcall._io.keeper import KEEPER
from packcall._io.waiter import Mailbox
from packcall._protocol.client import IDLE, ClientConnection
from packcall._protocol.connection import UNPLANNED
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots
from packcall._protocol.source import NO_BODY, Source
from packcall._values.elements import Array
from packcall.v1.exchange_pb2 import Payload, Result, StreamCredit

# What an event in a mailbox costs beside its payload.
EVENT_BYTES = 2048
BROKEN, PROGRESS = "broken", "progress"

_LAST_FRAMES = frozenset(("result", "failure", "reply", "hello"))


class Refusal(NamedTuple):
    """Why a link did not open. `is_stated` if it was a packcall server that said so."""

    error: PackcallError
    is_stated: bool


class Attempt(Mailbox):
    """One call on one link. It gets (kind, message, sink): a frame, PROGRESS or BROKEN."""

    reports_progress = False
    destination: Callable[[Payload], Array | None] | None = None
    # Once set, a stream's credit goes here, and needs nobody to read the mailbox.
    on_credit: Callable[[StreamCredit], None] | None = None
    # Once set, it is not sent.
    is_withdrawn = False
    ended_at = 0.0
    bytes_sent = bytes_received = 0
    # Each of these has one writer: their difference is the memory that waits here.
    posted = consumed = 0


class Link(abc.ABC):
    """Whoever holds `_lock` owns the connection. A link begins with `greeting`, which gets the server's first frame."""

    transport: str
    # Whether the server itself said why it gave no stream.
    was_refused = False
    _is_inherited = False

    def __init__(self, connection: ClientConnection) -> None:
        self.is_open = True
        self.greeting = Attempt()
        self.opened_at = time.monotonic()
        # It runs on the keeper.
        self.on_lost: Callable[[], None] | None = None
        self.on_heartbeat: Callable[[], None] | None = None
        self._connection = connection
        self._lock = threading.Lock()
        self._attempt: Attempt | None = self.greeting
        self._was_used = True
        self._used_at = 0.0

    def begin(self, attempt: Attempt, frame: bytes, source: Source, slots: Slots | None) -> bool:
        """Send a call, unless the link has ended."""
        with self._lock:
            self._catch_up()
            if not self.is_open or attempt.is_withdrawn:
                return False
            self._attempt, self._was_used = attempt, True
            attempt.bytes_sent = len(frame) + source.size
            self._connection.progress = [] if attempt.reports_progress else None
            self._connection.send_call(frame, source, slots)
            self._start_sending(attempt)
        return True

    def round_trip(self, attempt: Attempt, frame: bytes, slots: Slots | None, deadline: float | None) -> Result | bool:
        """As `begin`, for a call with no body whose thread will wait for it. A lane may give the Result at once."""
        return self.begin(attempt, frame, NO_BODY, slots)

    def send_credit(self, attempt: Attempt, items: int, size: int) -> None:
        with self._lock:
            if self._attempt is attempt:
                self._connection.send_credit(items, size)
                self._send_more()

    def send_answer(
        self, attempt: Attempt, frame: bytes, source: Source, on_gone: Callable[[], object] | None = None
    ) -> None:
        with self._lock:
            if self._attempt is attempt:
                attempt.bytes_sent += len(frame) + source.size
                self._connection.send_answer(frame, source, on_gone)
                self._send_more()

    def finish(self) -> bool:
        """Take the call off. Return whether the link can carry another; if not, it has been closed."""
        with self._lock:
            self._attempt = None
            if self._connection.state is IDLE and self._is_reusable():
                return True
            self._close(None)
        return False

    def close(self, reason: PackcallError | None = None, only_for: Attempt | None = None) -> None:
        """Cancel its call, and tell that `reason`. Nothing more is read from its arguments or written to its result."""
        with self._lock:
            if only_for is None or self._attempt is only_for:
                self._close(reason)

    def close_if_idle(self, seconds: float = 0.0) -> None:
        with self._lock:
            if self._attempt is None and (not seconds or time.monotonic() - self._used_at > seconds):
                self._close(None)

    def look_after(self, now: float) -> bool:
        """The keeper calls this a few times a second, until it says that the link can be left alone."""
        if self._was_used:
            self._was_used, self._used_at = False, now
        return False

    @abc.abstractmethod
    def sever(self) -> None:
        """End it as a cut would, after what has already come."""

    def park(self) -> None:  # noqa: B027
        """Have it pumped in the background for the rest of its call."""

    def disown(self, reason: PackcallError) -> None:
        """In a forked child: fail the call here, and leave the connection to the parent."""
        self._lock, self.is_open, self._is_inherited = threading.Lock(), False, True
        attempt, self._attempt = self._attempt, None
        self._connection.close()
        if attempt is not None:
            attempt.lane = attempt.wake = None
            attempt.put((BROKEN, reason, None))

    # The rest is called with the lock held.

    def _catch_up(self) -> None:  # noqa: B027
        """Read what came while it was idle."""

    def _start_sending(self, attempt: Attempt) -> None:
        self._send_more()

    @abc.abstractmethod
    def _send_more(self) -> None: ...

    def _is_reusable(self) -> bool:
        return True

    @abc.abstractmethod
    def _hang_up(self) -> None: ...

    def _deliver(self) -> None:
        """Post what has been received whole."""
        connection = self._connection
        while self.is_open and (event := connection.next_event()) is not None:
            kind, message, sink = event
            if kind == "heartbeat":
                if self.on_heartbeat is not None:
                    self.on_heartbeat()
            elif kind == "goodbye":
                self._end(connection.lost("it said Goodbye"))
            elif (attempt := self._attempt) is None:
                raise ProtocolError(f"a {kind} frame that no call is waiting for")
            elif kind == "stream_credit" and attempt.on_credit is not None:
                attempt.on_credit(message)
            elif kind is UNPLANNED:
                if self._has_room(attempt, sink):
                    wants_out = attempt.destination is not None and message == "result"
                    sink.plan(attempt.destination(sink.payload) if wants_out else None)  # type: ignore[misc]
            elif sink is None or sink.size or not (attempt.posted or sink.is_large) or self._has_room(attempt, sink):
                if connection.progress:
                    self._report_progress()
                if sink is not None:
                    attempt.bytes_received += sink.wire_size
                    attempt.posted += sink.decoded_size + EVENT_BYTES
                if kind in _LAST_FRAMES:
                    attempt.ended_at = time.perf_counter()
                attempt.put(event)
                if connection.framing.is_drained and connection.sink is None:
                    break
        if connection.progress:
            self._report_progress()

    def _has_room(self, attempt: Attempt, sink: Sink) -> bool:
        most = _resources.memory_bytes() // 2
        if attempt.posted - attempt.consumed + sink.decoded_size > most:
            limit = f"this client takes at most {most} bytes, half of its memory"
            self._end(undeliverable(LimitExceeded(f"a result of {sink.size} bytes; {limit}")))
        return self.is_open

    def _report_progress(self) -> None:
        steps: Any = self._connection.progress
        while steps and self._attempt is not None:
            self._attempt.put((PROGRESS, steps.pop(0), None))

    def _fail(self, error: Exception) -> None:
        """Whatever goes wrong in pumping ends the link and its call, and is never left to hang them."""
        peer = self._connection.peer
        if isinstance(error, OSError):
            self._end(self._connection.lost(error.strerror or str(error)))
        elif isinstance(error, ProtocolError):
            self._end(ProtocolError(f"{peer} sent {error}"))
        elif isinstance(error, MemoryError):
            self._end(undeliverable(LimitExceeded("this client has no memory for the result")))
        else:
            why = f"this client failed on its link to {peer}, and the call may have run: {error!r}"
            self._end(OutcomeUnknown(why))

    def _end(self, error: PackcallError) -> None:
        """It was not we who ended it."""
        if self.is_open and self.on_lost is not None:
            KEEPER.later(self.on_lost)
        self._close(error)

    def _close(self, reason: PackcallError | None) -> None:
        self.is_open = False
        self.on_lost = self.on_heartbeat = None
        self._connection.close()
        if not self._is_inherited:
            self._hang_up()
        attempt, self._attempt = self._attempt, None
        if attempt is not None and reason is not None and not attempt.ended_at:
            attempt.put((BROKEN, reason, None))

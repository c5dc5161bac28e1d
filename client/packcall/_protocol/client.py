"""The client's end of a stream. This is the one place that decides whether a call that broke off may have run.

    GREETING -- Hello --> IDLE -- send_call --> SENDING -- last message --> WAITING -- Iteration --> ITERATING
                           ^-------------------- Result, Failure or Reply ------'----------------------'

An answer that comes while something is still being sent leads to SPENT. Any state may go to CLOSED.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError

from packcall._errors import OutcomeUnknown, PackcallError, ProtocolError, Unavailable
from packcall._protocol import framing as frames
from packcall._protocol import names
from packcall._protocol.connection import Connection, Event, payload_of
from packcall._protocol.framing import Framing
from packcall._protocol.lane import LaneFraming
from packcall._protocol.sink import Sink
from packcall._protocol.slots import Slots
from packcall._protocol.source import NO_BODY, Source
from packcall._version import PROTOCOL_VERSION
from packcall.v1.error_pb2 import ERROR_CODE_PROTOCOL_ERROR
from packcall.v1.exchange_pb2 import Credit, ExchangeRequest, ExchangeResponse, Result

# The server sends one a second. A proxy also times out a request that has gone quiet.
_HEARTBEATS_PER_ANSWER = 2


class State(enum.IntEnum):
    GREETING = enum.auto()
    IDLE = enum.auto()
    SENDING = enum.auto()
    WAITING = enum.auto()
    ITERATING = enum.auto()
    # Its call was answered, but it can carry no other.
    SPENT = enum.auto()
    CLOSED = enum.auto()


# An enum's members are slow to look up.
GREETING, IDLE, SENDING, WAITING, ITERATING, SPENT, CLOSED = State

_WITH_PAYLOADS = frozenset(("result", "failure", "items", "callback_call"))
_NOTES = ("output", "report", "stream_credit")
_LEGAL_FRAMES = {
    GREETING: ("hello", "failure"),
    SENDING: ("failure",),
    WAITING: ("result", "failure", "items", "iteration", "callback_call", "receipt", "reply", *_NOTES),
    ITERATING: ("result", "failure", "items", "callback_call", *_NOTES),
}


class ClientConnection(Connection[Callable[[], object]]):
    """Its events are whole frames, with their bodies. `peer` names the server in errors."""

    def __init__(self, framing: Framing, peer: str) -> None:
        super().__init__(ExchangeResponse, framing)
        self.state = GREETING
        self.peer = peer
        self._calls_sent = 0
        self._calls_started: int | None = None
        self._heartbeats = 0

    def send_call(self, frame: bytes, source: Source = NO_BODY, slots: Slots | None = None) -> None:
        """Send a Call or a Query."""
        if self.state is not IDLE:
            raise RuntimeError(f"a call on a stream that is {self.state.name}")
        self.state, self.slots, self.is_sending, self.has_output = WAITING, slots, True, True
        self._calls_sent += 1
        self._outbox.append((frame, source, None))

    def note_lone_call(self, slots: Slots | None) -> None:
        """In place of `send_call`, for a Call with no body that the link writes at once."""
        self.state, self.slots, self.progress = WAITING, slots, None
        self._calls_sent += 1

    def take_lone_result(self) -> Result | None:
        """On a lane, in place of `next_event`: a Result with no body, if that is all that has come."""
        framing = self.framing
        assert isinstance(framing, LaneFraming)
        if (data := framing.lone_frame()) is None:
            return None
        try:
            frame = ExchangeResponse.FromString(data.tobytes())
        except DecodeError:
            return None
        result = frame.result
        payload = result.payload
        if not payload.values or payload.body_size or payload.tree_size or frame.HasField("first_chunk"):
            return None
        framing.drop_lone_frame()
        self.state = IDLE
        return result

    def send_credit(self, items: int, size: int) -> None:
        if self.state is ITERATING:
            self.send_control(ExchangeRequest(credit=Credit(items=items, bytes=size)).SerializeToString())

    def send_answer(self, frame: bytes, source: Source, on_gone: Callable[[], object] | None = None) -> None:
        """Send a CallbackReturn, StreamItems or Reading, unless its call has ended."""
        if self.state is WAITING or self.state is ITERATING:
            self._outbox.append((frame, source, on_gone))
            self.has_output = True

    def lost(self, why: str) -> PackcallError:
        """The stream has ended, after Goodbye or without. Close it, and return what that means for its call."""
        # WAITING begins only with the call's last message.
        state, started = SENDING if self.is_sending and self.state is WAITING else self.state, self._calls_started
        self.close()
        if state is WAITING or state is ITERATING:
            if started is None:
                return OutcomeUnknown(f"lost {self.peer} during the call, which may have run: {why}")
            if started >= self._calls_sent or state is ITERATING:
                return OutcomeUnknown(f"{self.peer} shut down during the call, which may have run")
        if state is SPENT or state is CLOSED:
            return OutcomeUnknown(f"lost {self.peer} after a call: {why}")
        if started is not None:
            return Unavailable(f"{self.peer} is shutting down; the function did not run")
        moment = "while sending" if state is SENDING else "before the call"
        return Unavailable(f"lost {self.peer} {moment}, so the function did not run: {why}")

    def close(self) -> None:
        self.state, self.is_sending = CLOSED, False
        self._stop_receiving()
        self._stop_sending()

    def _on_frame(self, kind: str, message: Any) -> Event | None:
        state = SENDING if self.is_sending else self.state
        if kind not in _LEGAL_FRAMES.get(state, ()):
            return self._on_other_frame(kind, message)
        if kind in _WITH_PAYLOADS:
            sink = self._expect(kind, message, message.payload if kind == "result" else payload_of(kind, message))
            return None if sink.missing else self._on_payload(kind, message, sink)
        if kind == "hello":
            if (version := message.protocol_version) != PROTOCOL_VERSION:
                raise ProtocolError(
                    f"protocol version {version}, and this client speaks {PROTOCOL_VERSION}; upgrade it"
                )
            self.framing.joins_first_chunk |= names.FIRST_CHUNK in message.features
            self.state = IDLE
        elif kind == "iteration":
            self.state = ITERATING
        elif kind == "reply":
            self.state = IDLE
        return kind, message, None

    def _on_other_frame(self, kind: str, message: Any) -> Event:
        if self.state is GREETING:
            raise ProtocolError(f"a {kind} frame before Hello")
        if kind == "goodbye":
            self._calls_started = message.calls_started
        elif kind != "heartbeat":
            raise ProtocolError(f"a {kind} frame that no call is waiting for")
        else:
            self._heartbeats += 1
            if self._heartbeats % _HEARTBEATS_PER_ANSWER == 0 and not self._controls:
                self.send_control(frames.HEARTBEAT)
        return kind, message, None

    def _on_payload(self, kind: str, message: Any, sink: Sink) -> Event:
        if kind == "result" or kind == "failure":
            # The server's Goodbye follows a protocol error, and would fail the next call.
            is_last = kind == "failure" and (self.state is GREETING or message.error.code == ERROR_CODE_PROTOCOL_ERROR)
            self.state, self.is_sending = SPENT if is_last or self._outbox else IDLE, False
        return kind, message, sink

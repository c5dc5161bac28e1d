"""The server's end of a stream.

    IDLE -- Call or Query --> BUSY -- the last frame --> IDLE

Either may go, by `say_goodbye`, to CLOSING, where nothing more is read and no call starts, and then to CLOSED.
"""

from __future__ import annotations

import enum
from typing import Any

from packcall._errors import ProtocolError
from packcall._protocol import framing as frames
from packcall._protocol import names
from packcall._protocol.connection import Connection, Event, Tag, payload_of
from packcall._protocol.framing import Framing
from packcall._protocol.pace import Pace
from packcall._protocol.sink import Sink
from packcall._protocol.source import NO_BODY, Source
from packcall.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, Goodbye, Hello

# The body of a Call or a CallbackReturn, whose frame was an event of its own, is whole.
ARRIVED = "arrived"

# A client that waits for each answer has at most one leaving when its next call comes.
_MOST_UNSENT_ANSWERS = 3


class State(enum.Enum):
    IDLE = enum.auto()
    BUSY = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


# An enum's members are slow to look up.
IDLE, BUSY, CLOSING, CLOSED = State


class ServerConnection(Connection[Tag]):
    """A frame is an event as soon as it is read, so that its body can be refused."""

    def __init__(self, framing: Framing, hello: Hello, least_rate: int) -> None:
        super().__init__(ExchangeRequest, framing)
        self.state = IDLE
        self._calls_started = 0
        self._payloads_queued = self._payloads_at_tick = 0
        self._was_quiet = False
        self._upload, self._download = Pace(least_rate), Pace(least_rate)
        self.send_control(ExchangeResponse(hello=hello).SerializeToString())

    @property
    def is_open(self) -> bool:
        return self.state is IDLE or self.state is BUSY

    @property
    def is_at_rest(self) -> bool:
        """Whether it could end with nothing lost. A slot that the client has yet to read would be used again."""
        return self.state is IDLE and not (self._outbox or self._with_link or self._in_flight)

    def send(self, frame: bytes, source: Source = NO_BODY, tag: Tag | None = None, is_last: bool = False) -> None:
        """Send a frame of the current call. `tag` appears in `gone` when the link has written it.

        The last is a Result, Failure or Reply. The next call may come before it has left.
        """
        if self.state is not BUSY:
            raise RuntimeError(f"a frame of a call on a stream that is {self.state.name}")
        self._payloads_queued += 1
        self._outbox.append((frame, source, tag))
        self.has_output = True
        if is_last:
            self.state = IDLE

    def say_goodbye(self, failure: bytes = b"", source: Source = NO_BODY, tag: Tag | None = None) -> None:
        if not self.is_open:
            raise RuntimeError("a second Goodbye")
        self.state = CLOSING
        self._stop_receiving()
        self.framing.ignore_input()
        if failure:
            self._outbox.append((failure, source, None))
        goodbye = ExchangeResponse(goodbye=Goodbye(calls_started=self._calls_started))
        self._outbox.append((goodbye.SerializeToString(), NO_BODY, tag))
        self.has_output = True

    def close(self) -> list[Tag]:
        """Return the tags of the payloads that did not leave whole."""
        self.state = CLOSED
        self._stop_receiving()
        self.framing.ignore_input()
        return self._stop_sending()

    def tick(self, now: float) -> bool:
        """Call this twice a second, by a clock that stops while the server does. Return whether the peer keeps pace."""
        is_quiet = self._payloads_queued == self._payloads_at_tick and not self.has_output
        if self._was_quiet and is_quiet and self.framing.has_heartbeats and self.is_open:
            self.send_control(frames.HEARTBEAT)
            is_quiet = False
        self._was_quiet, self._payloads_at_tick = is_quiet, self._payloads_queued
        uploads = self._upload.keeps_up(now, id(self.sink) + self._calls_started, self.sink.missing if self.sink else 0)
        # A message that the link has yet to write counts as a chunk.
        waiting = self._unsent + (frames.MAX_FRAME_BYTES if self._outbox or self._with_link else 0)
        return self._download.keeps_up(now, self._payloads_queued - len(self._outbox), waiting) and uploads

    def _on_frame(self, kind: str, message: Any) -> Event | None:
        if kind == "call" or kind == "query":
            if self.state is not IDLE or len(self._outbox) > _MOST_UNSENT_ANSWERS:
                raise ProtocolError(f"a {kind} frame before the last call has ended")
            self._calls_started += 1
            self.state = BUSY
            if kind == "query":
                return kind, message, None
            if not self.framing.joins_first_chunk:
                self.framing.joins_first_chunk = names.FIRST_CHUNK in message.features
            return kind, message, self._expect(kind, message, message.arguments)
        if kind == "callback_return" or kind == "stream_items":
            return kind, message, self._expect(kind, message, payload_of(kind, message))
        return (kind, message, None) if kind == "credit" or kind == "reading" else None

    def _on_payload(self, kind: str, message: Any, sink: Sink) -> Event:
        return ARRIVED, message, sink
